"""`vaezoo encode`."""

import collections
import hashlib
import math
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from .. import _latent_files
from .._atomic import sweep
from .._errors import CheckpointError, UsageError
from .._latent_files import Header, Spool
from . import images, media, workers
from .codec import Codec
from .ranks import Ranks
from .report import failure
from .sizing import Sizing, buckets_for

WAITING_BATCHES = 8
"""With many shapes, batches fill slowly. The fullest is run once this many batches' worth of images wait."""
_HIDDEN_SETTINGS = ("act_fn", "norm_num_groups", "norm_eps", "temporal_compression_ratio", "attention_head_dim")
"""What changes a model's latents, and is not in its weights."""


class Item(NamedTuple):
    path: Path
    name: str
    """Its path within the input folder."""
    stat: list[int]
    fingerprint: str
    pixels: Tensor | None = None
    original_size: tuple[int, ...] = ()


def run(args: Namespace) -> int:
    files = media.find(args.input)
    if any(map(media.is_video, files)):
        from . import videos  # noqa: F401  A missing extra should show now, and not hours in.
    args.output.mkdir(parents=True, exist_ok=True)
    ranks = Ranks()
    share = ranks.share(files)
    encoder = FolderEncoder(args, Codec(args, fingerprint=True))
    with tqdm(total=len(share), unit="file", disable=ranks.rank > 0, mininterval=1) as progress:
        counts = encoder.run(share, progress.update)
    return int(ranks.finish(counts, "{} written, {} skipped, {} failed")[2] > 0)


class FolderEncoder:
    def __init__(self, args: Namespace, codec: Codec) -> None:
        self.args, self.codec = args, codec
        if codec.vae.encoder is None:
            raise UsageError(f"{args.model}: the encoder is absent from this checkpoint.")
        if codec.statistics is None:
            print(
                "warning: the latent statistics are unknown, so these files cannot be normalised. Use --like.",
                file=sys.stderr,
            )
        # FLUX.2 packs its latents in patches, which must come out whole.
        multiple = codec.vae.spatial_factor * math.lcm(*(codec.statistics or {}).get("patch", [1]))
        buckets = (
            buckets_for(args.resolution, math.lcm(args.bucket_step, multiple)) if args.resolution else args.buckets
        )
        self.sizing = Sizing(multiple, buckets, args.crop or ("center" if buckets else "none"))
        self.batch_size = args.batch_size or (1 if codec.device.type == "cpu" else 8)
        config = codec.vae.arch.to_config()
        self._settings = {"buckets": buckets, "crop": self.sizing.crop, "dtype": args.dtype}
        self._settings |= {key: config[key] for key in _HIDDEN_SETTINGS if key in config}
        self._counts = collections.Counter[str]()
        self._tick: Callable[[], object] = lambda: None

    def run(self, files: Iterable[Path], tick: Callable[[], object]) -> list[int]:
        """The numbers written, skipped and failed."""
        self._tick, files = tick, list(files)
        for folder in {self._target(path).parent for path in files}:
            sweep(folder)
        waiting: dict[tuple[int, ...], list[Item]] = {}
        with workers.pool(self.args.workers) as pool:
            for path, loading in workers.ahead(pool, self._load, files, max(self.args.workers, 2 * self.batch_size)):
                try:
                    item = loading.result()
                    if item is None:
                        self._count("skipped")
                    elif item.pixels is None:
                        self._video(item)
                    else:
                        waiting.setdefault(self.sizing.padded_size(item.pixels), []).append(item)
                except media.ITEM_ERRORS as error:
                    self._fail(path, error)
                fullest = max(waiting, key=lambda shape: len(waiting[shape]), default=None)
                crowded = sum(map(len, waiting.values())) >= WAITING_BATCHES * self.batch_size
                if fullest is not None and (crowded or len(waiting[fullest]) >= self.batch_size):
                    self._images(waiting.pop(fullest))
        for items in waiting.values():
            self._images(items)
        return [self._counts[outcome] for outcome in ("written", "skipped", "failed")]

    def _load(self, path: Path) -> Item | None:
        """Runs in a worker. None if the item is up to date; a video is read later."""
        status = path.stat()
        if not path.is_file():
            raise media.MediaError("is no regular file")
        stat, old = [status.st_size, status.st_mtime_ns, status.st_ctime_ns], self._current_header(path)
        if old and old.source_stat == stat:
            return None
        item = Item(path, path.relative_to(self.args.input).as_posix(), stat, _sha256(path))
        if old and old.source_fingerprint == item.fingerprint:
            return None
        if media.is_video(path):
            return item
        x = images.read(path, self.codec.vae.pixel_channels, self.args.max_pixels)
        return item._replace(pixels=self.sizing.fit(x, item.name), original_size=x.shape[1:])

    def _current_header(self, path: Path) -> Header | None:
        """That of the item's latent file, if it is whole and of this model and these settings."""
        try:
            old = _latent_files.describe(self._target(path))[0]
        except CheckpointError:
            return None
        wanted = (self.codec.fingerprint, self.codec.statistics, self._settings_for(path))
        return old if (old.model_fingerprint, old.statistics, old.settings) == wanted else None

    def _images(self, items: list[Item]) -> None:
        pixels: list[Any] = [item.pixels for item in items]
        try:
            posterior = self.codec.encode(torch.stack([self.sizing.pad(x) for x in pixels]))
        except media.ITEM_ERRORS as error:
            for item in items:  # One by one, to find the one at fault.
                self._images([item]) if len(items) > 1 else self._fail(item.path, error)
            return
        for item, x, mean, logvar in zip(items, pixels, *posterior):
            try:
                self._write(item, list(x.shape[1:]), None, _finite(mean), _finite(logvar))
            except media.ITEM_ERRORS as error:
                self._fail(item.path, error)

    def _video(self, item: Item) -> None:
        from .videos import Video

        args, codec = self.args, self.codec
        video, original = (
            Video(item.path, codec.vae.pixel_channels, args.max_pixels, args.frames, args.fps),
            list[int](),
        )

        def fitted() -> Iterator[Tensor]:
            for frame in video:
                original[:] = frame.shape[1:]
                yield self.sizing.fit(frame, item.name)

        chunks, cache, frames = codec.chunks(fitted()), dict[str, Tensor](), 0
        with (
            workers.pool(1) as reader,
            tempfile.TemporaryFile(dir=args.output, prefix=".") as means,
            tempfile.TemporaryFile(dir=args.output, prefix=".") as logvars,
        ):
            spools, coming = (Spool(means), Spool(logvars)), reader.submit(next, chunks, None)
            while (x := coming.result()) is not None:
                coming = reader.submit(next, chunks, None)
                posterior, cache = codec.encode_chunk(self.sizing.pad(x), cache)
                for spool, part in zip(spools, posterior):
                    spool.append(_finite(part))
                frames, sides = frames + x.shape[1], x.shape[2:]
            done = item._replace(original_size=tuple(original))
            self._write(done, [frames, *sides], video.fps, spools[0].pieces(), spools[1].pieces())

    def _write(self, item: Item, size: list[int], fps: float | None, mean: Any, logvar: Any) -> None:
        header = Header(
            model=self.codec.name,
            model_fingerprint=self.codec.fingerprint,
            statistics=self.codec.statistics,
            variational=self.codec.vae.arch.variational,
            settings=self._settings_for(item.path),
            source=item.name,
            source_fingerprint=item.fingerprint,
            source_stat=item.stat,
            original_size=list(item.original_size),
            size=size,
            fps=fps,
        )
        _latent_files.write(self._target(item.path), header, mean, logvar)
        self._count("written")

    def _settings_for(self, path: Path) -> dict[str, Any]:
        return self._settings | ({"frames": self.args.frames, "fps": self.args.fps} if media.is_video(path) else {})

    def _target(self, path: Path) -> Path:
        """The whole name is kept, so that a.jpg and a.png stay apart."""
        return self.args.output / f"{path.relative_to(self.args.input)}{_latent_files.SUFFIX}"

    def _fail(self, path: Path, error: Exception) -> None:
        tqdm.write(failure(path, error), sys.stderr)
        self._count("failed")

    def _count(self, outcome: str) -> None:
        self._counts[outcome] += 1
        self._tick()


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _finite(latents: Tensor) -> Tensor:
    if not latents.isfinite().all():
        raise media.MediaError("its latents are not finite (NaN or infinity)")
    return latents
