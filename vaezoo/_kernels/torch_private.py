"""Every call of torch that has no public form, and the stand-ins for versions that lack one.

A new torch may change any of these without notice. `tests/kernels/test_torch_private.py` checks each of them, and
that no other file reaches into torch.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import platform
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C._profiler import ProfilerActivity, RecordScope
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "pytree"]

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
BatchNorm = nn.modules.batchnorm._BatchNorm
NormWithStatistics = nn.modules.batchnorm._NormBase
"""The base of batch norms and instance norms."""
Dropout = nn.modules.dropout._DropoutNd


# What is following the operators


def is_transformed() -> bool:
    """True under a `torch.func` transform or forward-mode autograd, which follow only torch's plain operations."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_watched() -> bool:
    """True while a dispatch mode or a profiler looks at operators, so that a Triton kernel has to run as one."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.autograd.profiler._is_profiler_enabled


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides the operators inside from the caller's dispatch modes and function modes."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def global_module_hooks() -> tuple[dict[int, Callable[..., Any]], ...]:
    """The tables of the hooks that are on every module."""
    tables = nn.modules.module
    return (
        tables._global_forward_hooks,
        tables._global_forward_pre_hooks,
        tables._global_backward_hooks,
        tables._global_backward_pre_hooks,
    )


# Autograd


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. An inference tensor keeps no such count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def base_of_view(tensor: Tensor) -> Tensor | None:
    return tensor._base


class EnclosingCheckpoint(NamedTuple):
    record: object
    """torch's record of one call of `torch.utils.checkpoint.checkpoint`."""
    recomputation: int | None
    """The number of the backward pass that is recomputing it. None in the forward pass."""


def enclosing_checkpoint() -> EnclosingCheckpoint | None:
    """The innermost non-reentrant checkpoint that is running. Only the closure of its pack hook tells which it is."""
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        return _checkpoint_on_the_stack()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != torch.utils.checkpoint.__name__:
        return None
    variables = {name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__ or ())}
    if "target_frame_ref" in variables:
        return EnclosingCheckpoint(variables["target_frame_ref"](), variables["gid"])
    return EnclosingCheckpoint(variables["frame"], None) if "frame" in variables else None


def _checkpoint_on_the_stack() -> EnclosingCheckpoint | None:
    """torch 2.7 does not hand out its hooks, but the functions that have set them are among the callers."""
    caller = inspect.currentframe()
    while caller is not None:
        if caller.f_globals is vars(torch.utils.checkpoint):
            variables = caller.f_locals
            if caller.f_code.co_name == "unpack_hook":
                return EnclosingCheckpoint(variables["frame"], variables["gid"])
            if caller.f_code.co_name == "checkpoint" and "gen" in variables:
                return EnclosingCheckpoint(variables["gen"].gi_frame.f_locals["new_frame"], None)
        caller = caller.f_back
    return None


def checkpoint(function: Callable[..., T], *args: Any) -> T:
    """torch's non-reentrant checkpoint.

    After an error, torch 2.7 leaves its hooks in place until the garbage collector comes, and then removes another's.
    """
    try:
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
    except BaseException as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(torch.utils.checkpoint) and "gen" in frame.f_locals:
                frame.f_locals["gen"].close()
        raise


def next_node_number() -> int:
    """Autograd numbers the nodes of each thread in the order in which they are made."""
    return int(torch.autograd._get_sequence_nr())


def number_of(node: Node) -> int:
    return int(node._sequence_nr())  # type: ignore[attr-defined]


def backward_pass_number() -> int | None:
    """None unless this thread is running a backward pass."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def backward_retains_graph() -> bool:
    """Inside a backward pass: whether it was started with `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def backward_names_its_inputs() -> bool:
    """Inside a backward pass: whether it was started by `torch.autograd.grad`, or with `inputs=`."""
    return not torch.autograd._is_checkpoint_valid()


# The compiler

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `is_exporting()` to be true whenever it compiles. The flag behind it is right."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


COMPILER_FOLLOWS_US = torch.__version__ >= "2.11"
"""The Dynamo of torch 2.7 cannot trace properties of named tuples, or unions of types. Later ones are untried."""


def hidden_from_old_compilers(function: Function) -> Function:
    """Where the compiler cannot follow `function`, it ends its graph there, and `function` runs as it is."""
    if COMPILER_FOLLOWS_US:
        return function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return run(*args, **kwargs)

    return cast(Function, wrapper)


def break_graph(message: str) -> None:
    """With `fullgraph=True`, `message` is the error that the user reads."""
    torch._dynamo.graph_break(msg=message)


def mark_axis_dynamic(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def mark_axes_static(tensor: Tensor, axes: list[int]) -> None:
    torch._dynamo.mark_static(tensor, axes)


def recompiling_up_to(limit: int) -> contextlib.AbstractContextManager[None]:
    """Before torch 2.13, Dynamo stops compiling past its own limit, and ignores hooks that come later."""
    config: Any = torch._dynamo.config
    return config.patch(recompile_limit=max(limit, config.recompile_limit), skip_nnmodule_hook_guards=False)


def keeping_compiled_buffers() -> contextlib.AbstractContextManager[None]:
    """A graph that is compiled inside can be gone through backward more than once."""
    config: Any = torch._functorch.config
    return config.patch(donated_buffer=False)


def forget_pytree_rule(kind: type) -> None:
    pytree._deregister_pytree_node(kind)


# The processor


def processor_features() -> Mapping[str, Any]:
    """Those of `torch.cpu.get_capabilities`. Before torch 2.11, only a few can be asked for."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    cpu: Any = torch.cpu
    return {
        "sse2": platform.machine().lower() in ("x86_64", "amd64"),
        "avx512_f": cpu._is_avx512_supported(),
        "avx512_bf16": cpu._is_avx512_bf16_supported(),
        "amx_bf16": cpu._is_amx_tile_supported(),
        "amx_fp16": cpu._is_amx_fp16_supported(),
    }


# Threads


def openmp_parallel() -> Callable[..., object]:
    """`GOMP_parallel(function, argument, threads, flags)` of the OpenMP library whose threads torch computes on.

    A second pool of threads would fight those, which spin after each operator. Raises `AttributeError` without one.
    """
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel


# oneDNN


def convolution_takes_onednn(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """`geometry` holds the arguments of `aten.convolution` from the stride to the groups."""
    return "Mkldnn" in torch._C._select_conv_backend(x, weight, None, *geometry).name  # type: ignore[attr-defined]


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_packed(weight: Tensor, geometry: Sequence[Any], input_shape: Sequence[int]) -> Tensor:
    """`weight` in oneDNN's blocked layout. `geometry` is the padding, the stride, the dilation and the groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def onednn_convolution(x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Sequence[Any]) -> Tensor:
    """The operator that Inductor emits for frozen weights. `F.conv2d` would copy them again."""
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *geometry, "none", [], "")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# The profiler


def cpu_allocations(fn: Callable[[], T]) -> tuple[list[int], T]:
    """The bytes of each allocation during `fn`, negative for a release, in their order; and the result of `fn`.

    `torch.profiler` would record every operator too, which slows thin bands.
    """
    config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
    torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
    torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    was_collecting = gc.isenabled()
    gc.disable()  # Older garbage, freed meanwhile, would count against what `fn` allocates.
    try:
        result = fn()
    finally:
        if was_collecting:
            gc.enable()
        recorded: Any = torch.autograd._disable_profiler()
    events = [event for event in recorded.events() if event.name() == "[memory]"]
    events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
    events.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in events], result
