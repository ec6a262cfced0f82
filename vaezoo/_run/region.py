"""`decode(region=)`: turns a call into one that computes little more than a part of its result.

In time, the call stops after the latent frames that the region needs. In space, the decoder is recorded once as a
graph. That shows the inputs through which all of the picture passes, and how far the layers after each one reach.
`_ops/narrowing.py` cuts the map at those places.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .._bands.graph import Graph, LazyMap
from .._errors import BudgetError
from .._kernels.torch_private import is_transformed
from .._ops import FeatureMap, mapped, scope
from .._ops.maps import computed
from .._ops.narrowing import Box
from .call import Call
from .plan import preferred
from .request import Request

WORTHWHILE_SHARE = 0.9
"""A cut copies the map, so it is made only if it leaves at most this share of the pixels."""
RECORDED_FRAMES = 3
"""A clip's first latent frame may pass some layers by. With later ones beside it, the graph has both ways."""


class _Place(NamedTuple):
    """The input of a block or a layer, on which alone the rest of the decoder depends."""

    path: str
    sides: tuple[int, ...]
    halo: int
    """How many of its rows or columns beyond an output pixel's own can change that pixel."""


def restricted(call: Call, region: Sequence[range]) -> Call:
    """`call`, giving only `region` of its result. That has a range for each axis after the channels."""
    origin = tuple(axis.start for axis in region)
    call = call.with_request(origin=origin, size=tuple(len(axis) for axis in region))
    if call.is_traced or is_transformed():  # Those follow the whole pass, of which the output keeps the region.
        return call
    call = call.with_request(compiled=False)  # Each position would be compiled anew.
    places = _places(call)  # While the timing still takes every layer to the clip's end.
    if call.request.is_clip and call.survey.may_choose_chunks:
        call = _until(call, region[0].stop)
    crops = _crops(call.request, places, region[-2:])
    if not crops:
        return call
    last = crops[-1][1].scaled_to(call.request.output_shape(1)[-2:])
    origin_in_last = (*origin[:-2], *(wanted - start for wanted, start in zip(origin[-2:], last.start)))
    return _within_budget(call.with_request(origin=origin_in_last, crops=crops), uncut=call)


def _within_budget(cut: Call, uncut: Call) -> Call:
    """In the thinnest bands, a cut can cost a few rows more than it saves. No budget of the whole must be too small."""
    options = cut.request.options
    if options.max_memory is None or options.window is not None or not (least := _budget_if_refused(cut)):
        return cut
    least_uncut = _budget_if_refused(uncut)
    refuses_with_less = least_uncut < least and cut.request.gradients == "none"
    return uncut if not least_uncut or refuses_with_less else cut


def _budget_if_refused(call: Call) -> int:
    """The smallest budget of the forward pass, or 0 if the call's own is enough."""
    try:
        preferred(call)
    except BudgetError as error:
        return error.minimum
    return 0


def _until(call: Call, output_frames: int) -> Call:
    """The call on as few latent frames as give the first `output_frames`."""
    request = call.request
    frames, timing = request.timing.for_first_frames(request.shape[2], output_frames)
    shape = (*request.shape[:2], frames, *request.shape[3:])
    emitted = timing.emitted("decode", frames, seen=0, ends=True)
    return call.with_request(shape=shape, given_shape=shape, timing=timing, emitted_frames=emitted)


def _crops(request: Request, places: Sequence[_Place], region: Sequence[range]) -> tuple[tuple[str, Box], ...]:
    """By path, what each module gets of its input. The sizes do not depend on where the region lies.

    So a trainer's random crops share their memory counts, and the device sees the same shapes in each step.
    """
    options = request.options
    # A wrapped axis needs its opposite edge, and ranks share the rows out by themselves.
    may_cut = options.wrap in (None, "width") and options.group is None, options.wrap in (None, "height")
    output_height = request.output_shape(1)[-2]
    crops = []
    box = Box.all_of(request.shape[-2:])
    for place in places:
        given = box.scaled_to(place.sides)
        scale = output_height // place.sides[0]
        start, size = list(given.start), list(given.size)
        for axis, pixels in enumerate(region):
            if may_cut[axis]:
                most_cells = math.ceil((len(pixels) - 1) / scale) + 1
                size[axis] = min(size[axis], most_cells + 2 * place.halo)
                last_start = given.start[axis] + given.size[axis] - size[axis]
                start[axis] = min(max(start[axis], pixels.start // scale - place.halo), last_start)
        if math.prod(size) <= WORTHWHILE_SHARE * math.prod(given.size):
            box = Box(place.sides, tuple(start), tuple(size))
            crops.append((place.path, box))
    return tuple(crops)


def _places(call: Call) -> list[_Place]:
    """In running order. They all come after the last layer that sees the whole picture, as a hooked one does."""
    request = call.request
    if request.arch.why_not_across_edges("decode") or call.survey.opaque is not None:  # A cut would be an edge.
        return []
    frames = [min(request.shape[2], RECORDED_FRAMES)] if request.is_clip else []
    shape = (1, request.shape[1], *frames, *request.shape[-2:])
    return call.survey.cached(("places", shape, request.timing), lambda: _recorded_places(call, shape))


def _recorded_places(call: Call, shape: tuple[int, ...]) -> list[_Place]:
    request = call.request
    graph = Graph(request.device, request.selection.backend, dry=True)
    z = LazyMap(graph, shape, request.dtype)
    frames = shape[2] if request.is_clip else 1
    whole_clip = request.timing.chunks("decode", frames, first=True, span=frames, ends=True)[0]
    marks = _Marks()
    with torch.no_grad(), scope.entered(scope.Scope(narrowing=marks)):
        y, _ = call._replace(conditions={}).step(z, None, whole_clip)
    assert y is not None
    paths = {module: path for path, module in call.layers.modules()}
    uses = Counter(marks.modules.values())
    places = []
    for node, halo in _bottlenecks(graph, y):
        module = marks.modules.get(node)
        if module in paths and uses[module] == 1:
            places.append(_Place(paths[module], node.shape[-2:], halo))
    graph.nodes.clear()
    return places[::-1]


def _bottlenecks(graph: Graph, output: LazyMap) -> list[tuple[LazyMap, int]]:
    """From the output back: the maps that every way to it passes through, each with its halo."""
    found = []
    halos = {output: 0}  # The maps that are still to be visited, of those that the visited ones read.
    for node in reversed(graph.nodes):
        if not isinstance(node, LazyMap) or node not in halos:
            continue
        halo = halos.pop(node)
        if not halos:
            found.append((node, halo))
        if node.reductions or any(field.wraps for _, field in node.inputs):  # Circular padding reads the far edge.
            break
        for source, field in node.inputs:
            reach = math.ceil(halo * field.down / field.up) + max(field.above, field.below)
            halos[source] = max(halos.get(source, 0), reach)
    return found


class _Marks:
    """A `Narrowing` that cuts nothing. It gives each input a node of its own, where a cut would stand."""

    def __init__(self) -> None:
        self.modules: dict[LazyMap, nn.Module] = {}

    def of_input(self, module: nn.Module, x: FeatureMap) -> FeatureMap:
        marked = mapped(torch.clone, x)
        self.modules[cast(LazyMap, computed(marked))] = module
        return marked

    def of_constant(self, values: Tensor, beside: FeatureMap) -> Tensor:
        return values
