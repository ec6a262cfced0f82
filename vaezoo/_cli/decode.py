"""`vaezoo decode`."""

import sys
from argparse import Namespace
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from .. import _latent_files
from .._errors import CheckpointError, NotFoundError
from . import images, media
from .codec import Codec
from .report import failure


def run(args: Namespace) -> int:
    source, folder = args.input, args.input.is_dir()
    files = [p for p in _latent_files.walk(source) if p.suffix == _latent_files.SUFFIX] if folder else [source]
    if not source.exists() or not files:
        raise NotFoundError(f"{source}: there are no latent files there.")
    codec, failed = Codec(args, fingerprint=not args.any_model), 0
    for path in tqdm(files, unit="file", disable=len(files) == 1 or None):
        try:
            _decode(codec, path, path.relative_to(source) if folder else None, args)
        except media.ITEM_ERRORS as error:
            failed += 1
            tqdm.write(failure(path, error), sys.stderr)
    print(f"{len(files) - failed} written, {failed} failed")
    return 1 if failed else 0


def _decode(codec: Codec, path: Path, within: Path | None, args: Namespace) -> None:
    header, shape = _latent_files.describe(path)
    if not args.any_model and header.model_fingerprint != codec.fingerprint:
        raise CheckpointError(
            f"{path}: holds latents of the model {header.model}, whose weights are not those of {codec.name}. "
            "If the two share a latent space, pass --any-model."
        )
    output, (height, width) = args.output, header.size[-2:]
    if within is not None or output.is_dir() or not output.suffix:
        output = output / (within or Path(path.name)).with_suffix(".png" if len(shape) == 3 else ".mp4")
    if len(shape) == 3:
        images.check_name(output)
        images.write(output, codec.decode(_latent_files.read(path, "mean")[None])[0, :, :height, :width])
        return
    from . import videos

    cache, left = dict[str, Tensor](), header.size[0]
    with videos.writing(output, header.fps or 25) as append:
        for frames in codec.latent_chunks(shape[1]):
            y, cache = codec.decode_chunk(_latent_files.read(path, "mean", frames), cache)
            append(y[:, : max(left, 0), :height, :width])
            left -= y.shape[1]
