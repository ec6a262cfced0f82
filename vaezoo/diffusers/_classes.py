"""The six classes: what differs between them in diffusers is their tiling attributes and a few signatures."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from diffusers.models.autoencoders.vae import EncoderOutput
from torch import Tensor, nn

from .._checkpoints.layouts.ldm import OLD_ATTENTION
from .._checkpoints.mapping import to_ours
from .._chunking import Direction, Scheduled, Timing
from .._families.cogvideox.model import CogVideoX, CogVideoXArch
from .._families.dc.model import DC, DCArch
from .._families.kl.model import KL, Flux2Arch, KLArch
from .._families.wan.model import QwenImageArch, Wan, WanArch
from ._adapter import Adapter, constructor
from ._attention import AttentionSwitches
from ._halves import CogVideoXDecoder, CogVideoXEncoder, WanDecoder, WanEncoder
from ._outputs import PointReconstruction
from ._tiling import Grid

_SIDES = ("height", "width")


class _Images(Adapter):
    def tiled_encode(self, x: Tensor, return_dict: bool = True) -> Any:
        return self._encoded(super().tiled_encode(x), return_dict)


class _KL(_Images, AttentionSwitches, KL):  # type: ignore[misc]
    _no_split_modules: ClassVar[list[str]] = ["Residual", "Attention"]
    _latent_norm = nn.BatchNorm2d  # Pipelines expect the statistics in the model's dtype.

    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:  # type: ignore[override]
        return super().decode(z, return_dict)

    def enable_tiling(self) -> None:
        self.use_tiling = True

    def _init_switches(self) -> None:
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


_KL_FIRST = ("in_channels", "out_channels", "down_block_types", "up_block_types", "block_out_channels")
_KL_NEXT = ("layers_per_block", "act_fn", "latent_channels", "norm_num_groups", "sample_size")
_KL_STATISTICS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std", "force_upcast")


class AutoencoderKL(_KL):
    """Stable Diffusion, SDXL, SD3 and FLUX.1."""

    _arch_kind = KLArch
    __init__ = constructor(KLArch, [*_KL_FIRST, *_KL_NEXT, *_KL_STATISTICS])


class AutoencoderKLFlux2(_KL):
    """FLUX.2."""

    _arch_kind = Flux2Arch
    __init__ = constructor(Flux2Arch, [*_KL_FIRST, "decoder_block_out_channels"])


class _Strided(Adapter):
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
        sizes = ((getattr(self, f"tile_sample_min_{s}"), getattr(self, f"tile_sample_stride_{s}")) for s in _SIDES)
        down, across = (Grid.of_stride(direction, *s, self.arch.spatial_factor, self.arch.stem_factor) for s in sizes)
        return down, across

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        scale = 1 if direction == "encode" else self.arch.spatial_factor
        return self.tile_sample_min_height // scale, self.tile_sample_min_width // scale


class _Wan(_Strided, Wan):  # type: ignore[misc]
    _halves = (WanEncoder, WanDecoder)
    _no_split_modules: ClassVar[list[str]] = ["WanEncoder", "WanDecoder"]

    def clear_cache(self) -> None:
        """There is nothing to clear: no call leaves anything on the model."""

    def _init_switches(self) -> None:
        super()._init_switches()
        self.z_dim, self.temperal_downsample = self.config.z_dim, self.config.temperal_downsample
        self.temperal_upsample = self.temperal_downsample[::-1]

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor if self.arch.is_residual else self.arch.stem_factor

    def _accepted(self, x: Tensor) -> Tensor:
        x = super()._accepted(x)
        frames = x.shape[2] if x.ndim == 5 else 1
        usable = self.arch.timing.usable("encode", frames, True)
        if usable < frames and not torch.compiler.is_compiling():
            message = (
                f"Only the first {usable} of {frames} frames are encoded. Give 1 + {self.temporal_factor}k frames."
            )
            warnings.warn(message, stacklevel=2)
        return x if usable == frames else x[:, :, :usable]


class AutoencoderKLWan(_Wan):
    """Wan 2.1 and 2.2."""

    _arch_kind = WanArch
    __init__ = constructor(WanArch, lists=True)


class AutoencoderKLQwenImage(_Wan):
    """Qwen-Image."""

    _arch_kind = QwenImageArch
    __init__ = constructor(
        QwenImageArch,
        [
            "base_dim",
            "z_dim",
            "dim_mult",
            "num_res_blocks",
            "attn_scales",
            "temperal_downsample",
            "dropout",
            "input_channels",
        ],
        lists=True,
    )


class AutoencoderKLCogVideoX(Adapter, CogVideoX):  # type: ignore[misc]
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
        _refresh_latent_tiles(self)

    def _init_switches(self) -> None:
        self.num_sample_frames_batch_size, self.num_latent_frames_batch_size = 8, 2
        self.tile_sample_min_height, self.tile_sample_min_width = (
            self.arch.sample_height // 2,
            self.arch.sample_width // 2,
        )
        self.tile_overlap_factor_height, self.tile_overlap_factor_width = 1 / 6, 1 / 5
        _refresh_latent_tiles(self)

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        names = ("tile_sample_min", "tile_latent_min", "tile_overlap_factor")
        down, across = (Grid.of_overlap(direction, *(getattr(self, f"{n}_{side}") for n in names)) for side in _SIDES)
        return down, across

    def _timing(self) -> Timing:
        return Scheduled(self.temporal_factor, self.num_sample_frames_batch_size, self.num_latent_frames_batch_size)


class AutoencoderDC(_Images, _Strided, DC):  # type: ignore[misc]
    """DC-AE, as in SANA."""

    _arch_kind = DCArch
    _default_tiles = (512, 448)
    __init__ = constructor(DCArch)

    def forward(self, sample: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        """The reconstruction. The result also has the `latent`."""
        z = self.encode(sample).latent
        y = self.decode(z).sample
        return PointReconstruction(y, moments=z) if return_dict else (y,)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_sample_stride_height: float | None = None,
        tile_sample_stride_width: float | None = None,
    ) -> None:
        sizes = tile_sample_min_height, tile_sample_min_width, tile_sample_stride_height, tile_sample_stride_width
        super().enable_tiling(*sizes)
        _refresh_latent_tiles(self)

    def _init_switches(self) -> None:
        super()._init_switches()
        self.temporal_compression_ratio = 1
        _refresh_latent_tiles(self)

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        return [getattr(self, f"tile_{'sample' if direction == 'encode' else 'latent'}_min_{side}") for side in _SIDES]

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor

    def _accepted(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.ndim == 4 and self.arch.strided and not self.arch.encoder_layers_per_block[0]:
            x = nn.functional.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))  # A strided stem rounds an odd side up.
        return super()._accepted(x)

    def _encoded(self, moments: Tensor, return_dict: bool) -> Any:
        return EncoderOutput(latent=moments) if return_dict else (moments,)


def _first(size: int | Sequence[int] | None) -> int:
    return size[0] if isinstance(size, list | tuple) else size or 512  # type: ignore[return-value]


def _refresh_latent_tiles(vae: Adapter) -> None:
    for side in _SIDES:
        setattr(vae, f"tile_latent_min_{side}", int(getattr(vae, f"tile_sample_min_{side}") // vae.spatial_factor))
