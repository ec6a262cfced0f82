"""Wan's and Qwen-Image's classes."""

from typing import Any, ClassVar

from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ..._errors import UsageError
from ..._families.qwen21.model import QwenImage21Arch
from ..._families.wan import model as wan
from ..._families.wan.model import QwenImageArch, Wan, WanArch
from .._adapter import DIRECT, decoded
from .._deriving import constructor, theirs
from .._switches import Strided


class _WanHalf:
    def forward(
        self, x: Any, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False, *, cache: Any = DIRECT
    ) -> Any:
        if feat_cache is not None:
            raise UsageError(
                "feat_cache is a list that is changed in place, which vaezoo never does. Stream with "
                "`y, cache = vae.decode_step(z, cache)` or vae.encode_step, starting from {}."
            )
        run = super().forward  # type: ignore[misc]
        return run(x)[0] if cache is DIRECT else run(x, cache=cache)


class WanEncoder(_WanHalf, wan.Encoder):  # type: ignore[misc]
    pass


class WanDecoder(_WanHalf, wan.Decoder):  # type: ignore[misc]
    pass


class _Wan(Strided, Wan):  # type: ignore[misc]
    _halves = (WanEncoder, WanDecoder)
    _no_split_modules: ClassVar[list[str]] = ["WanEncoder", "WanDecoder"]

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True, *, clamp: bool = True) -> Any:  # type: ignore[override]
        """`clamp=False` leaves out the clamp to [-1, 1], which stops the gradient of every pixel that overshoots."""
        self._latents(z)
        y = self._sliced("decode", z) if clamp else self._sliced("decode", z, clamp=False)
        return decoded(y, return_dict)

    def clear_cache(self) -> None:
        """There is nothing to clear: no call leaves anything on the model."""

    def _init_switches(self) -> None:
        super()._init_switches()
        self.z_dim, self.temperal_downsample = self.config.z_dim, self.config.temperal_downsample
        self.temperal_upsample = self.temperal_downsample[::-1]

    def _side_multiple(self) -> int:
        return self.arch.spatial_factor if self.arch.is_residual else self.arch.stem_factor

    def _tile_patch(self) -> int:
        return self.arch.stem_factor

    def _accepted(self, x: Tensor) -> Tensor:
        return self._without_surplus_frames(super()._accepted(x))


class AutoencoderKLWan(_Wan, theirs("AutoencoderKLWan")):  # type: ignore[misc]
    """Wan 2.1 and 2.2."""

    _arch_kind = WanArch
    __init__ = constructor(WanArch)


class AutoencoderKLQwenImage(_Wan, theirs("AutoencoderKLQwenImage")):  # type: ignore[misc]
    """Qwen-Image."""

    _arch_kind = QwenImageArch
    __init__ = constructor(QwenImageArch)


class AutoencoderKLQwenImage21(_Wan, theirs("AutoencoderKLQwenImage21")):  # type: ignore[misc]
    """Qwen-Image 2.1."""

    _arch_kind = QwenImage21Arch
    __init__ = constructor(QwenImage21Arch)
