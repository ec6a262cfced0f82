"""From latent files back to pictures and videos."""

import contextlib
from pathlib import Path

from .._errors import CheckpointError, NotFoundError
from . import _images
from ._codec import Codec
from ._folders import latent_files_below
from ._latent_files import LatentFile
from ._writing import video_writer


def outputs_of(source: Path, output: Path) -> dict[Path, Path]:
    """Where each latent file goes. Damaged files are among them, so that each can be named."""
    files = [source] if source.is_file() else latent_files_below(source)
    if not files:
        raise NotFoundError(f"{source}: there are no latent files there.")
    if source.is_file() and output.suffix and not output.is_dir():
        return {source: output}
    folder = source.parent if source.is_file() else source
    return {path: output / path.relative_to(folder).with_suffix(_ending(path)) for path in files}


def _ending(path: Path) -> str:
    with contextlib.suppress(CheckpointError):
        return ".png" if len(LatentFile(path).shape) == 3 else ".mp4"
    return ".png"


def decode_file(codec: Codec, path: Path, output: Path, any_model: bool, stamp: str) -> None:
    file = LatentFile(path)
    header, z = file.header, file.tensors()["mean"][None]
    if not (any_model or codec.has_encoder_of(header)):
        raise CheckpointError(
            f"{path}: holds latents of the model {header.model}, whose encoder is not that of {codec.name}. "
            "If the two share a latent space, pass --any-model."
        )
    left, (height, width) = header.size[0], header.size[-2:]
    if z.ndim == 4:
        _images.check_name(output)
        _images.write(output, codec.decode(z)[0, :, :height, :width], stamp=stamp)
        return
    with video_writer().writing(output, header.fps or 25, stamp) as append:
        for y in codec.decode_clip(codec.latent_chunks(z), header.settings.get("window") if codec.window else None):
            append(y[0, :, : max(left, 0), :height, :width])
            left -= y.shape[2]
