"""Notes the torch calls that a function makes on a tape, and later repeats them without the Python that chose them.

Choosing kernels and fusing passes takes longer than a GPU needs to run them. A tape holds no tensor: every tensor is
an input, or the result of an earlier call. So a tape sees new weights, and any change of their values.
"""

import contextvars
import enum
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ParamSpec, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._lru import LRU
from .torch_private import is_watched

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Tape = Callable[..., object]
"""Takes the input tensors, and gives what the recorded function gave."""

MOST_TAPES = 512
"""A clip takes up to four, for its first, middle and last chunks, and a trainer may have a hundred sizes."""
PATCHABLE = (
    *("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear", "pad", "interpolate", "avg_pool2d"),
    *("group_norm", "layer_norm", "batch_norm", "silu", "gelu", "relu", "leaky_relu", "mish"),
    *("dropout", "embedding_bag", "scaled_dot_product_attention"),
)
"""What we call in `torch.nn.functional`. Other libraries replace these, perhaps by kernels that no tape would see."""
_READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "data_ptr", "__bool__", "__int__", "__float__", "__index__"}
)
"""These hand a tensor's values to Python, so the calls after them may differ from one input to the next."""
_patchable_functions = operator.attrgetter(*PATCHABLE)
_recorder = contextvars.ContextVar["TapeRecorder | None"]("vaezoo.recorder", default=None)


class _NoTape(enum.Enum):
    SEEN_ONCE = enum.auto()
    UNRECORDABLE = enum.auto()


class Tapes:
    """The tapes of one function. A key gets its tape when it comes again, so one-off shapes cost nothing."""

    def __init__(self) -> None:
        self._tapes = LRU[Tape | _NoTape](MOST_TAPES)

    def run(self, key: Hashable, inputs: Sequence[Tensor], function: Callable[[], Result]) -> Result:
        """`function()`, which reads no tensors but `inputs`, and makes the same calls whenever `key` is the same."""
        functions = _patchable_functions(F)
        key = key, functions, is_watched()
        tape = self._tapes.get(key)
        if tape is None:
            is_stock = all(map(_is_torchs_own, functions))
            self._tapes.put(key, _NoTape.SEEN_ONCE if is_stock else _NoTape.UNRECORDABLE)
            return function()
        if tape is _NoTape.UNRECORDABLE:
            return function()
        if tape is _NoTape.SEEN_ONCE:
            return self._record(key, inputs, function)
        return cast(Result, tape(*inputs))

    def _record(self, key: Hashable, inputs: Sequence[Tensor], function: Callable[[], Result]) -> Result:
        recorder = TapeRecorder(inputs)
        token = _recorder.set(recorder)
        try:
            with recorder:
                result = function()
        finally:
            _recorder.reset(token)
        self._tapes.put(key, recorder.finished(result) or _NoTape.UNRECORDABLE)
        return result


def as_one_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A tape calls `function` itself, instead of repeating the torch calls inside it.

    Tensors must reach `function` as arguments, or inside tuples, lists and dicts. A tape takes any other argument, such
    as a closure, for a constant: it would keep a tensor in there alive, and use it again in later calls.
    """

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        recorder = None if torch.compiler.is_compiling() else _recorder.get()
        if recorder is None or recorder.is_inside_call:
            return function(*args, **kwargs)
        result = recorder.call(function, args, kwargs)
        recorder.write_call(function, args, kwargs, result)
        return result

    return wrapper


def _is_torchs_own(function: Callable[..., object]) -> bool:
    if hasattr(function, "__code__"):
        return function.__code__.co_filename == F.__file__
    return hasattr(function, "__self__")  # A built-in function has its module there.


class TapeRecorder(TorchFunctionMode):
    """Writes each torch call as a line of Python, such as `t7 = c3(t5, c4)`. Only made-up names go into that text."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_inside_call = False
        """True while a call runs that is one line of the tape, so that the calls inside it are not written too."""
        self._lines: list[str] = []
        self._constants: dict[str, object] = {}
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        """By a tensor's id. The reference tells whether a freed tensor's id has gone to another."""
        self._name_count = 0
        self._last_use: dict[str, int] = {}
        """For the name of each result, the number of the last line that reads it."""
        self._parameters = [self._new_name(tensor) for tensor in inputs]
        # Tied weights get one name here, but might be untied before the next call.
        self._is_repeatable = len(self._names) == len(inputs)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.is_inside_call:
            return function(*args, **kwargs)
        result = self.call(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if name in _READS_VALUES:
            self._is_repeatable = False
        elif isinstance(result, Tensor) and _is_alias(name, args, result):
            self._names[id(result)] = weakref.ref(result), self._text(args[0])
        elif _tensors_of(result) or name == "__setitem__" or hasattr(function, "overloadpacket"):
            # An operator of `torch.ops` may give nothing, and write into an argument.
            self.write_call(function, args, kwargs, result)
        return result

    def call(self, function: Callable[..., Result], args: Sequence[object], kwargs: Mapping[str, object]) -> Result:
        self.is_inside_call = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_inside_call = False

    def write_call(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> None:
        arguments = [self._text(value) for value in args]
        arguments += [f"{keyword}={self._text(value)}" for keyword, value in kwargs.items()]
        line = f"{self._constant(function)}({', '.join(arguments)})"
        targets = [self._new_name(tensor) for tensor in _tensors_of(result)]
        for target in targets:
            self._last_use[target] = len(self._lines)
        if isinstance(result, Tensor):
            line = f"{targets[0]} = {line}"
        elif targets:
            line = f"{', '.join(targets)}, = {line}"
        self._lines.append(line)

    def finished(self, result: object) -> Tape | None:
        """The tape, which frees each tensor after its last use. None if repeating the calls might go wrong."""
        return_line = f"return {self._text(result)}"
        if not self._is_repeatable:
            return None
        for name, line_number in self._last_use.items():
            if line_number < len(self._lines):
                self._lines[line_number] += f"; del {name}"
        source = "\n ".join([f"def tape({', '.join(self._parameters)}):", *self._lines, return_line])
        exec(compile(source, f"{__file__} (a tape)", "exec"), self._constants)
        return cast(Tape, self._constants.pop("tape"))

    def _new_name(self, tensor: Tensor) -> str:
        self._name_count += 1
        name = f"t{self._name_count}"
        self._names[id(tensor)] = weakref.ref(tensor), name
        return name

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _text(self, value: object) -> str:
        """The expression that gives `value` in the tape."""
        if isinstance(value, Tensor):
            return self._name_of(value)
        if isinstance(value, dict):
            pairs = [f"{self._constant(key)}: {self._text(item)}" for key, item in value.items()]
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, tuple | list) and _must_be_rebuilt(value):
            items = "".join(f"{self._text(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._constant(value)

    def _name_of(self, tensor: Tensor) -> str:
        reference, name = self._names.get(id(tensor), (None, "None"))
        if reference is None or reference() is not tensor:  # It is no input, and no recorded call made it.
            self._is_repeatable = False
        elif name in self._last_use:
            self._last_use[name] = len(self._lines)
        return name


def _is_alias(function_name: str, args: Sequence[object], result: Tensor) -> bool:
    """True if the tape can use the call's first argument in place of its result."""
    if function_name == "detach":
        # A detached weight is no alias, since torch chooses some products by whether an operand requires gradients.
        return not cast(Tensor, args[0]).requires_grad
    return function_name in ("to", "contiguous") and result is args[0]


def _tensors_of(result: object) -> Sequence[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
        return result
    return []


def _must_be_rebuilt(value: object) -> bool:
    """True if `value` holds a tensor, or a dict: even an empty one must be made anew, as its receiver may fill it."""
    if isinstance(value, tuple | list):
        return any(map(_must_be_rebuilt, value))
    return isinstance(value, Tensor | dict)
