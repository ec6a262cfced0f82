"""The device's memory is the host's, so the CPU's kernels can work on it in place."""

import contextlib
import threading

import torch
from torch.utils._pytree import tree_map_only

from tests import fake_gpu

_thread = threading.local()


def alias(x):
    """A CPU tensor on the memory of `x`. It keeps nothing alive."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())


def aliases(value):
    """`value` with an `alias` in place of each tensor in it."""
    return tree_map_only(torch.Tensor, alias, value)


def tensors_in(value):
    """This runs for every operator, and torch's `tree_leaves` is several times slower."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    if not isinstance(value, tuple | list):
        return []
    return [x for item in value if not isinstance(item, int) for x in tensors_in(item)]


def skips_values(value, written):
    """True in the dry mode if `value` holds a large tensor, or one that was computed from such.

    The tensors in `written` then count as computed from it. A scalar among them is 0, since the host may read it.
    """
    if not fake_gpu.is_dry or not any(map(_lacks_values, tensors_in(value))):
        return False
    for x in tensors_in(written):
        fake_gpu.without_values(x)
        if x.numel() == 1:
            alias(x).zero_()
    return True


def _lacks_values(x):
    return x.numel() > fake_gpu.MOST_DRY_ELEMENTS or x.untyped_storage() in fake_gpu.storages_without_values


def is_simulating():
    """True while this thread is inside `simulating`."""
    return getattr(_thread, "is_simulating", False)


@contextlib.contextmanager
def simulating():
    """Hides the simulator's own operators from autograd, from autocast and from the program's modes."""
    outer = is_simulating()
    _thread.is_simulating = True
    try:
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        _thread.is_simulating = outer
