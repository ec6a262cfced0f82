"""Wan's and Qwen-Image's classes."""

from typing import Any, ClassVar

from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from ..._chunking import Direction
from ..._errors import UsageError
from ..._families.qwen21.model import QwenImage21Arch
from ..._families.wan import model as wan
from ..._families.wan.model import QwenImageArch, Wan, WanArch
from ..._hosts import slots
from .._adapter import DIRECT, decoded
from .._deriving import constructor, theirs
from .._switches import Strided


class _WanHalf:
    _frames_per_step = 1

    def forward(
        self, x: Any, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False, *, cache: Any = DIRECT
    ) -> Any:
        """`feat_cache` is a list of None for each stream. It tells the first chunk, and needs no index."""
        run = super().forward  # type: ignore[misc]
        if feat_cache is None:
            return run(x)[0] if cache is DIRECT else run(x, cache=cache)
        if not isinstance(feat_cache, list) or not feat_cache:
            raise UsageError("feat_cache must be a list, with None in each of its one or more slots at first.")
        if not (slots.is_ours(feat_cache) or slots.is_fresh(feat_cache)):
            raise UsageError("This feat_cache was filled by diffusers. Swap before the first frame of a stream.")
        slots.require_whole_latent_frames(x.shape[2], self._frames_per_step, slots.starts(feat_cache))
        return slots.advance(feat_cache, lambda cache, _: run(x, cache=cache))


class WanEncoder(_WanHalf, wan.Encoder):  # type: ignore[misc]
    def __init__(self, arch: WanArch) -> None:
        super().__init__(arch)
        self._frames_per_step = arch.timing.factor


class WanDecoder(_WanHalf, wan.Decoder):  # type: ignore[misc]
    pass


def _slot_count(block: nn.Module) -> int:
    """diffusers has a slot for each convolution, except for those of the attention and the resamplers in space."""
    if isinstance(block, wan.Attention | wan.Resample):
        return 0
    return isinstance(block, nn.Conv2d | nn.Conv3d) + sum(map(_slot_count, block.children()))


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
        """Start new streams in `_feat_map` and `_enc_feat_map`. Only the caller's own loops use those lists."""
        self._conv_num, self._enc_conv_num = self._cached_conv_counts["decoder"], self._cached_conv_counts["encoder"]
        self._conv_idx, self._enc_conv_idx = [0], [0]
        self._feat_map: list[Any] = [None] * self._conv_num
        self._enc_feat_map: list[Any] = [None] * self._enc_conv_num

    def _run(self, direction: Direction, x: Tensor, **how: Any) -> Tensor:
        if not slots.is_fresh(self._feat_map[:1] + self._enc_feat_map[:1]):  # In diffusers, every call ends them.
            self.clear_cache()
        return super()._run(direction, x, **how)

    def _init_switches(self) -> None:
        super()._init_switches()
        self.z_dim, self.temperal_downsample = self.config.z_dim, self.config.temperal_downsample
        self.temperal_upsample = self.temperal_downsample[::-1]
        self._cached_conv_counts = {name: _slot_count(getattr(self, name)) for name in ("decoder", "encoder")}
        self.clear_cache()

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
