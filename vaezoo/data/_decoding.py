"""From latent files back to pictures and videos."""

from pathlib import Path

from .._errors import CheckpointError, NotFoundError
from . import _images
from ._codec import Codec
from ._folders import is_hidden, order, walk
from ._latent_files import SUFFIX, LatentFile
from ._pixels import videos


def find(source: Path) -> list[Path]:
    """Damaged files too, so that each can be named."""
    files = [source] if source.is_file() else []

    def visit(folder: Path) -> list[tuple[str, bool]]:
        entries = [path for path in folder.iterdir() if not is_hidden(path.name)]
        files.extend(path for path in entries if path.suffix == SUFFIX and not path.is_dir())
        return [(path.name, path.is_symlink()) for path in entries if path.is_dir()]

    if source.is_dir():
        walk(source, visit)
    if not files:
        raise NotFoundError(f"{source}: there are no latent files there.")
    return sorted(files, key=order)


def decode_file(codec: Codec, path: Path, output: Path, within: Path | None, any_model: bool) -> None:
    """`within` is the file's path in its folder, if a whole folder is decoded."""
    file = LatentFile(path)
    header, z = file.header, file.tensors()["mean"][None]
    if not (
        any_model
        or header.model_fingerprint == codec.fingerprint
        or header.encoder_fingerprint == codec.encoder_fingerprint
    ):
        raise CheckpointError(
            f"{path}: holds latents of the model {header.model}, whose encoder is not that of {codec.name}. "
            "If the two share a latent space, pass --any-model."
        )
    if within is not None or output.is_dir() or not output.suffix:
        output = output / (within or Path(path.name)).with_suffix(".png" if z.ndim == 4 else ".mp4")
    left, (height, width) = header.size[0], header.size[-2:]
    if z.ndim == 4:
        _images.check_name(output)
        _images.write(output, codec.decode(z)[0, :, :height, :width])
        return
    with videos().writing(output, header.fps or 25) as append:
        for y in codec.decode_clip(codec.latent_chunks(z), header.settings.get("window") if codec.window else None):
            append(y[0, :, : max(left, 0), :height, :width])
            left -= y.shape[2]
