"""Pictures and animations, through Pillow: upright, and in sRGB whatever their mode."""

import contextlib
import functools
import importlib
import io
import itertools
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin
from torch import Tensor

from .._atomic import replacing
from .._errors import MediaError, UsageError, VaezooError
from .._overwriting import seal
from ._media import IMAGES, PLUG_INS, Frame, as_rgb, check_size, to_bytes, with_channels

_ANIMATED = ("PNG", "GIF", "WEBP", "AVIF")
"""The further frames of a JPEG or a TIFF are previews or pages."""
_FORMATS = (*_ANIMATED, "JPEG", "BMP", "TIFF", "HEIF", "JXL")
"""Pillow goes by a file's content, and would hand some other formats to outside programs."""
_IGNORED_DELAY = 10
"""Milliseconds. Browsers show a frame with this delay or less for 100 ms."""
_TRANSPARENT = 255
"""The number of the transparent colour in a GIF's palette."""
_RESTORE_BACKGROUND = 2
"""A GIF's frame is cleared before the next is drawn. Otherwise it would show through that one's transparent parts."""
_SETTINGS_LOCK = threading.Lock()
_settings_before: list[tuple[Any, int]] = []


@functools.cache
def lacks_plug_in(suffix: str) -> str | None:
    """What to install in order to read such a file, if anything."""
    try:
        if PLUG_INS.get(suffix) == "pillow-heif":
            importlib.import_module("pillow_heif").register_heif_opener()
        elif suffix in PLUG_INS:
            importlib.import_module("pillow_jxl")
    except ImportError:
        return f"{suffix} files need a plug-in: pip install {PLUG_INS[suffix]}"
    return None


def is_animated(path: Path) -> bool:
    with _opened(path) as file:
        return file.format in _ANIMATED and getattr(file, "is_animated", False)


def read(path: Path, max_pixels: int) -> Tensor:
    """RGB or RGBA in [0, 1]."""
    with _opened(path) as file:
        check_size(file.height, file.width, max_pixels)
        return _values(file)


def read_mask(path: Path, max_pixels: int) -> Tensor:
    """A picture's brightness, as (1, H, W) in [0, 1]."""
    try:
        return (with_channels(read(path, max_pixels)[:3], 1) + 1) / 2
    except MediaError as error:
        raise MediaError(f"its mask {path.name} {error}") from error


def has_ignored_delays(path: Path) -> bool:
    with _opened(path) as file:
        for image in ImageSequence.Iterator(file):
            image.load()
            if 0 < (image.info.get("duration") or 0) <= _IGNORED_DELAY:
                return True
    return False


def frames(path: Path, max_pixels: int) -> Iterator[Frame]:
    time = 0.0
    with _opened(path) as file:
        check_size(file.height, file.width, max_pixels)
        # An animated PNG may begin with a still for viewers that cannot play it.
        for image in itertools.islice(ImageSequence.Iterator(file), int(file.info.get("default_image", 0)), None):
            check_size(image.height, image.width, max_pixels)
            values, delay = _values(image), image.info.get("duration") or 0
            duration = delay / 1000 if delay > _IGNORED_DELAY else 0.1
            yield Frame(time, duration, values.clone)
            time += duration


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if problem := lacks_plug_in(path.suffix.lower()):
        raise MediaError(problem)
    Image.init()
    try:
        with _own_limits(), Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
            yield file
    except (VaezooError, MemoryError):
        raise
    except Exception as error:  # Decoders raise whatever the damage happens to trip.
        raise MediaError(f"cannot be read as an image ({getattr(error, 'strerror', None) or error})") from error


@contextlib.contextmanager
def _own_limits() -> Iterator[None]:
    """While any thread has a file open, `max_pixels` replaces Pillow's limit, and a PNG may have large metadata."""
    with _SETTINGS_LOCK:
        _settings_before.append((Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK))
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        yield
    finally:
        with _SETTINGS_LOCK:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = _settings_before.pop()


def _values(file: Image.Image) -> Tensor:
    image = _upright(file)
    converted = _in_srgb(image)
    if converted is None and (image.mode == "F" or image.mode.startswith("I")):  # Pillow would clip these at 255.
        grey = torch.from_numpy(np.array(image, dtype=np.float32)) / (1 if image.mode == "F" else 65535)
        return grey.clamp(0, 1).expand(3, -1, -1)
    colours = converted or image.convert("RGBA" if image.has_transparency_data else "RGB")
    if converted and image.has_transparency_data:
        colours.putalpha(image.convert("RGBA").getchannel("A"))
    return torch.from_numpy(np.array(colours)).permute(2, 0, 1) / 255


def _upright(file: Image.Image) -> Image.Image:
    """Pillow rewrites all metadata when it turns a picture, and trips over a damaged tag.

    So it gets the one tag alone.
    """
    file.load()
    orientation: Any = None
    with contextlib.suppress(Exception):
        orientation = file.getexif().get(ExifTags.Base.Orientation)
    if orientation not in range(2, 9):
        return file
    image, exif = file.copy(), Image.Exif()
    exif[ExifTags.Base.Orientation] = int(orientation)
    image.info = {key: file.info[key] for key in ("icc_profile", "transparency") if key in file.info}
    image.info["exif"] = exif.tobytes()
    return ImageOps.exif_transpose(image)


def _in_srgb(image: Image.Image) -> Image.Image | None:
    """The colours in RGB by the picture's own profile.

    None if it has none or a broken one, which viewers ignore too.
    """
    if not image.info.get("icc_profile") or image.mode in ("F", "I"):
        return None
    direct = image.mode in ("L", "RGB", "CMYK", "I;16", "I;16B")
    colours = image if direct else image.convert("L" if image.mode in ("1", "LA") else "RGB")
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        return ImageCms.profileToProfile(colours, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def check_name(path: Path) -> None:
    if path.suffix.lower() not in IMAGES:
        raise UsageError(f"{path}: an image's name must end in one of {', '.join(sorted(IMAGES))}.")


def write(path: Path, x: Tensor, fps: float = 25, stamp: str = "") -> None:
    """A picture, or a clip as an animation. `stamp` goes into its metadata."""
    content = encoded(path, x, fps, stamp)
    with replacing(path) as temporary:
        temporary.write_bytes(content)
        if stamp:
            seal(temporary, path.suffix)


def encoded(path: Path, x: Tensor, fps: float, stamp: str = "") -> bytes:
    """The content of the file that `write` makes."""
    check_name(path)
    kind = Image.registered_extensions()[path.suffix.lower()]
    if x.ndim == 4 and kind not in _ANIMATED:
        raise UsageError(f"{path}: a {kind} file cannot hold a clip. Name it .mp4, for example.")
    x = to_bytes(as_rgb(x) if kind == "JPEG" and len(x) == 4 else x)
    first, *rest = (
        Image.fromarray(one.permute(1, 2, 0).squeeze(2).numpy()) for one in (x.unbind(1) if x.ndim == 4 else [x])
    )
    animation = {"save_all": True, "append_images": rest, "loop": 0} if rest else {}
    animation |= {"duration": _delays(path, kind, 1 + len(rest), fps)} if rest else {}
    if kind == "GIF" and len(x) == 4:
        first, *rest = map(_with_one_transparent_colour, (first, *rest))
        animation |= {"append_images": rest, "disposal": _RESTORE_BACKGROUND, "optimize": False} if rest else {}
    first.save(file := io.BytesIO(), kind, quality=95, **animation, **_metadata(kind, stamp) if stamp else {})
    return file.getvalue() + stamp.encode() * (kind == "BMP")  # BMP has no metadata, and ends at its last pixel.


def _with_one_transparent_colour(image: Image.Image) -> Image.Image:
    """A pixel of a GIF is either opaque or transparent. Each frame gets the same number for the transparent colour."""
    indexed = image.convert("RGB").quantize(_TRANSPARENT)
    indexed.putpalette([*(indexed.getpalette() or ()), *[0] * 768][:768])
    indexed.paste(_TRANSPARENT, mask=image.getchannel("A").point(lambda alpha: 255 * (alpha < 128)))
    indexed.info["transparency"] = indexed.info["background"] = _TRANSPARENT
    return indexed


def _delays(path: Path, kind: str, frames: int, fps: float) -> list[int]:
    """In milliseconds. The frames' starts are rounded, and not their delays, so that the error does not add up."""
    unit = 10 if kind == "GIF" else 1
    if fps > (fastest := 1000 // (_IGNORED_DELAY + unit)):
        raise UsageError(
            f"{path}: browsers play a {kind} file at up to {fastest} frames a second, not {fps:g}. Name it .mp4, or "
            "lower the rate."
        )
    starts = [unit * math.floor(1000 * number / (fps * unit) + 1e-6) for number in range(frames + 1)]
    return [end - start for start, end in itertools.pairwise(starts)]


def _metadata(kind: str, stamp: str) -> dict[str, Any]:
    """The arguments of Pillow's `save` that store a text."""
    if kind == "PNG":
        info = PngImagePlugin.PngInfo()
        info.add_text("Software", stamp)
        return {"pnginfo": info}
    if kind == "GIF":
        return {"comment": stamp}
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = stamp
    return {"exif": exif}
