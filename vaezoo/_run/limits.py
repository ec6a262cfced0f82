"""What bounds a plan: the caller's budget, the free memory, 32-bit indices, and other people's code."""

import math

import torch

from .._errors import BudgetError
from .._kernels import devices
from .call import Call
from .ranks import borders_of
from .request import Plan, Request

MAX_ELEMENTS = 1 << 31
"""Many of torch's kernels index with 32 bits."""
HEADROOM = 0.85
"""The share of an accelerator's free memory to plan with. The allocator loses the rest to fragments."""
ROOM_BITS = 5
"""The free memory is rounded down to this many leading bits, so that a few bytes do not cause a new plan."""
MOST_MAPS = 32
"""No pass without gradients holds more of its widest activations than this, apart from a cache that grows."""
UNFOLDED_MAPS = 27
"""Without cuDNN, a convolution also holds a copy of its input for each tap of its kernel."""
MOST_RECORDED_MAPS = 400
"""Autograd keeps no more of a chunk's widest activations than this."""
MOST_WEIGHTS = 200
"""All of a model's weights together are no larger than this many of its largest."""


class NoRoomError(BudgetError, torch.OutOfMemoryError):
    """The device and the host together lack the memory for a call. A fallback for torch's own error catches it too."""


def room_of(request: Request) -> float:
    """The bytes to plan with: the caller's budget, or else what the device has beside the output."""
    if request.options.max_memory is not None:
        return request.options.max_memory
    free = devices.free_memory(request.device)
    if free is None:
        return math.inf
    given_up = request.device_cache_bytes if request.overwrites_cache else 0  # Counts take it for the step's own.
    own_room = max(0, int(free * HEADROOM) + given_up - _output_bytes_on_device(request))
    return rounded_down(borders_of(request).smallest(own_room, request.device))


def rounded_down(room: int) -> int:
    dropped_bits = max(0, room.bit_length() - ROOM_BITS)
    return room >> dropped_bits << dropped_bits


def output_bytes_on_host(request: Request) -> int:
    """For a call on an accelerator."""
    goes_to_cpu = str(request.options.output_device).startswith("cpu")
    return _output_bytes(request) if goes_to_cpu and request.device.type != "cpu" else 0


def _output_bytes_on_device(request: Request) -> int:
    return _output_bytes(request) - output_bytes_on_host(request)


def _output_bytes(request: Request) -> int:
    frames = request.output_frames
    if request.streams:
        frames = min(frames, request.most_frames(request.chunks(1)))
    return math.prod(request.result_shape(frames)) * request.output_dtype.itemsize


def too_small(budget: int, minimum: int, request: Request, backward: bool = False) -> BudgetError:
    work = f"{request.direction} the shape {request.given_shape}"
    if backward:
        work += " and go backward"
    mebibytes = math.ceil(minimum / 2**20 * 10) / 10
    error = BudgetError(
        f"max_memory is {budget} bytes, but the smallest budget that can {work} is {minimum} bytes ({mebibytes} MiB)."
    )
    error.minimum = minimum
    return error


def no_room(problem: str, minimum: int, request: Request) -> NoRoomError:
    error = NoRoomError(f"There is not enough memory to {request.direction} the shape {request.given_shape}. {problem}")
    error.minimum = minimum
    return error


def in_gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"


def surely_fits(request: Request, plan: Plan, room: float) -> bool:
    """True if so much is free that counting would be a waste of time. A caller's own budget is always counted."""
    if room == math.inf:
        return True
    if request.options.max_memory is not None or request.timing.grows or request.arch.tiled:
        return False
    maps = MOST_RECORDED_MAPS * len(request.chunks(plan.span)) if plan.uses_autograd else MOST_MAPS
    if devices.unfolds_convolutions(request.device):
        maps += UNFOLDED_MAPS
    elements = maps * widest_tensor(request, plan)
    if plan.keeps_weights:
        elements += MOST_WEIGHTS * largest_weight(request)
    return elements * request.dtype.itemsize < room


def is_too_large_to_index(request: Request, plan: Plan) -> bool:
    if request.arch.tiled:
        return False
    stacks_frames = request.is_clip and devices.stacks_frames(request.device, request.dtype, plan.uses_autograd)
    return widest_tensor(request, plan) * (3 if stacks_frames else 1) >= MAX_ELEMENTS


def widest_tensor(request: Request, plan: Plan) -> int:
    """About the elements of the largest whole tensor. In a clip, that has two frames of history."""
    has_history = request.is_clip and (bool(request.cache) or request.shape[2] > 1)
    samples = plan.samples or request.batch
    return samples * request.widest(request.chunks(plan.span), history=2 if has_history else 0)


def largest_weight(request: Request) -> int:
    """About the elements of the largest weight."""
    return 9 * max(request.arch.stage_widths(request.direction)) ** 2


def may_split_batch(call: Call) -> bool:
    return is_batch_of_clips(call.request) and call.survey.may_split_batch


def is_batch_of_clips(request: Request) -> bool:
    """True for several whole pictures or clips. The samples of a step or a stream advance together."""
    return request.batch > 1 and request.cache is None and not request.streams


def may_choose_chunks(call: Call) -> bool:
    """False if every plan must cut the clip at `Timing.span`, and take one tile at a time."""
    return call.is_traced or call.survey.may_choose_chunks


def usual_span(call: Call) -> int:
    """The latent frames per chunk. A stream takes one, to hand out its frames early."""
    return 1 if call.request.streams and may_choose_chunks(call) else call.request.timing.span


def fixed_tiles(call: Call) -> int | None:
    """The value of `Plan.tiles` in a pass with gradients."""
    return 1 if call.request.arch.tiled and not may_choose_chunks(call) else None
