"""`AutoencoderTiny`."""

from collections.abc import Sequence
from typing import Any

from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ..._chunking import Direction
from ..._families.taesd.model import TAESD, TAESDArch
from .._adapter import Adapter
from .._deriving import constructor, theirs
from .._outputs import PointReconstruction
from .._tiling import overlaid


class AutoencoderTiny(Adapter, TAESD, theirs("AutoencoderTiny")):  # type: ignore[misc]
    """TAESD, which takes and gives the normalised latents of a large sibling."""

    scale_latents: Any
    unscale_latents: Any
    register_to_config: Any
    _arch_kind = TAESDArch
    __init__ = constructor(TAESDArch)

    @apply_forward_hook
    def decode(self, x: Tensor, generator: Any = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return super().decode(x, return_dict)

    def forward(self, sample: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        """The reconstruction from latents that were rounded to bytes. Gradients pass the rounding unchanged."""
        z = self._encode_for_decoding(sample).latents
        rounded = self.unscale_latents((self.scale_latents(z) * 255).round().float() / 255).to(z.dtype)
        y = self.decode(rounded.detach() + (z - z.detach())).sample
        return PointReconstruction(y, moments=z) if return_dict else (y,)

    def enable_tiling(self) -> None:
        self.use_tiling = True

    def _init_switches(self) -> None:
        self.register_to_config(block_out_channels=self.config.decoder_block_out_channels, force_upcast=False)
        self.latent_magnitude, self.latent_shift = self.arch.latent_magnitude, self.arch.latent_shift
        self.scaling_factor, self.spatial_scale_factor = self.arch.scaling_factor, self.arch.spatial_factor
        self.tile_overlap_factor, self.tile_sample_min_size = 0.125, 512
        self.tile_latent_min_size = self.tile_sample_min_size // self.spatial_scale_factor

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        return 0, 0

    def _tiled(self, direction: Direction, x: Tensor, clamp: bool = True, **how: Any) -> Tensor:
        factor = self.arch.spatial_factor
        tile = self.tile_sample_min_size if direction == "encode" else self.tile_latent_min_size
        overlap, scale = int(tile * self.tile_overlap_factor), 1 / factor if direction == "encode" else factor

        def run(part: Tensor, tile_count: int) -> Tensor:
            return self._whole(direction, part, **self._as_one_of(tile_count, how))

        return overlaid(run, x, tile, overlap, scale)

    def _encoded(self, moments: Tensor, return_dict: bool) -> Any:
        return AutoencoderTinyOutput(latents=moments) if return_dict else (moments,)
