"""HunyuanVideo's two classes."""

from typing import Any

from torch import Tensor

from ..._chunking import Direction
from ..._families.hunyuan.model import Hunyuan, HunyuanArch
from ..._families.hunyuan15 import model as hunyuan15
from .._adapter import DIRECT, Adapter
from .._deriving import constructor, theirs
from .._switches import SIDES, Windowed, refresh_latent_tiles
from .._tiling import Grid


class AutoencoderKLHunyuanVideo(Windowed, Hunyuan, theirs("AutoencoderKLHunyuanVideo")):  # type: ignore[misc]
    """HunyuanVideo 1. As in diffusers, a long clip is cut into blended windows by default."""

    _arch_kind = HunyuanArch
    __init__ = constructor(HunyuanArch)

    def _init_switches(self) -> None:
        super()._init_switches()
        self.time_compression_ratio = self.temporal_compression_ratio
        self.use_framewise_encoding = self.use_framewise_decoding = True
        self.tile_sample_min_num_frames, self.tile_sample_stride_num_frames = 16, 12

    def _uses_windows(self, direction: Direction) -> bool:
        return self.use_framewise_encoding if direction == "encode" else self.use_framewise_decoding


class _Half:
    def forward(self, hidden_states: Any, *, cache: Any = DIRECT) -> Any:
        run = super().forward  # type: ignore[misc]
        return run(hidden_states)[0] if cache is DIRECT else run(hidden_states, cache=cache)


class Encoder(_Half, hunyuan15.Encoder):  # type: ignore[misc]
    pass


class Decoder(_Half, hunyuan15.Decoder):  # type: ignore[misc]
    pass


class AutoencoderKLHunyuanVideo15(Adapter, hunyuan15.Hunyuan15, theirs("AutoencoderKLHunyuanVideo15")):  # type: ignore[misc]
    """HunyuanVideo 1.5."""

    _arch_kind = hunyuan15.Hunyuan15Arch
    __init__ = constructor(hunyuan15.Hunyuan15Arch)
    _halves = (Encoder, Decoder)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_latent_min_height: int | None = None,
        tile_latent_min_width: int | None = None,
        tile_overlap_factor: float | None = None,
    ) -> None:
        self.use_tiling = True
        self.tile_sample_min_height: int = tile_sample_min_height or self.tile_sample_min_height
        self.tile_sample_min_width: int = tile_sample_min_width or self.tile_sample_min_width
        self.tile_latent_min_height: int = tile_latent_min_height or self.tile_latent_min_height
        self.tile_latent_min_width: int = tile_latent_min_width or self.tile_latent_min_width
        self.tile_overlap_factor: float = tile_overlap_factor or self.tile_overlap_factor

    def tiled_decode(self, z: Tensor) -> Tensor:  # type: ignore[override]
        return super().tiled_decode(z).sample

    def _decode(self, z: Tensor) -> Tensor:  # type: ignore[override]
        return super()._decode(z).sample

    def _init_switches(self) -> None:
        self.spatial_compression_ratio, self.temporal_compression_ratio = self.spatial_factor, self.temporal_factor
        self.tile_sample_min_height = self.tile_sample_min_width = 256
        self.tile_overlap_factor = 0.25
        refresh_latent_tiles(self)

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        sizes = ([getattr(self, f"tile_{unit}_min_{side}") for unit in ("sample", "latent")] for side in SIDES)
        down, across = (
            Grid.of_overlap(direction, pixels, latents, self.tile_overlap_factor) for pixels, latents in sizes
        )
        return down, across

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor

    def _accepted(self, x: Tensor) -> Tensor:
        return self._with_valid_frames(super()._accepted(x))
