"""The work of `encode`: threads read sources ahead, pictures wait for a batch of their shape, and clips stream."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._atomic import naming_write_errors
from .._errors import MediaError
from .._overwriting import check_outputs
from . import _cutting, _fingerprints, _images, _latent_files, _workers
from ._captions import Captions
from ._codec import Codec
from ._companions import mask_of
from ._items import FLIPPED
from ._latent_files import Header
from ._matching import Matching
from ._media import failing_alone, with_channels
from ._options import Options
from ._pixels import Clip, is_clip
from ._report import Report
from ._reuse import Reuse
from ._sizing import Sizing
from ._sources import Sources
from ._spool import Spool
from ._store import Store

WAITING_BATCHES = 8
"""With many shapes, batches fill slowly. The fullest is run once this many batches' worth of pictures wait."""
_HIDDEN_SETTINGS = (
    "act_fn",
    "norm_num_groups",
    "norm_eps",
    "temporal_compression_ratio",
    "attention_head_dim",
    "encoder_causal",
    "encoder_spatial_padding_mode",
)
"""What changes a model's latents, and is not in its weights."""


class Job(NamedTuple):
    """One source that is to be encoded."""

    path: Path
    name: str
    about: dict[str, Any]
    """The header's fields that describe the source."""
    mask: Tensor | None
    """(1, H, W) in [0, 1], from a file beside the source."""
    views: Tensor | None = None
    """A picture, as `_views` gives it. None for a clip, which is read as it is encoded."""
    original_size: tuple[int, ...] = ()


class Encoder:
    """Building one reads the output folder, and changes nothing."""

    def __init__(self, codec: Codec, options: Options, sources: Sources, captions: Captions, output: Path) -> None:
        if codec.statistics is None:
            warnings.warn(
                "the latent statistics are unknown, so these files cannot be normalised. Use --like.", stacklevel=3
            )
        self._codec, self._options, self._sources, self._captions = codec, options, sources, captions
        # FLUX.2 packs its latents in patches, which must come out whole.
        self._sizing = codec.sizing(
            options, codec.vae.spatial_factor * math.lcm(*(codec.statistics or {}).get("patch", [1]))
        )
        self._report, self._frames, self._channels = Report(), 0, codec.vae.pixel_channels
        self._prefixes = ["", FLIPPED][: 1 + options.flip]
        self._picture_settings, self._clip_settings = _settings(codec, options, self._sizing)
        self._store = Store(output, self._fits)
        self._matching = Matching(self._store, sources)

    def check_outputs(self, force: bool) -> None:
        objections = self._matching.objections()
        check_outputs(objections, models=self._codec.paths, objection=objections.get, force=force)
        self._replaced = {
            path for path, label in self._matching.labels.items() if objections.keys() & self._store.paths(label.name)
        }

    def run(
        self,
        share: list[Path],
        is_first_rank: bool,
        batch_size: int | None,
        workers: int,
        bar: Any,
        on_failure: Callable[[Path, str], None] | None,
    ) -> Report:
        self._bar, self._on_failure = bar, on_failure
        self._reuse = Reuse(self._store, self._matching, self._sources, share, self._report)
        self._report.ignored |= self._sources.ignored if is_first_rank else {}
        if is_first_rank and (kept := self._matching.of_similar_input):
            warnings.warn(
                f"This input shares most of its files with an earlier one. That one's {len(kept)} other items stay in "
                f"the training set, such as {self._store.path(kept[0].name)}. Delete them if they are not wanted.",
                stacklevel=3,
            )
        self._store.prepare(self._matching.labels[path].name for path in share)
        batch_size = batch_size or (1 if self._codec.device.type == "cpu" else 8)
        waiting: dict[tuple[int, ...], list[Job]] = {}
        with _workers.pool(workers) as pool:
            self._reuse.set_aside_stale_items(is_first_rank, pool.map)
            for path, preparing in _workers.ahead(pool, self._prepare, share, max(workers, 2 * batch_size)):
                with self._alone(path):
                    if (job := preparing.result()) is None:
                        self._report.skipped.append(path)
                        self._bar.update()
                    elif job.views is None:
                        self._encode_clip(job)
                    else:
                        waiting.setdefault(self._sizing.padded_size(job.views), []).append(job)
                fullest = max(waiting, key=lambda shape: len(waiting[shape]), default=None)
                crowded = sum(map(len, waiting.values())) >= WAITING_BATCHES * batch_size
                if fullest is not None and (crowded or len(waiting[fullest]) >= batch_size):
                    self._encode_pictures(waiting.pop(fullest))
        for jobs in waiting.values():
            self._encode_pictures(jobs)
        self._reuse.finish()
        unserved = self._report.failed.keys() | self._report.ignored.keys()
        self._report.uncaptioned = sorted(set(self._report.uncaptioned) - unserved)
        return self._report

    def _settings_for(self, size: list[int]) -> dict[str, Any]:
        return self._clip_settings if len(size) == 3 else self._picture_settings

    def _fits(self, header: Header) -> bool:
        same_settings = (header.statistics, header.settings) == (
            self._codec.statistics,
            self._settings_for(header.size),
        )
        return same_settings and self._codec.has_encoder_of(header)

    def _prepare(self, path: Path) -> Job | None:
        """Runs in a worker. None if there are latents of the source already."""
        (name, input_id), (stat, fingerprint) = self._matching.labels[path], self._matching.fingerprint(path)
        caption, mask_file = self._captions.of(path), mask_of(path) if self._options.mask else None
        about: dict[str, Any] = {
            "source": name,
            "input_id": input_id,
            "source_stat": stat + _latent_files.LINKED if self._matching.is_linked(path) else stat,
            "source_fingerprint": fingerprint,
        }
        about |= {"caption": caption, "mask_fingerprint": mask_file and _fingerprints.of_file(mask_file)}
        if self._captions.exist and not caption:
            self._report.uncaptioned.append(path)
        if self._reuse.serve(path, about):
            return None
        job = Job(path, name, about, _images.read_mask(mask_file, self._options.max_pixels) if mask_file else None)
        if is_clip(path):
            return job
        values = _images.read(path, self._options.max_pixels)
        return job._replace(views=self._views(values, job), original_size=values.shape[1:])

    def _views(self, values: Tensor, job: Job) -> Tensor:
        """(views, C, H, W): the picture at its size, and with `flip` its mirror image. With `mask`, that follows C."""
        if self._options.mask:
            # A mask weighs the loss, so the colours beneath it stay as they are.
            colours = with_channels(values if self._channels == 4 else values[:3], self._channels)
            mask = with_channels(values, 4)[3:] if job.mask is None else _resized_mask(job.mask, values) * 2 - 1
            x = self._sizing.fit(torch.cat([colours, mask]), job.name)
        else:
            x = self._sizing.fit(with_channels(values, self._channels), job.name)
        return torch.stack([x, x.flip(-1)]) if self._options.flip else x[None]

    def _masks(self, padded: Tensor) -> Tensor:
        """The mean alpha of each latent pixel, in [0, 1], from padded views."""
        alpha = (padded[:, self._channels] + 1) / 2
        return F.avg_pool2d(alpha, self._codec.vae.spatial_factor).unsqueeze(1)

    def _encode_pictures(self, jobs: list[Job]) -> None:
        posterior, views = None, [job.views for job in jobs if job.views is not None]
        with self._alone(jobs[0].path) if len(jobs) == 1 else failing_alone(lambda cause: None):
            padded = torch.cat([self._sizing.pad(x) for x in views])
            posterior = self._codec.encode(padded[:, : self._channels])
        if posterior is None:
            for job in jobs if len(jobs) > 1 else ():  # One by one, to find the one at fault.
                self._encode_pictures([job])
            return
        results = posterior._asdict() | ({"mask": self._masks(padded)} if self._options.mask else {})
        for i, (job, x) in enumerate(zip(jobs, views)):
            with self._alone(job.path):
                self._write(job, list(x.shape[2:]), self._named({k: v[i * len(x) :] for k, v in results.items()}))
                self._count_frames(1)
                self._done(job, [0])

    def _encode_clip(self, job: Job) -> None:
        clip, timing = Clip(job.path, self._options.max_pixels, self._options.fps), self._codec.vae.arch.timing
        if not (cuts := _cutting.cuts_of(clip, self._options, timing)):
            self._report.ignored[job.path] = reason = f"is shorter than {self._options.min_frames} frames"
            self._reuse.withdraw(job.path, f"its source {reason}")
            self._bar.update()
            return
        fps, padded, original = clip.rate(), False, list[int]()

        def frames() -> Iterator[Tensor]:
            for values in clip.values(_cutting.frames_needed(cuts)):
                original[:] = values.shape[1:]
                yield self._views(values, job)

        # The first window's file lists the others, so it is written last.
        with contextlib.ExitStack() as until_the_end:
            for cut, window in zip(cuts, _cutting.windows(frames(), cuts)):
                with contextlib.ExitStack() as until_written:
                    size, tensors = self._encode_window(window, until_written if cut.start else until_the_end)
                    job, padded = job._replace(original_size=tuple(original)), padded or not timing.is_safe(size[0])
                    if cut.start:
                        self._write(job, size, tensors, fps=fps, start=cut.start)
                    else:
                        write_first = functools.partial(self._write, job, size, tensors, fps=fps)
            write_first(later_starts=[cut.start for cut in cuts[1:]])
        self._report.padded += [job.path] * padded
        self._done(job, [cut.start for cut in cuts])

    def _encode_window(
        self, frames: Iterator[Tensor], scratch: contextlib.ExitStack
    ) -> tuple[list[int], dict[str, Any]]:
        """Its size (T, H, W) and its tensors, which wait in files that `scratch` closes."""
        size, masks, spools = [0], list[Tensor](), dict[str, Spool]()

        def chunks() -> Iterator[Tensor]:
            for x in _workers.one_ahead(self._codec.chunks(frames)):
                size[:], padded = [size[0] + x.shape[2], *x.shape[3:]], self._sizing.pad(x)
                masks.extend([self._masks(padded)] if self._options.mask else ())
                self._count_frames(x.shape[2])
                yield padded[:, : self._channels]

        with contextlib.closing(chunks()) as source:  # type: ignore[type-var]
            for posterior in self._codec.encode_clip(source):
                for name, part in self._named(posterior._asdict()).items():
                    with naming_write_errors(self._store.root):
                        if name not in spools:
                            spools[name] = Spool(scratch.enter_context(self._store.scratch_file()))
                        spools[name].append(part)
        tensors = {name: spool.pieces() for name, spool in spools.items()}
        return size, tensors | (self._named({"mask": self._per_latent_frame(torch.cat(masks, 2))}) if masks else {})

    def _per_latent_frame(self, masks: Tensor) -> Tensor:
        """The first frame by itself, and then the mean of each run that makes one latent frame."""
        timing, frames = self._codec.vae.arch.timing, masks.shape[2]
        padded = masks[:, :, torch.arange(timing.next_safe(frames)).clamp_max(frames - 1)]
        return torch.stack([part.mean(2) for part in padded.split(timing.frames_of_latents(padded.shape[2]), 2)], 2)

    def _named(self, results: dict[str, Tensor]) -> dict[str, Any]:
        """From batches of views to the tensors of one file."""
        named = {prefix + name: view for name, batch in results.items() for prefix, view in zip(self._prefixes, batch)}
        if not all(tensor.isfinite().all() for tensor in named.values()):
            raise MediaError("its latents are not finite (NaN or infinity)")
        return named

    def _write(
        self, job: Job, size: list[int], tensors: dict[str, Any], fps: float | None = None, **window: Any
    ) -> None:
        header = Header(
            model=self._codec.name,
            model_fingerprint=self._codec.fingerprint,
            encoder_fingerprint=self._codec.encoder_fingerprint(self._codec.vae.dtype),
            statistics=self._codec.statistics,
            variational=self._codec.vae.arch.variational,
            settings=self._settings_for(size),
            original_size=list(job.original_size),
            size=size,
            fps=fps,
            **job.about,
            **window,
        )
        _latent_files.write(self._store.path(job.name, header.start), header, tensors)

    def _done(self, job: Job, starts: list[int]) -> None:
        self._store.keep_only(job.name, starts)
        self._report.written.append(job.path)
        self._report.enlarged += [job.path] * self._sizing.place(job.original_size, job.name).is_enlarged
        if job.path in self._replaced:
            self._report.replaced.append(job.path)
        self._bar.update()

    def _count_frames(self, frames: int) -> None:
        self._frames += frames
        self._bar.set_postfix_str(f"{self._frames} frames", refresh=frames > 1)

    def _alone(self, path: Path) -> contextlib.AbstractContextManager[None]:
        def fail(cause: str) -> None:
            self._report.failed[path] = cause
            self._reuse.withdraw(path, "its source failed")
            self._bar.update()
            if self._on_failure is not None:
                self._on_failure(path, cause)

        return failing_alone(fail)


def _resized_mask(mask: Tensor, picture: Tensor) -> Tensor:
    (rows, columns), (height, width) = mask.shape[1:], picture.shape[1:]
    if abs(rows * width - columns * height) > max(height, width):  # More than rounding to whole pixels explains.
        raise MediaError(f"is {height}x{width}, but its mask is {rows}x{columns}, which has another aspect ratio")
    return F.interpolate(mask[None], (height, width), mode="bilinear", antialias=True)[0]


def _settings(codec: Codec, options: Options, sizing: Sizing) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that changes the latents of a picture, and of a clip.

    An option that came with version 2 is there only if used.
    """
    config, frames = codec.vae.arch.to_config(), options.frames
    picture: dict[str, Any] = {"buckets": sizing.buckets, "crop": sizing.crop}
    picture["dtype"] = str(codec.vae.dtype).removeprefix("torch.")
    picture |= {key: config[key] for key in _HIDDEN_SETTINGS if key in config}
    picture |= {key: True for key in ("flip", "mask") if getattr(options, key)}
    clip = {
        "frames": frames if len(frames) > 1 else max(frames, default=None),
        "fps": options.fps and float(options.fps),
    }
    clip |= {key: int(value) for key in ("stride", "min_frames", "trim") if (value := getattr(options, key))}
    return picture, picture | clip | ({"window": [int(n) for n in codec.window]} if codec.window else {})
