"""What a family provides, and how that becomes a pass. The public calls are in `_autoencoder.py`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from . import _shapes
from ._arch import Arch
from ._cache import Cache, below, under
from ._chunking import Direction, Timing
from ._compiling import CompiledSteps
from ._errors import ShapeError, UsageError
from ._latents import Statistics
from ._layers.leaves import base_of, input_dtype, is_hooked
from ._layers.reshape import entering
from ._passes import routes
from ._passes.job import Job, Options
from ._rows.graph import Map, rowwise
from ._shapes import Shape

HALVES: dict[Direction, tuple[str, str]] = {
    "encode": ("encoder", "quant_conv"),
    "decode": ("decoder", "post_quant_conv"),
}
WRAPS = (None, "width", "height", "both")
_WAITING = "waiting"
"""The cache entry of frames that do not fill a chunk yet."""
_CLOSED = "closed"
"""An empty cache entry: the stream began with too few frames to go on."""


class Network(nn.Module):
    """An `encoder` and a `decoder`, either of which may be absent, and the steps that run them on one chunk."""

    arch: Arch
    encoder: Any
    decoder: Any
    quant_conv: Any
    post_quant_conv: Any

    def __init__(self, arch: Arch) -> None:
        super().__init__()
        self.arch = arch
        self._candidates: tuple[str, ...] = ()
        self._compiled_steps: CompiledSteps | None = None
        self._checkpointing = self._offload_borders = False

    def _encode_chunk(self, x: Map, cache: Cache | None) -> tuple[Map, Cache | None]:
        """The encoder's raw output for one chunk, and the encoder's next cache."""
        raise NotImplementedError

    def _decode_chunk(self, z: Map, cache: Cache | None) -> tuple[Map, Cache | None]:
        raise NotImplementedError

    def _statistics(self) -> Statistics | None:
        return self.arch.statistics()

    def _timing(self) -> Timing:
        return self.arch.timing

    def _config(self) -> dict[str, Any]:
        return self.arch.to_config()

    def _compile_steps(self, *args: Any, **kwargs: Any) -> None:
        self._compiled_steps = CompiledSteps({"encode": _encode_step, "decode": _decode_step}, args, kwargs)

    def _job(
        self,
        direction: Direction,
        shape: Shape,
        options: Options,
        like: Tensor | None = None,
        *,
        clamp: bool = True,
        size: Any = None,
        first: bool = True,
    ) -> Job:
        """The pass over an input that has, or is to be padded to, `shape`."""
        arch, (half, quant) = self.arch, HALVES[direction]
        if getattr(self, half) is None:
            raise UsageError(f"This model cannot {direction}: the {half} is absent from its checkpoint.")
        if options.wrap not in WRAPS:
            raise UsageError(f"wrap must be one of {WRAPS}, not {options.wrap!r}.")
        modules = tuple(m for m in (getattr(self, half), getattr(self, quant, None)) if m is not None)
        entry = base_of(modules[-1] if direction == "decode" else modules[0])
        # Where a hook moves the weights or casts them, only the input knows the device and dtype of the work.
        hooked = is_hooked(entry) or is_hooked(modules[0])
        device = like.device if like is not None and hooked else entry.weight.device
        dtype = input_dtype(entry, torch.float32 if like is None else like.dtype, device)
        output = _shapes.cropped(_shapes.output_shape(arch, direction, shape, first, self._timing()), size)
        if direction == "encode" and arch.variational:
            output = (output[0], 2 * output[1], *output[2:])
        stages = arch.stage_widths(direction)
        # A decoder stage starts at the width of the one before it.
        per_pixel = max(stages[: 1 if direction == "encode" else 2]) / arch.stem_factor**2
        clamp = clamp and arch.clamps
        step = functools.partial(_encode_step if direction == "encode" else _decode_step, self, clamp)
        compiled = None
        if self._compiled_steps is not None and not torch.compiler.is_compiling():
            compiled = functools.partial(self._compiled_steps[direction], self, clamp)
        return Job(
            step=step,
            compiled=compiled,
            modules=modules,
            direction=direction,
            timing=self._timing(),
            shape=shape,
            output_shape=output,
            factor=arch.spatial_factor,
            widths=(per_pixel, max(stages)),
            dtype=dtype,
            device=device,
            options=options,
            checkpointing=self._checkpointing and arch.causal,
            offload=self._offload_borders,
        )

    def _clip_job(self, direction: Direction, x: Tensor, shape: Shape, options: Options, **how: Any) -> Job:
        """As `_job`. To a causal model, an image is a clip of one frame."""
        if self.arch.causal and x.ndim == 4:
            _shapes.cropped(_shapes.output_shape(self.arch, direction, shape), how.get("size"))
            shape = (*shape[:2], 1, *shape[2:])
        return self._job(direction, shape, options, x, **how)

    def _pass(self, direction: Direction, x: Tensor, shape: Shape, options: Options, **how: Any) -> Tensor:
        job = self._clip_job(direction, x, shape, options, **how)
        if len(job.shape) > x.ndim:
            return routes.run(job, x.unsqueeze(2))[0].squeeze(2)
        return routes.run(job, x)[0]

    def _continue(
        self, direction: Direction, x: Tensor, cache: Cache, options: Options, clamp: bool = True
    ) -> tuple[Tensor, Cache]:
        """One step of a stream. The caller's cache is keyed from the model, as `decoder.conv_in`."""
        half, timing = HALVES[direction][0], self._timing()
        self._check_stream(direction, x, cache, options)
        own = below(cache, half) or {}
        if _WAITING in own:
            x = torch.cat([own.pop(_WAITING).to(x), x], 2)
        usable, first = timing.usable(direction, x.shape[2], not own), not own
        job = self._job(direction, (*x.shape[:2], usable, *x.shape[3:]), options, x, clamp=clamp, first=first)
        if usable:
            y, kept = routes.run(job, x[:, :, :usable], own)
        else:
            y, kept = x.new_empty(job.output_shape, dtype=job.dtype, device=options.output_device or job.device), own
        new = dict(kept or {})
        if own and new.keys() != own.keys():
            raise UsageError("The cache lacks entries or has foreign ones. Pass on what this model's last step gave.")
        if usable < x.shape[2]:
            new[_WAITING] = x[:, :, usable:].clone(memory_format=torch.contiguous_format)
        if first and usable and not timing.can_continue(direction, usable):
            new[_CLOSED] = x.new_empty(0)
        return y, under(new, half)

    def _check_stream(self, direction: Direction, x: Tensor, cache: Cache, options: Options) -> None:
        half = HALVES[direction][0]
        if not isinstance(cache, dict):
            raise UsageError(f"The cache must be a dict, not {type(cache).__name__}. Start a stream with {{}}.")
        if not cache:
            return
        if f"{half}.{_CLOSED}" in cache:
            raise ShapeError(
                "This model's result depends on its chunks, and this stream began with too few frames to go on. "
                f"Give the first step at least {self._timing().later(direction)}, usually one more."
            )
        entry = cache.get(f"{half}.conv_in", cache.get(f"{half}.conv_in.conv"))
        if entry is None or not all(key.startswith(f"{half}.") for key in cache):
            raise UsageError(f"This cache does not come from {direction}_step. Start a stream with {{}}.")
        scale = self.arch.stem_factor if direction == "encode" else 1
        rows = x.shape[3] if options.group is not None else entry.shape[3] * scale
        if (entry.shape[0], rows, entry.shape[4] * scale) != (x.shape[0], x.shape[3], x.shape[4]):
            raise ShapeError(
                f"The cache is of a stream with batch {entry.shape[0]} and size {rows}x{entry.shape[4] * scale}, "
                f"but this chunk has the shape {tuple(x.shape)}."
            )


def _encode_step(model: Network, clamp: bool, x: Map, cache: Cache | None) -> tuple[Map, Cache | None]:
    return model._encode_chunk(entering(x), cache)


def _decode_step(model: Network, clamp: bool, z: Map, cache: Cache | None) -> tuple[Map, Cache | None]:
    y, cache = model._decode_chunk(entering(z), cache)
    return (rowwise(lambda band: band.clamp(-1, 1), y, shape=y.shape) if clamp else y), cache
