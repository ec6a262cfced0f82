"""Where a call enters the engine: it gets its plan, and is scanned, with a second attempt if the first one fails."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._cache import Cache
from .._errors import UsageError
from .._kernels import torch_private
from .._kernels.select import select
from . import attempts
from .call import Call
from .execute import Result
from .plan import choose
from .request import Plan
from .scan import scan, scan_stream
from .snapshot import snapshot_of
from .sweep import Sweep
from .thread_mode import ThreadMode

_NOT_COMPILED = "vaezoo does not compile calls with max_memory, wrap or group. Drop those or fullgraph=True."


def run(call: Call, x: Tensor, cache: Cache | None = None) -> Result:
    """The pass over `x`. With a `cache` it continues a stream."""
    if not call.is_traced:
        return attempts.run(call, choose(call), lambda call, plan: scan(call, plan, x, cache))
    if call.request.options.restriction is None:
        return scan(call, choose(call), x, cache)
    torch_private.break_graph(_NOT_COMPILED)
    return torch.compiler.disable(_run_untraced)(call, x, cache)


def stream(call: Call, x: Tensor) -> Iterator[Tensor]:
    """Each chunk's output as soon as it is done, in the mode of this call. Errors in the options are raised at once."""

    def pieces(call: Call, plan: Plan) -> Iterator[Tensor]:
        sweep = Sweep(call, plan, None) if plan.gradients == "swept" else None
        try:
            for y, _ in scan_stream(call, plan, x, None, sweep):
                if y is not None and y.numel():
                    yield y
                del y
        finally:
            if sweep is not None:
                sweep.close()

    return ThreadMode.current(call.request.device).kept_for(attempts.stream(call, choose(call), pieces))


def _run_untraced(call: Call, x: Tensor, cache: Cache | None) -> Result:
    if torch.jit.is_tracing():
        raise UsageError("A call with max_memory, wrap or group cannot be traced or exported.")
    request = call.request
    call = call.with_request(selection=select(request.device, request.dtype))
    return run(call._replace(snapshot=snapshot_of(call.model._roots(request.direction))), x, cache)
