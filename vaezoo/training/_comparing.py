"""The work of `vaezoo compare`: every model on the same pixels."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

from .._loading import shareable_name
from .._measure import peak_memory
from ..data import _images
from ..data._codec import CHUNK, Codec
from ..data._media import as_rgb, failing_alone
from ..data._options import Options
from ..data._roundtrip import RoundTrip
from ..data._sizing import Sizing
from ..data._sources import Sources
from ._perceptual import Distance, mean_distance
from ._scores import Quality

Scores = dict[str, float]
WORST_CASES, CROP, ZOOM, LABEL = 4, 96, 2, 14


class Comparison:
    """`open_model(name)` is called when a model is needed, so that one is in memory at a time."""

    def __init__(
        self,
        models: Sequence[str],
        open_model: Callable[[str], Codec],
        sources: Sources,
        options: Options,
        sizing: Sizing,
        distance: Distance | None,
    ) -> None:
        self._models, self._open, self._sources, self._options = models, open_model, sources, options
        self._sizing, self._distance = sizing, distance
        self._scores, self.failed = list[dict[Path, Scores]](), dict[Path, str]()

    def rows(self) -> list[dict[str, Any]]:
        """One for each model, over the files that all of them could take."""
        peaks = []
        for model in self._models:
            codec, scores = self._open(model), dict[Path, Scores]()
            for path in tqdm(self._usable(), model, unit="file", disable=None):
                with failing_alone(functools.partial(self.failed.__setitem__, path)):
                    if not scores:
                        self._run(codec, path)  # The first pass also prepares the weights, so it is not timed.
                    scores[path] = self._score(codec, path)
            largest = max(scores, key=lambda path: scores[path]["probed_pixels"], default=None)
            peaks.append(largest and peak_memory(functools.partial(self._run, codec, largest), codec.device)[0])
            self._scores.append(scores)
            del codec
        return [self._row(*entry) for entry in zip(self._models, self._scores, peaks)] if self._usable() else []

    def write_sheet(self, path: Path, stamp: str) -> None:
        """A row for each of the files with the lowest PSNR: the input's worst place, and then each model's version."""
        worst = sorted(self._usable(), key=lambda file: min(scores[file]["psnr"] for scores in self._scores))[
            :WORST_CASES
        ]
        originals, results = list[Tensor](), list[list[Tensor]]()
        for codec in map(self._open, self._models):
            frames = [self._last_frame(codec, file) for file in worst]
            originals, results = [x for x, _ in frames], [*results, [y for _, y in frames]]
        rows = [_worst_crops(x, versions) for x, *versions in zip(originals, *results)]
        labels = Image.new("L", (rows[0].shape[-1], LABEL), 255)
        for column, name in enumerate(["input", *map(shareable_name, self._models)]):
            ImageDraw.Draw(labels).text((column * CROP * ZOOM + 2, 1), name[-30:].encode("ascii", "replace").decode())
        _images.write(
            path, torch.cat([(torch.from_numpy(np.array(labels)) / 127.5 - 1).expand(3, -1, -1), *rows], 1), stamp=stamp
        )

    def _usable(self) -> list[Path]:
        return [path for path in self._sources.files if path not in self.failed]

    def _trip(self, codec: Codec, path: Path) -> RoundTrip:
        return RoundTrip(codec, path, self._sources.name(path), self._options, self._sizing)

    def _run(self, codec: Codec, path: Path) -> None:
        """Only the start of a clip: measuring a peak on a CPU keeps a record of every allocation."""
        options = replace(self._options, frames=min([*self._options.frames, _frames_to_peak(codec)]))
        for _ in RoundTrip(codec, path, self._sources.name(path), options, self._sizing):
            pass

    def _last_frame(self, codec: Codec, path: Path) -> tuple[Tensor, Tensor]:
        for x, y in self._trip(codec, path):
            pair = as_rgb(x[:, -1]).clone(), as_rgb(y[:, -1]).clone()
        return pair

    @torch.no_grad()
    def _score(self, codec: Codec, path: Path) -> Scores:
        trip, quality, distances = self._trip(codec, path), Quality(), list[float]()
        for x, y in trip:
            quality.add(x, y)
            for pair in zip(x.unbind(1), y.clamp(-1, 1).unbind(1)) if self._distance else ():
                distances.append(float(mean_distance(self._distance, *(one[None].to(codec.device) for one in pair))))  # type: ignore[arg-type]
        sizes = {"seconds": trip.seconds, "pixels": math.prod(trip.size), "latents": math.prod(trip.latent_shape)}
        sizes["probed_pixels"] = min(math.prod(trip.size[:-2]), _frames_to_peak(codec)) * math.prod(trip.size[-2:])
        return {"psnr": quality.psnr, "ssim": quality.ssim, **sizes} | (
            {"perceptual": statistics.fmean(distances)} if distances else {}
        )

    def _row(self, model: str, scores: dict[Path, Scores], peak: Any) -> dict[str, Any]:
        files = [scores[path] for path in self._usable()]
        total = {key: sum(file[key] for file in files) for key in files[0]}
        means: Scores = {key: total[key] / len(files) for key in ("psnr", "ssim", "perceptual") if key in total}
        costs = {
            "latent_values_per_pixel": total["latents"] / total["pixels"],
            "seconds": total["seconds"],
            "peak_bytes": peak,
        }
        return {"model": model, **means, **costs, "files": len(files)}


def _frames_to_peak(codec: Codec) -> int:
    """After this many frames, a stream's memory no longer grows."""
    if not codec.vae.causal:
        return 2
    return 1 + 4 * max(CHUNK, codec.vae.arch.timing.later("encode"), *(codec.window or ()))


def _worst_crops(original: Tensor, versions: list[Tensor]) -> Tensor:
    """Side by side and enlarged: the square in which the versions together are furthest from the original."""
    height, width = (min(CROP, side) for side in original.shape[1:])
    error = torch.stack([(y - original).square().mean(0) for y in versions]).sum(0)
    squares = F.avg_pool2d(error[None], (height, width), 8)[0]
    top, left = (8 * n for n in divmod(int(squares.argmax()), squares.shape[1]))
    crops = (x[:, top : top + height, left : left + width] for x in (original, *versions))
    row = torch.cat([F.pad(crop, (0, CROP - width), value=1) for crop in crops], 2)
    return row.repeat_interleave(ZOOM, 1).repeat_interleave(ZOOM, 2)
