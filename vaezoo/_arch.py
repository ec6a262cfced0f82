"""The base of each family's architecture: a frozen dataclass whose fields are the keys of its diffusers config."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from ._chunking import Direction, Timing
from ._errors import UsageError
from ._latents import Statistics
from ._ops import ACTIVATIONS

MAX_WIDTH = 16384
MAX_STAGES = 10
MAX_LAYERS = 64
_NOT_OF_THE_NETWORK = {
    "sample_size", "sample_height", "sample_width", "force_upcast", "dropout", "batch_norm_momentum",
    "scale_factor_spatial", "scale_factor_temporal",
}  # fmt: skip
"""Config keys that are hints for pipelines and trainers."""

A = TypeVar("A", bound="Arch")


@dataclasses.dataclass(frozen=True)
class Arch:
    family: ClassVar[str]
    config_class: ClassVar[str]
    """The `_class_name` of its diffusers config."""
    variational: ClassVar[bool] = True
    takes_clips: ClassVar[bool] = False
    has_frame_axis: ClassVar[bool] = False
    """True if the network works on (B, C, T, H, W), even if it takes only one frame."""
    usual_window: ClassVar[tuple[int, int] | None] = None
    """For a model that no cache can stream: the windows in time that diffusers cuts a long clip into."""
    authors_window: ClassVar[tuple[int, int] | None] = None
    """Those of its authors' sampler."""
    least_latent_side: ClassVar[int] = 1
    """The encoder takes no smaller picture than gives this many latents on each side."""
    tiled: ClassVar[bool] = False
    """True if the model is defined on tiles. It then saves memory by batching fewer of them, and has no bands."""
    clamps: ClassVar[bool] = False
    statistics_keys: ClassVar[tuple[str, ...]] = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
    """The config keys that say how latents are normalised."""
    stored_statistics: ClassVar[tuple[str, ...]] = ()
    """The buffers or modules that say so, in a family that keeps its statistics among the weights."""
    unknown_statistics: ClassVar[dict[str, Any]] = {}
    """The config values that say that the latent statistics are not known."""
    extensions: ClassVar[tuple[str, ...]] = ()
    """Keys that diffusers or the authors lack. A config has them only if they differ from their defaults."""
    absent_in_diffusers: ClassVar[tuple[str, ...]] = ()
    """The halves that diffusers' class lacks."""
    decisive_keys: ClassVar[tuple[str, ...]] = ()
    """Settings that shapes do not show, and that are not guessed if published models of those shapes differ."""

    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            value = _frozen(getattr(self, name))
            value = value if _is_a(value, hint) else _with_integers(value)
            require(_is_a(value, hint), f"{name} cannot be {_short(value)}")
            object.__setattr__(self, name, value)
        self.check()
        if (statistics := self.statistics()) is not None:
            require(statistics.scale != 0, "scaling_factor must not be 0")
            require(all(value > 0 for value in statistics.std), "every entry of latents_std must be above 0")

    @classmethod
    def from_config(cls: type[A], config: Mapping[str, Any]) -> A:
        """Keys that the family does not have are ignored."""
        return cls(**{key: config[key] for key in _hints(cls) if key in config})

    @classmethod
    def keys(cls) -> list[str]:
        return list(_hints(cls))

    def to_config(self) -> dict[str, Any]:
        used = [k for k in self.keys() if k not in self.extensions or getattr(self, k) != getattr(type(self), k)]
        return {"_class_name": self.config_class, **{key: getattr(self, key) for key in used}}

    def config_for_diffusers(self) -> dict[str, Any]:
        """`to_config`, without the keys of a half that diffusers' class lacks."""
        absent = tuple(f"{half}_" for half in self.absent_in_diffusers)
        return {key: value for key, value in self.to_config().items() if not key.startswith(absent)}

    def differences(self, other: "Arch") -> list[str]:
        """The keys that make `other` another network. Statistics count only in a family that always claims some."""
        ignored = _NOT_OF_THE_NETWORK | set(self.statistics_keys if self.unknown_statistics else ())
        keys = [key for key in self.keys() if key in _hints(type(other)) and key not in ignored]
        return [key for key in keys if not _is_same_setting(getattr(self, key), getattr(other, key))]

    def without_statistics(self) -> dict[str, Any]:
        """The config values that say that nothing is known of the latent statistics."""
        cleared = dict.fromkeys(Arch.statistics_keys) if self.unknown_statistics else {}
        return {key: value for key, value in cleared.items() if key in _hints(type(self))}

    def check(self) -> None:
        """Raise a `UsageError` unless the values describe a model."""
        raise NotImplementedError

    def build(self) -> Any:
        """The model, with fresh weights."""
        raise NotImplementedError

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the input picture, the latents and the output picture."""
        raise NotImplementedError

    @property
    def spatial_factor(self) -> int:
        raise NotImplementedError

    @property
    def timing(self) -> Timing:
        return Timing()

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        """The channels of each stage, finest first."""
        raise NotImplementedError

    @property
    def stem_factor(self) -> int:
        """Pixels per position of the finest stage, on each axis."""
        return 1

    def values_per_pixel(self, direction: Direction) -> float:
        """About the most that any activation has for each pixel of the picture."""
        # A decoder stage starts at the width of the one before it.
        return max(self.stage_widths(direction)[: 1 if direction == "encode" else 2]) / self.stem_factor**2

    def computed_latents(self, direction: Direction, sizes: Sequence[int]) -> tuple[int, ...]:
        """The frames, rows and columns at which the network computes latents of those `sizes`."""
        return tuple(sizes)

    def noise_shape(self, direction: Direction, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the noise from which a diffusion decoder makes the pixels of latents of `shape`. Empty for any other."""
        return ()

    def why_not_across_edges(self, direction: Direction) -> str | None:
        """Why no rows can come from the opposite edge or from another rank, as a clause. None if they can."""
        return "This model is defined on tiles, each with a border of its own" if self.tiled else None

    def statistics(self) -> Statistics | None:
        """None if they are not known."""
        raise NotImplementedError

    def for_conditioning(self, statistics: Statistics) -> Statistics:
        """The statistics of latents that condition an image-to-video model."""
        return statistics

    def in_diffusers(self, direction: Direction, call: Callable[..., Any], shape: Sequence[int]) -> Any:
        """diffusers' `call` in that direction, made to take and give what ours does. None if it cannot take `shape`."""
        return call

    def traits(self, direction: Direction) -> tuple[Any, ...]:
        """What tells this half from those of the family's other published models."""
        return (tuple(self.stage_widths(direction))[1:],)


def scaled(scale: float | None, shift: float | None, mean: Any, std: Any) -> Statistics | None:
    """The statistics of the families that have a `scaling_factor`."""
    if scale is None:
        return None
    if mean is not None and std is not None:
        return Statistics(mean, std, scale)
    return Statistics((shift or 0.0,), scale=scale)


def _is_same_setting(one: Any, other: Any) -> bool:
    """Some keys take a value for each stage, or one value for all."""
    one, other = _frozen(one), _frozen(other)
    if isinstance(one, tuple) == isinstance(other, tuple):
        return one == other
    return all(value == other for value in one) if isinstance(one, tuple) else _is_same_setting(other, one)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise UsageError(f"Invalid config: {problem}.")


def require_widths(**values: int | Sequence[int]) -> None:
    for name, value in values.items():
        widths = [value] if isinstance(value, int) else value
        require(0 < len(widths) <= MAX_STAGES, f"{name} must list 1 to {MAX_STAGES} stages, not {len(widths)}")
        require(all(0 < n <= MAX_WIDTH for n in widths), f"{name} must lie in 1 to {MAX_WIDTH}, not {_short(value)}")


def require_layers(name: str, *counts: int) -> None:
    require(all(0 < n <= MAX_LAYERS for n in counts), f"{name} must lie in 1 to {MAX_LAYERS}, not {_short(counts)}")


def require_each(name: str, values: Sequence[Any], stages: int, allowed: Sequence[Any] | None = None) -> None:
    require(len(values) == stages, f"{name} has {len(values)} entries where {stages} are needed")
    for value in values if allowed else ():
        require(value in (allowed or ()), f"{name} must be among {allowed}, not {_short(value)}")


def require_activation(name: str, value: str | None) -> None:
    require(value is None or value.lower() in ACTIVATIONS, f"{name} must be one of {ACTIVATIONS}, not {_short(value)}")


def require_groups(groups: int, widths: Sequence[int]) -> None:
    require(groups > 0 and not any(n % groups for n in widths), f"norm_num_groups {groups} must divide {tuple(widths)}")


def _read_hints(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


_hints: Callable[[type], dict[str, Any]] = functools.cache(_read_hints)


def _frozen(value: Any, depth: int = 2) -> Any:
    if depth and hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(_frozen(v, depth - 1) for v in value) if depth and isinstance(value, list | tuple) else value


def _with_integers(value: Any) -> Any:
    """Some tools write every number of a JSON file as a float."""
    if isinstance(value, tuple):
        return tuple(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_a(value: Any, hint: Any) -> bool:
    if isinstance(hint, types.UnionType):
        return any(_is_a(value, option) for option in typing.get_args(hint))
    if typing.get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_is_a(v, typing.get_args(hint)[0]) for v in value)
    if hint is float:
        return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)
    return value in (0, 1) if hint is bool else isinstance(value, hint) and not isinstance(value, bool)


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) < 80 else text[:77] + "..."
