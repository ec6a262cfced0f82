"""`AutoencoderDC`."""

from collections.abc import Sequence
from typing import Any

from diffusers.models.autoencoders.vae import EncoderOutput
from torch import Tensor, nn

from ..._chunking import Direction
from ..._families.dc.model import DC, DCArch
from .._adapter import Images
from .._deriving import constructor, theirs
from .._outputs import PointReconstruction
from .._switches import SIDES, Strided, refresh_latent_tiles


class AutoencoderDC(Images, Strided, DC, theirs("AutoencoderDC")):  # type: ignore[misc]
    """DC-AE, as in SANA."""

    _arch_kind = DCArch
    _default_tiles = (512, 448)
    __init__ = constructor(DCArch)

    def forward(self, sample: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        """The reconstruction. The result also has the `latent`."""
        z = self._encode_for_decoding(sample).latent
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
        refresh_latent_tiles(self)

    def _decode(self, z: Tensor) -> Tensor:  # type: ignore[override]
        return super()._decode(z).sample

    def _init_switches(self) -> None:
        super()._init_switches()
        self.temporal_compression_ratio = 1
        refresh_latent_tiles(self)

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        return [getattr(self, f"tile_{'sample' if direction == 'encode' else 'latent'}_min_{side}") for side in SIDES]

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor

    def _accepted(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.ndim == 4 and self.arch.strided and not self.arch.encoder_layers_per_block[0]:
            x = nn.functional.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))  # A strided stem rounds an odd side up.
        return super()._accepted(x)

    def _encoded(self, moments: Tensor, return_dict: bool) -> Any:
        return EncoderOutput(latent=moments) if return_dict else (moments,)
