"""`torch.compile`, with graphs and a limit on recompiling of its own for each compiled function."""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

RECOMPILE_LIMIT = 64
"""A model meets several kinds of chunk, each with and without gradients, which soon makes Dynamo's usual 8 graphs."""
_copies = itertools.count()


def compiled_apart(fn: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Dynamo limits recompiles for each code object, and notes changing sizes for each name. A copy shares neither."""
    code = fn.__code__.replace(co_name=f"{fn.__name__}_{next(_copies)}")
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        return torch.compile(copy, *args, **{"recompile_limit": RECOMPILE_LIMIT, **kwargs})
    compiled = torch.compile(copy, *args, **kwargs)

    def with_higher_limit(*inputs: Any, **keywords: Any) -> Any:
        """Before torch 2.13 the limit is only a setting, and past it Dynamo silently stops compiling."""
        with torch._dynamo.config.patch(recompile_limit=max(RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)):
            return compiled(*inputs, **keywords)

    return with_higher_limit
