"""Image files, through Pillow: upright, in sRGB, whatever their mode."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from .._atomic import replacing
from .._errors import UsageError, VaezooError
from .media import IMAGES, MediaError, check_size, to_bytes, with_channels


def read(path: Path, channels: int, max_pixels: int) -> Tensor:
    try:
        with Image.open(path) as file:
            check_size(file.height, file.width, max_pixels)
            return with_channels(_values(ImageOps.exif_transpose(file)), channels)
    except VaezooError:
        raise
    except Exception as error:  # Decoders raise whatever the damage happens to trip.
        raise MediaError(f"cannot be read as an image ({getattr(error, 'strerror', None) or error})") from error


def _values(image: Image.Image) -> Tensor:
    """RGB or RGBA in [0, 1]."""
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255.
        grey = torch.from_numpy(np.array(image, dtype=np.float32)) / (1 if image.mode == "F" else 65535)
        return grey.clamp(0, 1).expand(3, -1, -1)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return torch.from_numpy(np.array(_in_srgb(image).convert(mode))).permute(2, 0, 1) / 255


def _in_srgb(image: Image.Image) -> Image.Image:
    if not image.info.get("icc_profile") or image.mode not in ("RGB", "RGBA", "CMYK"):
        return image
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return image
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode=mode) or image
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return image


def check_name(path: Path) -> None:
    if path.suffix.lower() not in IMAGES:
        raise UsageError(f"{path}: an image's name must end in one of {', '.join(sorted(IMAGES))}.")


def write(path: Path, x: Tensor) -> None:
    check_name(path)
    kind = Image.registered_extensions()[path.suffix.lower()]
    if kind == "JPEG" and len(x) == 4:
        x = with_channels((x + 1) / 2, 3)
    with replacing(path) as temporary:
        Image.fromarray(to_bytes(x).permute(1, 2, 0).squeeze(2).numpy()).save(temporary, kind, quality=95)
