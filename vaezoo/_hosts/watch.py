"""Notices what is done to a host's layers. We do not call them, so we would ignore any hook, patch or new setting."""

import re
from collections.abc import Hashable, Mapping
from itertools import islice
from typing import NamedTuple

from torch import Tensor, nn

from .._ops.activations import is_dropping
from .._ops.ordinary import has_hooks
from .._run.snapshot import BASE_ATTRIBUTES

_SETTING_TYPES = (bool, int, float, str, type(None))


class _Noted(NamedTuple):
    path: str
    module: nn.Module
    kind: type
    children: dict[str, nn.Module | None]
    weight_names: tuple[str, ...]
    settings: dict[str, Hashable]


class Watch:
    """The state of `root` and of all modules in it, as it is now. A deep copy watches the copied modules.

    Args:
        ignored: A regular expression for the attributes that change no value.
    """

    def __init__(self, root: nn.Module, root_path: str, ignored: str) -> None:
        self._noted = [_noted(path, module, ignored) for path, module in root.named_modules(prefix=root_path)]
        self._methods = {noted.kind: _methods_of(noted.kind) for noted in self._noted}

    def change(self) -> str | None:
        """In words, why the modules may compute something else than when they were noted. None if they do not.

        Hooks and patches on `root` itself do not count, since they run around our work too.
        """
        for noted in self._noted:
            is_root = noted is self._noted[0]
            problem = _change_of(noted) or (None if is_root else _intrusion(noted.module))
            if problem is not None:
                return f"{noted.path} {problem}"
        for kind, methods in self._methods.items():
            if _methods_of(kind) != methods:
                return f"the class {kind.__name__} was patched"
        return None


def patched_methods(module: nn.Module) -> list[str]:
    """The methods of its class that `module` has replaced by something of its own."""
    kind = type(module)
    added = islice(vars(module).items(), BASE_ATTRIBUTES, None)
    return [name for name, value in added if callable(value) and hasattr(kind, name) and not _is_own(module, name)]


def _is_own(module: nn.Module, name: str) -> bool:
    """Programs undo a patch by assigning the original method to the instance."""
    method = vars(module)[name]
    return getattr(method, "__self__", None) is module and method.__func__ is getattr(type(module), name)


def _intrusion(module: nn.Module) -> str | None:
    if has_hooks(module):
        return "has a hook"
    if patched := patched_methods(module):
        return f"has a patched {patched[0]}"
    if is_dropping(module):
        return "drops values"
    for weight in module._parameters.values():
        if weight is not None and type(weight) not in (nn.Parameter, Tensor):
            return f"has weights of the class {type(weight).__name__}"
    return None


def _change_of(noted: _Noted) -> str | None:
    module, own = noted.module, vars(noted.module)
    if type(module) is not noted.kind:
        return f"has become a {type(module).__name__}"
    if own["_modules"] != noted.children:
        return f"has had its layer {_first_difference(noted.children, own['_modules'])} replaced, added or removed"
    if tuple(sorted(own["_parameters"])) != noted.weight_names:
        return "has other weights"
    for name, setting in noted.settings.items():
        if _as_setting(own.get(name)) != setting:
            return f"has another {name}"
    return None


def _first_difference(before: Mapping[str, object], after: Mapping[str, object]) -> str:
    return next(name for name in (*before, *after) if before.get(name, ...) is not after.get(name, ...))


def _noted(path: str, module: nn.Module, ignored: str) -> _Noted:
    added = islice(vars(module).items(), BASE_ATTRIBUTES, None)
    settings = {
        name: _as_setting(value)
        for name, value in added
        if not re.fullmatch(ignored, name) and not _is_part_of_a_patch(module, name)
    }
    return _Noted(path, module, type(module), dict(module._modules), tuple(sorted(module._parameters)), settings)


def _is_part_of_a_patch(module: nn.Module, name: str) -> bool:
    """A patch counts while it is there, and its removal is no change."""
    is_method = callable(vars(module)[name]) and hasattr(type(module), name)
    return is_method or name in ("_hf_hook", "_old_forward", "_diffusers_hook")


def _as_setting(value: object) -> Hashable:
    """What tells an attribute's values apart. Of an object, such as an attention processor, that is its class."""
    if isinstance(value, _SETTING_TYPES):
        return value
    if isinstance(value, tuple):
        return tuple(map(_as_setting, value))
    code = getattr(value, "__code__", None)
    return type(value).__name__ if code is None else (code.co_filename, code.co_firstlineno)


def _methods_of(kind: type) -> list[Hashable]:
    """Where the code of each method lies that a module's class has beyond torch's `Module`."""
    bases = kind.__mro__[: kind.__mro__.index(nn.Module)]
    return [(name, _as_setting(value)) for base in bases for name, value in vars(base).items() if callable(value)]
