"""diffusers' tiles for LTX-2.5. The first three stages run whole, and the last two on tiles of their result.

Each of those passes is a model of its own around the shared decoder, so that it is planned as any call is.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autoencoder import Autoencoder
from .._cache import Cache
from .._chunking import Direction, Timing
from .._families.ltx25.config import LTX25Arch
from .._families.ltx25.decoder import CellTile, Decoder
from .._families.ltx25.timing import WholeClips
from .._latents import standard_normal
from .._ops import Carried, FeatureMap, run
from .._progress import in_part
from .._run.call import NOISE
from .._run.options import Extras, Options
from .._run.temporal_tiles import blended

CELLS_PER_LATENT = 4
"""On each axis."""
FRAMES_PER_CELL = 2


@dataclasses.dataclass(frozen=True)
class _PartArch(LTX25Arch):
    """From latents to cells, or if it `is_tile` from some cells to their pixels."""

    is_tile: bool = False
    starts_clip: bool = True
    repeated_cells: int = 0
    """Of a tile's frames, those at the end that come from the repeated latent frames, and give no pixels."""

    def build(self) -> "_Part":
        return _Part(self, Decoder(self))

    @property
    def spatial_factor(self) -> int:
        return 2 * self.patch_size if self.is_tile else CELLS_PER_LATENT

    @property
    def timing(self) -> Timing:
        if not self.is_tile:
            return WholeClips(CELLS_PER_LATENT, more_frames=CELLS_PER_LATENT * self.repeated_frames)
        return WholeClips(FRAMES_PER_CELL, more_frames=1 - self.starts_clip - FRAMES_PER_CELL * self.repeated_cells)

    def computed_latents(self, direction: Direction, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes)

    def noise_shape(self, direction: Direction, shape: Sequence[int]) -> tuple[int, ...]:
        return super().noise_shape(direction, shape) if self.is_tile else ()

    def values_per_pixel(self, direction: Direction) -> float:
        return super().values_per_pixel(direction) if self.is_tile else max(self.decoder_stage_channels[2:4])


class _Part(Autoencoder):
    arch: _PartArch

    def __init__(self, arch: _PartArch, decoder: Decoder) -> None:
        super().__init__(arch)
        self.encoder, self.decoder = None, decoder

    def _channels(self, direction: Direction) -> tuple[int, int]:
        cell_channels = self.arch.decoder_stage_channels[-2]
        if self.arch.is_tile:
            return cell_channels, self.arch.out_channels
        return self.arch.latent_channels, cell_channels

    def _decode_chunk(  # type: ignore[override]
        self, x: FeatureMap, cache: Cache | None, settings: int | None = None, conditions: Any = None, **_: Any
    ) -> Carried:
        if not self.arch.is_tile:
            return run(self.decoder, x, gives_cells=True), cache
        tile = CellTile(x.shape[2] - self.arch.repeated_cells, self.arch.starts_clip)
        return run(self.decoder, x, noise=(conditions or {}).get(NOISE), steps=settings, tile=tile), cache


class _Span(NamedTuple):
    """One axis of a tile."""

    cells: slice
    pixels: slice
    blended: int
    """Its first pixels that fade in from the tile before it."""
    kept: int | None
    """Its pixels before the next tile's first. None for the last tile."""


def decode_in_tiles(
    vae: Any, z: Tensor, sizes: Sequence[int], strides: Sequence[int], options: Options, extras: Extras
) -> Tensor:
    """`sizes` and `strides` count frames, rows and columns of pixels."""
    arch: LTX25Arch = vae.arch

    def through(x: Tensor, noise: Tensor | None = None, **kind: Any) -> Tensor:
        part = _Part(_PartArch.from_config(arch.to_config() | kind), vae.decoder)
        part._checkpointing = vae._checkpointing
        return part._pass("decode", x, tuple(x.shape), options, extras=extras._replace(noise=noise))

    spans = [_spans(arch, axis, z.shape[2 + axis], sizes[axis], strides[axis]) for axis in range(3)]
    count = 1 + len(spans[0]) * len(spans[1]) * len(spans[2])
    numbers = itertools.count()
    with in_part(next(numbers), count):
        cells = through(z)
    steps = extras.settings or arch.decoder_num_inference_steps
    noise = None
    if steps != 1 or arch.decoder_model_output_type != "x0":  # Otherwise each tile draws its own.
        noise = standard_normal(cells.new_empty(()).expand(arch.noise_shape("decode", z.shape)), extras.generator)

    def pixels_of(frames: _Span, rows: _Span, columns: _Span) -> Tensor:
        repeated = CELLS_PER_LATENT * arch.repeated_frames if frames.kept is None else 0
        x = cells[:, :, frames.cells.start : frames.cells.stop + repeated, rows.cells, columns.cells]
        own_noise = None if noise is None else noise[:, :, frames.pixels, rows.pixels, columns.pixels]
        with in_part(next(numbers), count):
            return through(x, own_noise, is_tile=True, starts_clip=not frames.cells.start, repeated_cells=repeated)

    stretches: list[Tensor] = []
    before = None
    for frames in spans[0]:
        stretch = _joined_in_space(lambda *sides, frames=frames: pixels_of(frames, *sides), *spans[1:])  # type: ignore[misc]
        before = stretch if before is None else blended(before, stretch, frames.blended, -3)
        stretches.append(before[:, :, : frames.kept])
    return torch.cat(stretches, 2)


def _joined_in_space(pixels_of: Callable[[_Span, _Span], Tensor], down: list[_Span], across: list[_Span]) -> Tensor:
    strips: list[Tensor] = []
    above: list[Tensor] = []
    for rows in down:
        finished: list[Tensor] = []
        for number, columns in enumerate(across):
            tile = pixels_of(rows, columns)
            if above:
                tile = blended(above[number], tile, rows.blended, -2)
            finished.append(blended(finished[-1], tile, columns.blended, -1) if finished else tile)
        strips.append(torch.cat([tile[..., : rows.kept, : span.kept] for tile, span in zip(finished, across)], -1))
        above = finished
    return torch.cat(strips, -2)


def _spans(arch: LTX25Arch, axis: int, latents: int, size: int, stride: int) -> list[_Span]:
    """Tiles that are too small for the windows grow, and a stride that would leave gaps shrinks."""
    is_time = axis == 0
    scale = FRAMES_PER_CELL if is_time else 2 * arch.patch_size
    length = CELLS_PER_LATENT * (latents - 1) + 1 if is_time else CELLS_PER_LATENT * latents
    least = max(arch.windows[-2][axis], -(-arch.windows[-1][axis] // 2))
    size = max(int(size) // scale, least)
    stride = min(max(int(stride) // scale, 1), size)
    starts = [0] if length <= size else list(range(0, length - least + 1, stride))
    stops = [*(min(start + size, length) for start in starts[:-1]), length]

    def pixel_at(cell: int) -> int:
        return max(0, cell * scale - is_time)

    kept = [*(pixel_at(second) - pixel_at(first) for first, second in itertools.pairwise(starts)), None]
    return [
        _Span(slice(start, stop), slice(pixel_at(start), pixel_at(stop)), (size - stride) * scale, own)
        for start, stop, own in zip(starts, stops, kept)
    ]
