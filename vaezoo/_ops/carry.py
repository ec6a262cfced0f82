"""Threads the temporal cache through a block."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._bands.graph import LazyMap, Tap, rowwise
from .._cache import Cache, add_prefix, strip_prefix
from .._kernels.torch import padding
from .._kernels.torch.padding import History
from .blocks import Block, run
from .conv import conv, stands_in_for
from .maps import FeatureMap, computed, concat, graph_of, like, mapped, no_frames, section, with_history
from .ordinary import LayerError, base_of, declared_weight, fallback_reason, is_ordinary
from .pending import Pending
from .weights import compute_dtype

Carried = tuple[FeatureMap, Cache | None]
"""What a block with a cache gives."""

Owner = nn.Module | str
"""Whose an entry is: a child of the block, or a name."""


class Reusable(NamedTuple):
    """A cache entry that only the loop over chunks holds, so that the next one may be written over it."""

    frames: Tensor | LazyMap
    has_successor: bool
    """False in the last chunk, if the caller wants no cache."""


class Carry:
    """Lives for one call of `module`: reads the old cache, and collects the new one in `cache`."""

    def __init__(self, module: nn.Module, cache: Cache | None, history: History = "zeros") -> None:
        self._module, self._old, self._history = module, cache, history
        self.cache: Cache | None = None if cache is None else {}
        self.first = not cache
        """True if this chunk starts the clip."""

    def block(self, child: nn.Module | None, x: Any, *context: Any, only: int | None = None, **keywords: Any) -> Any:
        """Run a block `y, cache = block(x, *context, cache=cache)`, or those of a `ModuleList`: all, or `only` one."""
        if child is None:
            return x
        name = self._name(child)
        blocks = (
            [(f"{name}.{i}", b) for i, b in enumerate(child)] if isinstance(child, nn.ModuleList) else [(name, child)]
        )
        for path, block in blocks if only is None else [blocks[only]]:
            x, cache = run_with_cache(block, x, *context, cache=strip_prefix(self._old, path), **keywords)
            if self.cache is not None:
                self.cache.update(add_prefix(cache, path))
        return x

    def conv(self, layer: nn.Module, x: FeatureMap, **how: Any) -> FeatureMap:
        """A causal convolution: each frame sees itself and those before it. `how` is as for `conv`."""
        past, history, frames = self.past(layer, x), self._history, history_frames(layer)
        if not frames:
            return conv(layer, x, **how)
        kept = frames + 1 - time_stride(layer)
        if past is None and x.shape[2] == 1 and stands_in_for(layer, x):
            y = conv(layer, x, lone_frame=history, **how)
            if self.cache is not None and isinstance(x, Pending) and graph_of(x) is None:
                self.cache[self._name(layer)] = computed(with_history(like(x, computed(x)), history, kept - 1))
            else:
                self._keep(layer, x, kept, lambda band: padding.with_history(band, history, kept - 1))
            return y
        repeats_all = self.cache is None and history == "copies" and how.get("mode") == "replicate"
        if repeats_all and not how.get("upsample") and isinstance(x, Tensor) and padding.pads_in_one_launch(x):
            y = conv(layer, nn.functional.pad(x, (*how["pad"], *how["pad"], frames, 0), "replicate"))
            check_frames(layer, y, -(-x.shape[2] // time_stride(layer)))
            return y
        clip = with_history(x, history, frames) if past is None else concat([past, x], 2)
        y = conv(layer, clip, **how)
        check_frames(layer, y, -(-x.shape[2] // time_stride(layer)))
        self.keep(layer, clip, kept)
        return y

    def centred_conv(self, layer: nn.Module, x: FeatureMap, ends: bool) -> FeatureMap:
        """A convolution in which each frame sees those on both sides, so that its output is one frame late.

        With `ends` no frames follow, and the last output comes too. The entry has one frame until an output was given.
        """
        starts, clip = self.frames_kept(self._name(layer)) < 2, self._after_past(layer, x)
        frames = clip.shape[2]
        if not history_frames(layer) and frames:
            raise LayerError(layer, "must span three frames, as the layer that it replaces does.")
        if starts and ends and frames == 1 and stands_in_for(layer, clip):
            return conv(layer, clip, lone_frame=self._history)
        if not (outputs := frames and frames + starts + ends - 2):
            y = no_frames(x, getattr(base_of(layer), "out_channels", x.shape[1]))
        else:
            y = conv(layer, with_history(clip, self._history, int(starts), int(ends)))
            check_frames(layer, y, -(-outputs // time_stride(layer)))
        if frames and not ends:
            self.keep(layer, clip, 2)
        return y

    def delayed(self, name: str, x: FeatureMap, frames: int) -> FeatureMap:
        """The next `frames` of a shortcut beside layers whose output is late. The others wait in the entry `name`."""
        clip = self._after_past(name, x)
        if clip.shape[2] > frames:
            self.keep(name, clip, clip.shape[2] - frames)
        return section(clip, 2, 0, frames) if frames else no_frames(x, x.shape[1])

    def all_frames(self, layer: nn.Module, x: FeatureMap) -> FeatureMap:
        """`x` after all that earlier chunks gave for `layer`."""
        clip = self._after_past(layer, x)
        self.keep(layer, clip, clip.shape[2])
        return clip

    def frames_kept(self, key: str) -> int:
        entry = (self._old or {}).get(key)
        return 0 if entry is None else (entry.frames if isinstance(entry, Reusable) else entry).shape[2]

    def _after_past(self, layer: Owner, x: FeatureMap) -> FeatureMap:
        """Never the old entry itself, since the next one may be written over that."""
        if (past := self.past(layer, x)) is None:
            return x
        return concat([past, x], 2) if x.shape[2] else mapped(torch.clone, past)

    def past(self, layer: Owner, beside: Any) -> FeatureMap | None:
        """The frames that the last chunk kept for `layer`, as the kind of map that `beside` is."""
        entry = self._old.get(self._name(layer)) if self._old else None
        return None if entry is None else like(beside, entry.frames if isinstance(entry, Reusable) else entry)

    def keep(self, layer: Owner, x: FeatureMap, frames: int) -> None:
        """Keep the last `frames` of `x` for `layer` in the next chunk."""
        self._keep(layer, x, min(frames, x.shape[2]), lambda band: band[:, :, -frames:])

    def bypass(self, layer: nn.Module, x: FeatureMap, zeros: int = 0) -> FeatureMap:
        """Let a clip's first frame `x` pass `layer` by, and leave it `zeros` frames of zeros as history."""
        if zeros:
            # Made from `x`, so that it needs gradients when later entries do, and one compiled graph serves both.
            self._keep(layer, x, zeros, lambda band: (band * 0).expand(-1, -1, zeros, -1, -1))
        if not (isinstance(x, Tensor) and torch.is_grad_enabled()) or getattr(layer, "is_a_hosts", False):
            return x  # In a host, an idle weight gets no gradient. With one of zero, an optimiser would decay it.
        return x + unused(layer, x)

    def _keep(self, layer: Owner, x: FeatureMap, frames: int, select: Callable[[Tensor], Tensor]) -> None:
        """The entry is a copy of `select(x)`, because a view would keep all of `x` alive."""
        if self.cache is None:
            return
        name, shape = self._name(layer), (*x.shape[:2], frames, *x.shape[3:])
        old = self._old.get(name) if self._old else None
        if isinstance(old, Reusable) and not old.has_successor:
            return
        source = computed(x)
        if isinstance(old, Reusable) and tuple(old.frames.shape) == shape and old.frames.dtype == x.dtype:
            self.cache[name] = old.frames.copy_(select(source)) if isinstance(old.frames, Tensor) else old.frames
        elif isinstance(source, Tensor):
            layout = torch.preserve_format if isinstance(x, Pending) else torch.contiguous_format
            self.cache[name] = select(source).clone(memory_format=layout)
        else:
            self.cache[name] = (
                Tap(source, select, shape) if source.graph.banded else rowwise(select, source, shape=shape, copies=1)
            )

    def _name(self, child: Owner) -> str:
        if isinstance(child, str):
            return child
        for name, module in self._module._modules.items():
            if module is child:
                return name
        raise AssertionError("not a child of this block")


def history_frames(layer: nn.Module) -> int:
    """How many earlier frames a causal layer reads. A layer that does not tell is taken to read the usual two."""
    weight = declared_weight(base_of(layer))
    if isinstance(weight, Tensor):
        return weight.shape[2] - 1 if weight.ndim == 5 else 0
    return 0 if isinstance(layer, nn.Identity) else 2


def time_stride(layer: nn.Module) -> int:
    stride = getattr(base_of(layer), "stride", (1,))
    return stride[0] if len(stride) == 3 else 1


def check_frames(layer: nn.Module, y: FeatureMap, expected: int) -> None:
    if y.shape[2] != expected:
        raise LayerError(
            layer,
            f"gave {y.shape[2]} frames instead of {expected}. It is handed the frames around its own, and must not pad "
            "in time itself.",
        )


def unused(layer: nn.Module, x: Tensor) -> Tensor:
    """A zero that depends on the layer's weights. DDP expects a gradient for each, even from a batch of images."""
    weights = list(layer.parameters())
    is_sharded = any(hasattr(weight, "device_mesh") for weight in weights)  # FSDP gathers them only in a call.
    if fallback_reason(layer) is not None and not is_sharded:  # Other people's code must not see a made-up input.
        return sum((weight.sum() * 0 for weight in weights if weight.device == x.device), x.new_zeros(())).to(x.dtype)
    base = base_of(layer)
    blank = x.new_zeros(1, base.in_channels, *base.kernel_size, dtype=compute_dtype(layer, x.dtype, x.device))
    return (layer(blank) * 0).sum().to(x.dtype)


def run_with_cache(block: nn.Module, *inputs: Any, **keywords: Any) -> Any:
    """`run` for a block that takes `cache=`, and gives its output and the next cache."""
    if is_ordinary(block, Block):
        return run(block, *inputs, **keywords)
    contract = "Blocks of video models take `cache=` and give the pair (output, cache), also to their hooks."
    if not torch.compiler.is_compiling():
        try:
            inspect.signature(block.forward).bind(*inputs, **keywords)
        except TypeError as error:
            raise LayerError(block, f"cannot be called as a block of this model ({error}). {contract}") from None
    try:
        result = run(block, *inputs, **keywords)
    except (TypeError, AttributeError) as error:
        if "tuple" not in str(error):
            raise
        raise LayerError(block, f"has a hook or a patch that took its result for a tensor. {contract}") from error
    if not (isinstance(result, tuple) and len(result) == 2):
        raise LayerError(block, f"gave a {type(result).__name__} of another form. {contract}")
    return result
