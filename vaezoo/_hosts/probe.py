"""Compares a host's half with our network, so that a fork which computes something else is refused.

The half's own weights would prove little: they may be rounded to bfloat16, offloaded, or zero where a fork differs. So
both run in float32 on the CPU, on a copy of the half that has random weights.
"""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autoencoder import Autoencoder
from .._chunking import Direction
from .._errors import CheckpointError
from .._kernels.select import backend
from .._progress import reporting_to
from .half import Forward, StreamingForward
from .watch import patched_methods

TOLERANCE = 1e-4
"""A share of the output's norm. The same function differs by about 1e-6."""
SMALL = 1 / 32
"""The size of the values that reach a block's second norm, at which that norm's epsilon shows."""
SPARE_VALUES = 4096
"""Weights of one shape are overlapping views of one random vector, which is longer than each by this much."""


class Findings(NamedTuple):
    """The attributes of `StreamingForward` of the same names."""

    returns_lists: bool = False
    takes_lone_frames: bool = True


class RandomCopies:
    """Makes copies of modules that have random weights, and no hooks or patches."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._vectors: dict[tuple[torch.Size, float], Tensor] = {}
        self._count = 0

    def of(self, module: nn.Module, path: str = "") -> nn.Module:
        twin = object.__new__(type(module))
        patches = patched_methods(module)
        vars(twin).update({name: value for name, value in vars(module).items() if name not in patches})
        vars(twin).update(vars(nn.Module()), training=False)
        for name, weight in module._parameters.items():
            twin._parameters[name] = None if weight is None else self._weight(f"{path}.{name}", weight.shape)
        for name, buffer in module._buffers.items():
            twin._buffers[name] = None if buffer is None else copy.deepcopy(buffer.cpu())
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self.of(child, f"{path}.{name}")
        return twin

    def _weight(self, name: str, shape: torch.Size) -> nn.Parameter:
        inputs = math.prod(shape[1:])
        is_gain = inputs == 1 and not name.endswith("bias")
        deviation = 0.2 if inputs == 1 else inputs**-0.5
        if _precedes_second_norm(name):
            deviation *= SMALL
        if (shape, deviation) not in self._vectors:
            values = torch.randn(shape.numel() + SPARE_VALUES, generator=self._generator, dtype=torch.float32)
            self._vectors[shape, deviation] = values.mul_(deviation)
        self._count += 1
        start = 16 * self._count % SPARE_VALUES
        values = self._vectors[shape, deviation][start : start + shape.numel()].view(shape)
        return nn.Parameter(values + 1 if is_gain else values, requires_grad=False)


def _precedes_second_norm(name: str) -> bool:
    """A half's own first layer may be called `conv1` too."""
    return ".residual.2." in name or (".conv1." in name and not name.startswith(".conv1."))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Neither do the caller's settings reach the probe, nor does it draw from the caller's random numbers."""
    with (
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        backend("torch"),
        reporting_to(None),
    ):
        yield


def compare(half: nn.Module, direction: Direction, network: Autoencoder, streams: bool) -> Findings:
    """Raises a `CheckpointError`, whose message is a predicate, unless `half` computes what `network` does."""
    x = _input(direction, network)
    if not streams:
        _require_same(_call(half, x), Forward(half, direction, network).compute({"x": x}))
        return Findings()
    ours = StreamingForward(half, direction, network)
    later = network.temporal_factor if direction == "encode" else 1
    chunks = x.split([1, later, later], 2)
    their_slots: list[Any] = [None] * len(list(half.modules()))
    our_slots = [None]
    takes_first_chunk = "first_chunk" in ours.__signature__.parameters
    for number, chunk in enumerate(chunks):
        keywords = {"first_chunk": number == 0} if takes_first_chunk else {}
        result = _call(half, chunk, feat_cache=their_slots, feat_idx=[0], **keywords)
        returns_lists = isinstance(result, tuple) and len(result) == 3
        if returns_lists:
            result, their_slots, _ = result
        _require_same(result, ours.compute({"x": chunk, "feat_cache": our_slots, **keywords}))
    return Findings(returns_lists, _takes_lone_frames(half, ours, chunks[0], takes_first_chunk, returns_lists))


def _takes_lone_frames(half: nn.Module, ours: Forward, x: Tensor, takes_first_chunk: bool, returns_lists: bool) -> bool:
    try:
        result = _call(half, x, **({"first_chunk": True} if takes_first_chunk else {}))
        _require_same(result[0] if returns_lists else result, ours.compute({"x": x}))
    except CheckpointError:
        return False
    return True


def _input(direction: Direction, network: Autoencoder) -> Tensor:
    """Of a clip it is three chunks, since only the third has a whole history."""
    frames, sides = ([3], [2, 2]) if network.causal else ([], [4, 6])
    if direction == "encode":
        frames = [1 + (count - 1) * network.temporal_factor for count in frames]
        sides = [side * network.spatial_factor for side in sides]
    shape = 1, network._channels(direction)[0], *frames, *sides
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32)


def _call(half: nn.Module, x: Tensor, **keywords: Any) -> Any:
    try:
        return half.forward(x.clone(), **keywords)
    except Exception as error:
        raise CheckpointError(f"fails on a small input on the CPU ({type(error).__name__}: {error})") from error


def _require_same(theirs: object, ours: Tensor) -> None:
    if not isinstance(theirs, Tensor):
        raise CheckpointError(f"gives a {type(theirs).__name__}, and not a tensor")
    if theirs.shape != ours.shape:
        raise CheckpointError(f"gives the shape {tuple(theirs.shape)} where the original gives {tuple(ours.shape)}")
    difference = float((theirs - ours).norm() / ours.norm())
    if not difference <= TOLERANCE:
        raise CheckpointError(f"computes something else than the original: its values differ by {difference:.2g}")
