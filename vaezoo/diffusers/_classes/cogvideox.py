"""`AutoencoderKLCogVideoX`."""

from typing import Any, ClassVar

from ..._chunking import Direction, Timing
from ..._errors import UsageError
from ..._families.cogvideox import model as cogvideox
from ..._families.cogvideox.model import CogVideoX, CogVideoXArch, Scheduled
from .._adapter import DIRECT, Adapter
from .._deriving import constructor, theirs
from .._switches import SIDES, refresh_latent_tiles
from .._tiling import Grid


class _CogVideoXHalf:
    def forward(self, sample: Any, temb: Any = None, conv_cache: Any = None, *, cache: Any = DIRECT) -> Any:
        if temb is not None:
            raise UsageError("This autoencoder has no time embedding.")
        return super().forward(sample, cache=(conv_cache or {}) if cache is DIRECT else cache)  # type: ignore[misc]


class CogVideoXEncoder(_CogVideoXHalf, cogvideox.Encoder):  # type: ignore[misc]
    pass


class CogVideoXDecoder(_CogVideoXHalf, cogvideox.Decoder):  # type: ignore[misc]
    pass


class AutoencoderKLCogVideoX(Adapter, CogVideoX, theirs("AutoencoderKLCogVideoX")):  # type: ignore[misc]
    """CogVideoX."""

    _arch_kind = CogVideoXArch
    _halves = (CogVideoXEncoder, CogVideoXDecoder)
    _no_split_modules: ClassVar[list[str]] = ["Residual", "SpatialNorm"]
    __init__ = constructor(CogVideoXArch)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_overlap_factor_height: float | None = None,
        tile_overlap_factor_width: float | None = None,
    ) -> None:
        self.use_tiling = True
        self.tile_sample_min_height: int = tile_sample_min_height or self.tile_sample_min_height
        self.tile_sample_min_width: int = tile_sample_min_width or self.tile_sample_min_width
        self.tile_overlap_factor_height: float = tile_overlap_factor_height or self.tile_overlap_factor_height
        self.tile_overlap_factor_width: float = tile_overlap_factor_width or self.tile_overlap_factor_width
        refresh_latent_tiles(self)

    def _init_switches(self) -> None:
        self.num_sample_frames_batch_size, self.num_latent_frames_batch_size = 8, 2
        self.tile_sample_min_height, self.tile_sample_min_width = (
            self.arch.sample_height // 2,
            self.arch.sample_width // 2,
        )
        self.tile_overlap_factor_height, self.tile_overlap_factor_width = 1 / 6, 1 / 5
        refresh_latent_tiles(self)

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        names = ("tile_sample_min", "tile_latent_min", "tile_overlap_factor")
        down, across = (Grid.of_overlap(direction, *(getattr(self, f"{n}_{side}") for n in names)) for side in SIDES)
        return down, across

    def _timing(self) -> Timing:
        return Scheduled(self.temporal_factor, self.num_sample_frames_batch_size, self.num_latent_frames_batch_size)
