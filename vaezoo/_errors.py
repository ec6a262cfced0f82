"""Every error that vaezoo raises on purpose. Each also derives from the fitting built-in."""

import contextlib
from collections.abc import Iterator

_EXTRAS = {
    "PIL": ("pillow numpy", "image"),
    "numpy": ("pillow numpy", "image"),
    "av": ("av", "video"),
    "transformers": ("transformers", "training"),
    "gguf": ("gguf", "gguf"),
    "lpips": ("lpips", "lpips"),
}


class VaezooError(Exception):
    """Base class of vaezoo's errors."""


class ShapeError(VaezooError, ValueError):
    """An input's rank, channels, dtype or size does not fit the model."""


class CheckpointError(VaezooError, ValueError):
    """A checkpoint cannot be found, read or written."""


class UsageError(VaezooError, ValueError):
    """An argument or a config value is invalid, or the model cannot do what was asked."""


class BudgetError(VaezooError, ValueError):
    """No plan fits in `max_memory`. The attribute `minimum` is the smallest budget that does, in bytes."""

    minimum: int = 0


class PrecisionError(VaezooError, FloatingPointError):
    """Activations overflowed float16, or pixels that were to become bytes are not finite."""


class RerunError(UsageError, RuntimeError):
    """A backward pass has to run the model again, and would not get the values of the forward pass."""


class InputTypeError(ShapeError, TypeError):
    """An input is no floating-point tensor."""


class NotFoundError(CheckpointError, FileNotFoundError):
    """Nothing is at the path or in the hub repo, or the repo is out of reach."""


class WriteError(CheckpointError, OSError):
    """The system refused a write."""


class OverwriteError(UsageError, FileExistsError):
    """A command would destroy a file that is not its own."""


class MediaError(VaezooError, ValueError):
    """One picture, clip or caption cannot be read or used."""


class MissingExtraError(VaezooError, ImportError):
    """An optional dependency is not installed."""


def cannot_rerun(cause: str) -> RerunError:
    return RerunError(
        f"The backward pass of this call runs the model again, but {cause}. To have autograd record the call instead, "
        "use decode or encode without checkpointing, and with no max_memory or a larger one."
    )


def missing_extra(package: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"This needs {package}, from the extra vaezoo[{extra}]. In a checkout: pip install '.[{extra}]'; "
        f"anywhere: pip install {package}"
    )


@contextlib.contextmanager
def naming_missing_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _EXTRAS:
            raise
        raise missing_extra(*_EXTRAS[package]) from error
