"""Gives Triton's kernels their values: each is compiled for the device and launched, and then interpreted."""

import functools
import threading

from triton.language import standard
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_lock = threading.RLock()
"""The interpreter patches Triton's language while it runs, which a compiler in another thread must not see."""


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def install():
    launch = JITFunction.run

    def launch_and_interpret(self, *args, grid, warmup, **kwargs):
        from . import graphs, host, operators  # A program may import Triton before torch.

        with _lock:
            compiled = launch(self, *args, grid=grid, warmup=warmup, **kwargs)
        if warmup or not operators.is_installed():
            return compiled
        with host.simulating():
            # Triton does not tell which tensors a kernel writes, so all count but vectors, which are weights.
            if host.skips_values(args, written=[x for x in host.tensors_in(args) if x.ndim != 1]):
                return compiled
            args, kwargs = host.aliases((args, kwargs))

        def interpret():
            with host.simulating(), _lock:
                patches = interpreter._patch_lang(standard.cdiv.fn)  # For Triton's own functions, such as `sum`.
                try:
                    _interpreted(self.fn).run(*args, grid=grid, warmup=False, **kwargs)
                finally:
                    patches.restore()

        graphs.perform(interpret)
        return compiled

    def call_from_kernel(self, *args, **kwargs):
        return _interpreted(self.fn).rewrite()(*args, **kwargs)

    JITFunction.run = launch_and_interpret
    JITFunction.__call__ = call_from_kernel
