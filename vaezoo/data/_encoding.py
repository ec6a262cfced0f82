"""`encode`."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._errors import CheckpointError, UsageError
from . import _index, _pixels, _sources
from ._captions import Captions
from ._codec import Codec
from ._encoder import Encoder
from ._media import VIDEOS
from ._options import MAX_COUNT, MAX_PIXELS, MAX_WORKERS, Options, require_count
from ._report import Report

INDEXED_FROM = 1000
"""Files. For fewer, the first `LatentDataset` writes the index in no time."""


def encode(
    vae: Any,
    source: _sources.Source,
    output: str | os.PathLike[str],
    *,
    resolution: int | None = None,
    buckets: Sequence[Sequence[int]] | str | None = None,
    bucket_step: int = 64,
    crop: str | None = None,
    flip: bool = False,
    mask: bool = False,
    frames: int | Sequence[int] | str | None = None,
    fps: float | None = None,
    stride: int | None = None,
    min_frames: int | None = None,
    trim: bool = False,
    window: tuple[int, int] | None = None,
    max_pixels: int = MAX_PIXELS,
    exclude: Sequence[str] | None = None,
    force: bool = False,
    batch_size: int | None = None,
    workers: int = 4,
    max_memory: int | str | None = None,
    like: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    compile: bool = False,
    rank: int = 0,
    world_size: int = 1,
    progress: bool = True,
    on_failure: Callable[[Path, str], None] | None = None,
) -> Report:
    """Write a latent file for each picture and clip, with its caption. What is up to date is skipped.

    A file that cannot be used is reported, and the others are still done. Afterwards, `output` serves exactly the
    usable sources of `source`, beside the items of other inputs. An item whose source is gone or broken is set aside.

    Args:
        vae: A model, which is not changed, or anything that `vaezoo.load` takes.
        source: A folder, a file, or a list of paths. A list's names are relative to the folder that holds them all.
        output: A folder. `a/b.jpg` becomes `a/b.jpg.safetensors` in it.
        resolution: Resize into buckets of about this many pixels squared, by aspect ratio.
        buckets: Or into the nearest in aspect ratio of these sizes, each (H, W).
        bucket_step: The sides of the buckets of `resolution` are multiples of this.
        crop: "center", "top" or "random". "none" stretches into a bucket, and else pads. The default is "center" with
            buckets, and else "none".
        flip: Also store the posterior of the mirror image.
        mask: Also store a mask, at the latents' size: alpha, or a-masklabel.png for a.png.
        frames: Take at most this many frames of a clip. Of several lengths, the longest that fits is taken.
        fps: Resample clips to this rate.
        stride: Cut each clip into windows of `frames` that start this far apart. Each is an item.
        min_frames: Leave out shorter clips and shorter last windows.
        trim: Cut a clip down to a valid length, instead of repeating its last frame.
        window: For HunyuanVideo 1, as in `vae.encode`. The default is (16, 12).
        max_pixels: A larger picture or frame fails before it is decompressed.
        exclude: Patterns such as "masks/*", of files or folders at any depth to leave out.
        force: Replace the latents of another input, model or settings. Without it, they make the call fail at once.
        batch_size: Pictures per pass. The default is 8, and 1 on a CPU.
        workers: Threads that read files.
        max_memory: As in `vae.encode`.
        like: As in `vaezoo.load`.
        device: By default the model's own, or the best there is if it is loaded here.
        dtype: For computing and storing. By default the model's own.
        compile: Use `vae.compile()`.
        rank: Of `world_size` processes, each of which makes this call and takes every n-th file.
        world_size: See `rank`.
        progress: Show a bar.
        on_failure: Called with a file and the cause as soon as it fails.
    """
    options = Options(
        resolution, buckets, bucket_step, crop, flip, mask, frames, fps, stride, min_frames, trim, max_pixels
    )
    require_count(MAX_COUNT, batch_size=batch_size, world_size=world_size)
    require_count(MAX_WORKERS, workers=workers)
    if not 0 <= rank < world_size:
        raise UsageError(f"rank must be below world_size, which is {world_size}, but it is {rank}.")
    folder = Path(output).expanduser()
    sources = _sources.find(source, folder, exclude)
    captions = Captions(sources)
    sources = captions.applied_to(sources)
    if any(path.suffix.lower() in VIDEOS for path in sources.files):
        _pixels.videos()  # A missing extra should show now, and not hours in.
    codec = Codec(
        vae,
        ["encoder"],
        like=like,
        device=device,
        dtype=dtype,
        max_memory=max_memory,
        compile=compile,
        window=window,
        fingerprints=True,
    )
    encoder = Encoder(codec, options, sources, captions, folder)
    encoder.check_outputs(force)
    # All files are shared out, done or not, because which are done changes while the processes start.
    share = sources.files[rank::world_size]
    with tqdm(total=len(share), unit="file", disable=not progress, mininterval=1) as bar:
        report = encoder.run(share, rank == 0, batch_size, workers, bar, on_failure)
    if world_size == 1:
        update_index(folder, len(report.written) + len(report.skipped))
    return report


def update_index(folder: Path, files: int) -> None:
    if files >= INDEXED_FROM:
        with contextlib.suppress(CheckpointError):  # A damaged file of no current source is the dataset's to name.
            _index.Index(folder)
