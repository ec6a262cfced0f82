"""`AutoencoderKL` and `AutoencoderKLFlux2`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from ..._checkpoints.mapping import to_ours
from ..._chunking import Direction
from ..._families.kl.checkpoint import OLD_ATTENTION
from ..._families.kl.model import KL, Flux2Arch, KLArch
from .._adapter import Images
from .._attention import AttentionSwitches
from .._deriving import constructor, theirs
from .._tiling import Grid


class _KL(Images, AttentionSwitches, KL):  # type: ignore[misc]
    _no_split_modules: ClassVar[list[str]] = ["Residual", "Attention"]
    _latent_norm = nn.BatchNorm2d  # Pipelines expect the statistics in the model's dtype.

    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:  # type: ignore[override]
        return super().decode(z, return_dict)

    def enable_tiling(self) -> None:
        self.use_tiling = True

    def _init_switches(self) -> None:
        self._add_processors()
        self.tile_sample_min_size: Any = self.config.sample_size
        self.tile_latent_min_size = _first(self.config.sample_size) // self.arch.spatial_factor
        self.tile_overlap_factor = 0.25

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        pixels = _first(self.tile_sample_min_size)
        return (Grid.of_overlap(direction, pixels, self.tile_latent_min_size, self.tile_overlap_factor),) * 2

    def _fix_state_dict_keys_on_load(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = to_ours(state_dict, [OLD_ATTENTION])
        state_dict.clear()
        state_dict.update(renamed)
        return state_dict


class AutoencoderKL(_KL, theirs("AutoencoderKL")):  # type: ignore[misc]
    """Stable Diffusion, SDXL, SD3 and FLUX.1."""

    _arch_kind = KLArch
    __init__ = constructor(KLArch)


class AutoencoderKLFlux2(_KL, theirs("AutoencoderKLFlux2")):  # type: ignore[misc]
    """FLUX.2."""

    _arch_kind = Flux2Arch
    __init__ = constructor(Flux2Arch)


def _first(size: int | Sequence[int] | None) -> int:
    return size[0] if isinstance(size, list | tuple) else size or 512  # type: ignore[return-value]
