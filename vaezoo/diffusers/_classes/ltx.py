"""LTX-Video's and LTX-2's classes."""

from typing import Any

from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ..._chunking import Direction
from ..._families.ltx import model as ltx
from ..._families.ltx.config import CELLS, LTX2Arch, LTXArch
from ..._families.ltx.timing import TO_THE_END
from .._adapter import DIRECT, decoded
from .._deriving import constructor, theirs
from .._switches import Windowed


def _lookahead_flush(causal: bool | None) -> Any:
    return ltx.AS_CONFIGURED if causal is None else None if causal else TO_THE_END


class Encoder(ltx.Encoder):
    def forward(self, hidden_states: Any, causal: bool | None = None, *, cache: Any = DIRECT, **ours: Any) -> Any:  # type: ignore[override]
        if cache is DIRECT:
            return super().forward(hidden_states, flush_lookahead=_lookahead_flush(causal))[0]
        return super().forward(hidden_states, cache=cache, **ours)


class Decoder(ltx.Decoder):
    def forward(  # type: ignore[override]
        self, hidden_states: Any, temb: Any = None, causal: bool | None = None, *, cache: Any = DIRECT, **ours: Any
    ) -> Any:  # type: ignore[override]
        if cache is not DIRECT:
            return super().forward(hidden_states, temb, cache=cache, **ours)
        z = hidden_states
        timestep, noise = ltx.timesteps(temb, len(z), z.device, z.dtype), self.drawn_noise(z.shape[-2:], z)
        return super().forward(z, timestep, noise, flush_lookahead=_lookahead_flush(causal))[0]


class _LTX(Windowed, ltx.LTX):  # type: ignore[misc]
    _halves = (Encoder, Decoder)
    _default_tiles = (512, 448)
    _keeps_statistics_wide = False  # Pipelines expect them in the model's dtype.
    _decoded_windows_drop_last = True

    def _init_switches(self) -> None:
        super()._init_switches()
        self.use_framewise_encoding = self.use_framewise_decoding = False
        self.num_sample_frames_batch_size, self.num_latent_frames_batch_size = 16, 2
        self.tile_sample_min_num_frames, self.tile_sample_stride_num_frames = 16, 8

    def _uses_windows(self, direction: Direction) -> bool:
        return self.use_framewise_decoding  # In diffusers, this switches both directions.

    def _folds(self) -> bool:
        return any(stage.downsampler in CELLS for stage in self.arch.structure().encoder)

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor if self._folds() else self.arch.patch_size

    def _thinnest_tile(self, direction: Direction) -> int:
        return 2 if direction == "decode" and self.arch.border(direction) == "reflect" else 1

    def _accepted(self, x: Tensor) -> Tensor:
        x = super()._accepted(x)
        if self._folds():
            return self._with_valid_frames(x)
        return self._without_surplus_frames(x) if self.arch.encoder_causal else x

    def _how(self, temb: Any = None, causal: bool | None = None) -> dict[str, Any]:
        """A model without conditioning ignores `temb`, which pipelines always pass."""
        how = {"timestep": temb if self.arch.timestep_conditioning else None}
        return how if causal is None else how | {"timing": self._lookahead(causal, causal)}

    def _how_of(self, direction: Direction, *arguments: Any) -> dict[str, Any]:
        return self._how(None, *arguments) if direction == "encode" else self._how(*arguments)

    def _decode_in_slices(self, z: Tensor, temb: Any, *causal: bool | None) -> Tensor:
        self._latents(z)
        if self.use_slicing and temb is not None:
            temb = ltx.timesteps(temb, len(z), z.device, z.dtype)
        return self._sliced("decode", z, temb, *causal)


class AutoencoderKLLTXVideo(_LTX, theirs("AutoencoderKLLTXVideo")):  # type: ignore[misc]
    """LTX-Video."""

    _arch_kind = LTXArch
    __init__ = constructor(LTXArch)

    @apply_forward_hook
    def decode(self, z: Tensor, temb: Any = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return decoded(self._decode_in_slices(z, temb), return_dict)

    def forward(  # type: ignore[override]
        self,
        sample: Tensor,
        temb: Any = None,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: Any = None,
    ) -> Any:  # type: ignore[override]
        return self._reconstructed(self._encode_for_decoding(sample), sample_posterior, return_dict, generator, temb)

    def tiled_decode(self, z: Tensor, temb: Any, return_dict: bool = True) -> Any:  # type: ignore[override]
        self._latents(z)
        return decoded(self._tiled("decode", z, **self._how(temb)), return_dict)

    def _decode(self, z: Tensor, temb: Any = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return decoded(self._run("decode", z, **self._how(temb)), return_dict)


class AutoencoderKLLTX2Video(_LTX, theirs("AutoencoderKLLTX2Video")):  # type: ignore[misc]
    """LTX-2."""

    _arch_kind = LTX2Arch
    __init__ = constructor(LTX2Arch)

    @apply_forward_hook
    def encode(self, x: Tensor, causal: bool | None = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return self._encoded(self._sliced("encode", self._accepted(x), causal), return_dict)

    @apply_forward_hook
    def decode(self, z: Tensor, temb: Any = None, causal: bool | None = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return decoded(self._decode_in_slices(z, temb, causal), return_dict)

    def forward(  # type: ignore[override]
        self,
        sample: Tensor,
        temb: Any = None,
        sample_posterior: bool = False,
        encoder_causal: bool | None = None,
        decoder_causal: bool | None = None,
        return_dict: bool = True,
        generator: Any = None,
    ) -> Any:  # type: ignore[override]
        encoded = self._encode_for_decoding(sample, encoder_causal)
        return self._reconstructed(encoded, sample_posterior, return_dict, generator, temb, decoder_causal)

    def tiled_encode(self, x: Tensor, causal: bool | None = None) -> Any:
        return self._tiled("encode", self._accepted(x), **self._how(None, causal))

    def tiled_decode(self, z: Tensor, temb: Any, causal: bool | None = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        self._latents(z)
        return decoded(self._tiled("decode", z, **self._how(temb, causal)), return_dict)

    def _encode(self, x: Tensor, causal: bool | None = None) -> Tensor:
        return self._run("encode", self._accepted(x), **self._how(None, causal))

    def _decode(self, z: Tensor, temb: Any = None, causal: bool | None = None, return_dict: bool = True) -> Any:  # type: ignore[override]
        return decoded(self._run("decode", z, **self._how(temb, causal)), return_dict)
