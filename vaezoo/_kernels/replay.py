"""Notes the torch calls that a function makes, and later repeats them without the Python that chose them.

Choosing kernels and fusing passes takes longer than a GPU needs to run them. A tape holds no tensor: every tensor is
an input, or the result of an earlier call. So it sees new weights, and any change of their values.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_TAPES = 64
_READS_VALUES = frozenset({"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "data_ptr"})
_PATCHABLE = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear", "group_norm", "silu", "pad")
"""Other libraries replace these in `torch.nn.functional`, perhaps by kernels that no tape would see."""
_recorder = contextvars.ContextVar["_Recorder | None"]("vaezoo.recorder", default=None)


class Tapes:
    """For the calls of one function. A key gets its tape when it comes again, so one-off shapes cost nothing."""

    def __init__(self) -> None:
        self._tapes = dict[Hashable, Callable[..., Any] | bool]()
        """True for a key that was seen once, and False for one that cannot be recorded."""

    def run(self, key: Hashable, inputs: Sequence[Tensor], function: Callable[[], Any]) -> Any:
        """`function()`, which reads no tensors but `inputs`, and makes the same calls whenever `key` is the same."""
        key = key, *[vars(F)[name] for name in _PATCHABLE], is_watched()
        tape = self._tapes.get(key)
        if callable(tape):
            return tape(*inputs)
        if not tape:
            if len(self._tapes) >= MOST_TAPES:
                self._tapes.clear()
            self._tapes.setdefault(key, all(_is_torchs_own(vars(F)[name]) for name in _PATCHABLE))
            return function()
        token = _recorder.set(recorder := _Recorder(inputs))
        try:
            with recorder:
                result = function()
        finally:
            _recorder.reset(token)
        self._tapes[key] = recorder.finished(result) or False
        return result


def is_watched() -> bool:
    """True while a dispatch mode or a profiler looks at operators, so that a Triton kernel has to run as one."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.autograd.profiler._is_profiler_enabled


def as_one_call(function: Function) -> Function:
    """A tape calls `function` itself, instead of repeating what it did. Its other arguments must hold no tensor."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (recorder := _recorder.get()) is None:
            return function(*args, **kwargs)
        return recorder.note(function, args, kwargs, always=True)

    return cast(Function, wrapper)


def _is_torchs_own(function: Any) -> bool:
    return (
        function.__code__.co_filename == F.__file__ if hasattr(function, "__code__") else hasattr(function, "__self__")
    )


class _Recorder(TorchFunctionMode):
    """Writes each call as a line of Python. Names are all that goes into that text."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._names, self._constants = dict[int, tuple[weakref.ref[Tensor], str]](), dict[str, Any]()
        self._lines, self._last_use, self._count = list[str](), dict[str, int](), 0
        self._parameters, self._is_inside = [self._new_name(tensor) for tensor in inputs], False
        self._is_complete = len(self._names) == len(inputs)  # Tied weights might be untied before the next call.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.note(function, args, kwargs or {}, always=False)

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], always: bool) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        self._is_inside = True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_inside = False
        name, is_tensor = getattr(function, "__name__", ""), isinstance(result, Tensor)
        several = isinstance(result, tuple | list) and bool(result) and isinstance(result[0], Tensor)
        self._is_complete &= name not in _READS_VALUES
        # A detached weight is no alias, since torch chooses some products by whether an operand requires gradients.
        is_alias = (name == "detach" and not args[0].requires_grad) or (
            name in ("to", "contiguous") and result is args[0]
        )
        if is_tensor and not always and is_alias:
            self._names[id(result)] = weakref.ref(result), self._text(args[0])
        elif always or is_tensor or several or name == "__setitem__" or isinstance(function, torch._ops.OpOverload):
            arguments = [*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in kwargs.items())]
            results = [result] if is_tensor else result if several else []
            targets = "".join(f"{self._new_name(tensor)}{',' * several} " for tensor in results)
            self._lines.append(f"{targets}{'= ' * bool(targets)}{self._constant(function)}({', '.join(arguments)})")
        return result

    def finished(self, result: Any) -> Callable[..., Any] | None:
        """The tape, which frees each tensor after its last use. None if the calls read a tensor from elsewhere."""
        self._lines.append(f"return {self._text(result)}")
        for name, line in self._last_use.items():
            self._lines[line] += f"; del {name}" * (line < len(self._lines) - 1)
        source = "\n ".join([f"def tape({', '.join(self._parameters)}):", *self._lines])
        exec(compile(source, f"{__file__} (a tape)", "exec"), self._constants)
        return self._constants.pop("tape") if self._is_complete else None

    def _new_name(self, tensor: Tensor) -> str:
        self._count += 1
        self._names[id(tensor)] = weakref.ref(tensor), (name := f"t{self._count}")
        if hasattr(self, "_parameters"):
            self._last_use[name] = len(self._lines)
        return name

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _text(self, value: Any) -> str:
        if isinstance(value, Tensor):
            reference, name = self._names.get(id(value), (None, ""))
            if reference is None or reference() is not value:
                self._is_complete = False
                return "None"
            if name in self._last_use:
                self._last_use[name] = len(self._lines)
            return name
        if not _holds_tensor(value):
            return self._constant(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._constant(key)}: {self._text(item)}" for key, item in value.items()) + "}"
        items = "".join(f"{self._text(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):  # Even an empty one must be made anew, since its receiver may fill it.
        return True
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensor, value)))
