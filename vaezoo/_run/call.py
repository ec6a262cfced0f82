"""A request, joined with the model and the tensors that it is for."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from torch import Tensor

from .._bands.graph import LazyMap
from .._cache import Cache
from .._chunking import Chunk
from .._ops import FeatureMap, mapped, scope
from .._ops.maps import computed, entering
from .._ops.narrowing import Cuts
from .request import Request
from .snapshot import ModuleSnapshot
from .survey import Survey

if TYPE_CHECKING:
    from .model import Network

Map = TypeVar("Map", Tensor, LazyMap)
NOISE = "noise"
"""The condition from which a diffusion decoder makes its pixels."""


class Call(NamedTuple):
    model: "Network"
    request: Request
    conditions: dict[str, Tensor]
    """More inputs of the step, such as a timestep. Their first axis is the batch, or has the length 1."""
    snapshot: ModuleSnapshot | None
    """None while a compiler or an exporter traces the call."""

    @property
    def is_traced(self) -> bool:
        return self.snapshot is None

    @property
    def layers(self) -> ModuleSnapshot:
        """The snapshot of a call that is not traced."""
        assert self.snapshot is not None
        return self.snapshot

    @property
    def survey(self) -> Survey:
        return self.layers.survey

    @property
    def wanted_pixels(self) -> tuple[range, ...] | None:
        """For a model that is defined on tiles: a region's rows and columns. It may leave out the other tiles."""
        request = self.request
        if not (request.origin and request.arch.tiled) or self.is_traced or not self.survey.may_choose_chunks:
            return None
        return tuple(range(start, start + size) for start, size in zip(request.origin[-2:], request.size[-2:]))

    def step(
        self, x: Map, cache: Cache | None, chunk: Chunk, *, compiled: bool = False, tiles: int | None = None
    ) -> tuple[Map | None, Cache | None]:
        """The network on one chunk: its output, or None if that has no frames, and the next cache."""
        keywords: dict[str, object] = {}
        if self.conditions:
            keywords["conditions"] = self.conditions
        if chunk.flush_lookahead is not None:
            keywords["flush_lookahead"] = chunk.flush_lookahead
        if self.request.settings is not None:
            keywords["settings"] = self.request.settings
        if self.request.arch.tiled:
            keywords["tiles"] = tiles
            keywords["wanted_pixels"] = self.wanted_pixels
        steps = self.model._compiled_steps if compiled else STEPS
        assert steps is not None
        step = steps[self.request.direction]
        if self.request.crops:
            cuts = Cuts({self.model.get_submodule(path): box for path, box in self.request.crops})
            step = scope.entered(scope.current()._replace(narrowing=cuts))(step)
        return cast("tuple[Map | None, Cache | None]", step(self.model, self.request.clamp, x, cache, **keywords))

    def with_request(self, **changes: Hashable) -> "Call":
        return self._replace(request=replace(self.request, **changes))  # type: ignore[arg-type]

    def of_samples(self, start: int, count: int) -> "Call":
        """The same call for at most `count` samples, from `start` on."""
        count = min(count, self.request.batch - start)
        conditions = {
            name: value if len(value) == 1 else value[start : start + count] for name, value in self.conditions.items()
        }
        return self._replace(request=self.request.of_samples(count), conditions=conditions)


def _encode_step(
    model: "Network", clamp: bool, x: Tensor | LazyMap, cache: Cache | None, **keywords: object
) -> tuple[FeatureMap | None, Cache | None]:
    y, cache = model._encode_chunk(entering(x), cache, **keywords)
    return computed(y), cache


def _decode_step(
    model: "Network", clamp: bool, z: Tensor | LazyMap, cache: Cache | None, **keywords: object
) -> tuple[FeatureMap | None, Cache | None]:
    y, cache = model._decode_chunk(entering(z), cache, **keywords)
    if y.ndim == 5 and not y.shape[2]:
        return None, cache
    if clamp:
        y = mapped(lambda band: band.clamp(-1, 1), y)
    return computed(y), cache


STEPS: dict[str, Callable[..., object]] = {"encode": _encode_step, "decode": _decode_step}
"""What `vae.compile()` compiles. Each gives the kind of map that it is given."""
