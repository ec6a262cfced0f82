"""The tiling attributes that several of diffusers' classes share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._chunking import Direction
from .._run.temporal_tiles import TemporalTiles, Window
from ._adapter import Adapter
from ._tiling import Grid

SIDES = ("height", "width")


class Strided(Adapter):
    """Tiles given by their size and stride."""

    _default_tiles: ClassVar[tuple[int, int]] = (256, 192)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_sample_stride_height: float | None = None,
        tile_sample_stride_width: float | None = None,
    ) -> None:
        self.use_tiling = True
        self.tile_sample_min_height: int = tile_sample_min_height or self.tile_sample_min_height
        self.tile_sample_min_width: int = tile_sample_min_width or self.tile_sample_min_width
        self.tile_sample_stride_height: float = tile_sample_stride_height or self.tile_sample_stride_height
        self.tile_sample_stride_width: float = tile_sample_stride_width or self.tile_sample_stride_width

    def _init_switches(self) -> None:
        self.spatial_compression_ratio = self.config.get("scale_factor_spatial") or self.arch.spatial_factor
        self.tile_sample_min_height = self.tile_sample_min_width = self._default_tiles[0]
        self.tile_sample_stride_height = self.tile_sample_stride_width = self._default_tiles[1]

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        sizes = ((getattr(self, f"tile_sample_min_{s}"), getattr(self, f"tile_sample_stride_{s}")) for s in SIDES)
        down, across = (Grid.of_stride(direction, *s, self.arch.spatial_factor, self._tile_patch()) for s in sizes)
        return down, across

    def _tile_patch(self) -> int:
        """The side of the patches that are folded before tiles are cut."""
        return 1

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        scale = 1 if direction == "encode" else self.arch.spatial_factor
        return self.tile_sample_min_height // scale, self.tile_sample_min_width // scale


class Windowed(Strided):
    """Also windows in time, which lie outside the tiles."""

    _decoded_windows_drop_last: ClassVar[bool] = False

    def enable_tiling(  # type: ignore[override]
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_sample_min_num_frames: int | None = None,
        tile_sample_stride_height: float | None = None,
        tile_sample_stride_width: float | None = None,
        tile_sample_stride_num_frames: float | None = None,
    ) -> None:
        super().enable_tiling(
            tile_sample_min_height, tile_sample_min_width, tile_sample_stride_height, tile_sample_stride_width
        )
        self.tile_sample_min_num_frames: int = tile_sample_min_num_frames or self.tile_sample_min_num_frames
        self.tile_sample_stride_num_frames: Any = tile_sample_stride_num_frames or self.tile_sample_stride_num_frames

    def _init_switches(self) -> None:
        super()._init_switches()
        self.temporal_compression_ratio = self.temporal_factor

    def _uses_windows(self, direction: Direction) -> bool:
        raise NotImplementedError

    def _run(self, direction: Direction, x: Tensor, **how: Any) -> Tensor:
        one_window, factor = super()._run, self.temporal_factor
        if x.ndim != 5 or not self._uses_windows(direction):
            return one_window(direction, x, **how)
        grid = Grid.of_stride(direction, self.tile_sample_min_num_frames, self.tile_sample_stride_num_frames, factor)
        drops_last = direction == "decode" and self._decoded_windows_drop_last
        tiles = TemporalTiles(*grid.repaired(direction, factor, False)[:4], drops_last)
        if self.arch.usual_window and not self.use_tiling and self._max_memory is not None:
            # Only the native call counts what blending holds.
            scale = factor if direction == "decode" else 1
            return self._whole(
                direction, x, window=(tiles.size * scale // factor * factor, tiles.stride * scale), **how
            )
        windows = tiles.windows(x.shape[2])

        def run(window: Window) -> Tensor:
            frames = x.narrow(2, window.start, window.frames)
            return one_window(direction, frames, **self._as_one_of(len(windows), how))

        return torch.cat([y for y, _ in tiles.blended(run, windows)], 2)


def refresh_latent_tiles(vae: Adapter) -> None:
    for side in SIDES:
        setattr(vae, f"tile_latent_min_{side}", int(getattr(vae, f"tile_sample_min_{side}") // vae.spatial_factor))
