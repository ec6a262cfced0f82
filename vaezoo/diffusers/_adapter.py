"""diffusers' calls and switches, on top of any of our models."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from .. import _shapes
from .._arch import Arch
from .._autoencoder import Autoencoder
from .._chunking import Direction
from .._errors import ShapeError, UsageError
from .._latents import Statistics
from .._run.budgets import parse_bytes
from .._run.request import Options
from ._outputs import Reconstruction
from ._single_file import from_single_file
from ._tiling import Grid, tiled


def constructor(kind: type[Arch], order: Sequence[str] = (), lists: bool = False) -> Any:
    """An `__init__` whose arguments and defaults are the architecture's keys. `order` moves those keys to the front."""
    defaults = kind().to_config()
    keys = [key for key in dict.fromkeys([*order, *defaults]) if key != "_class_name"]
    values = {key: list(v) if lists and isinstance(v, tuple) else v for key, v in defaults.items()}
    argument = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter("self", argument), *(inspect.Parameter(key, argument, default=values[key]) for key in keys)]
    )

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        Adapter.__init__(self, kind.from_config(signature.bind(self, *args, **kwargs).arguments))

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return register_to_config(__init__)


class Adapter(Autoencoder, ModelMixin, ConfigMixin, PeftAdapterMixin):
    _supports_gradient_checkpointing = True
    _group_offload_block_modules: ClassVar[list[str]] = ["quant_conv", "post_quant_conv", "encoder", "decoder"]
    _no_split_modules: ClassVar[list[str]] = ["Encoder", "Decoder"]
    _arch_kind: ClassVar[type[Arch]]
    config: Any

    dtype = ModelMixin.dtype
    device = ModelMixin.device
    from_single_file: Any = classmethod(from_single_file)

    def __init__(self, arch: Any) -> None:
        super().__init__(arch)
        self.use_slicing = self.use_tiling = False
        self._max_memory: int | None = None
        self._init_switches()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("vaezoo.") and cls.__name__.startswith("Autoencoder"):
            cls.__module__ = "vaezoo.diffusers"  # A saved pipeline stores this path.

    @property
    def __class__(self) -> Any:
        """Some pipelines choose scales and statistics by `isinstance` of diffusers' class. To them, we are one."""
        caller, own = sys._getframe(1), type(self)
        if "isinstance" in caller.f_code.co_names and self.arch.config_class in caller.f_code.co_names:
            theirs = getattr(diffusers, self.arch.config_class)
            in_pipeline = caller.f_globals.get("__name__", "").startswith("diffusers.")
            return theirs if in_pipeline else own
        return own

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        object.__dict__["__class__"].__set__(self, kind)

    @apply_forward_hook
    def encode(self, x: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        return self._encoded(self._encode(x), return_dict)

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        return _decoded(self._run("decode", z), return_dict)

    def forward(  # type: ignore[override]
        self,
        sample: Tensor,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: torch.Generator | None = None,
    ) -> Any:
        """The reconstruction. The result also has the posterior, as `latent_dist`."""
        posterior = self.encode(sample).latent_dist
        y = self.decode(posterior.sample(generator=generator) if sample_posterior else posterior.mode()).sample
        return Reconstruction(y, moments=posterior.parameters) if return_dict else (y,)

    def tiled_encode(self, x: Tensor) -> Any:
        return self._tiled("encode", self._accepted(x))

    def tiled_decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._latents(z)
        return _decoded(self._tiled("decode", z), return_dict)

    def enable_slicing(self) -> None:
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def set_max_memory(self, max_memory: int | str | None) -> None:
        """Keep every later call within this much working memory, with exact results, unlike tiling. None lifts it."""
        self._max_memory = None if max_memory is None else parse_bytes(max_memory)

    def enable_gradient_checkpointing(self, gradient_checkpointing_func: Callable[..., Any] | None = None) -> None:
        if gradient_checkpointing_func is not None:
            raise UsageError("A custom gradient_checkpointing_func is not supported: the cache needs vaezoo's own.")
        self.set_checkpointing(True)

    def disable_gradient_checkpointing(self) -> None:
        self.set_checkpointing(False)

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self._checkpointing

    def _encode(self, x: Tensor) -> Tensor:
        """The raw moments. Pipelines call this too."""
        return self._run("encode", self._accepted(x))

    def _encoded(self, moments: Tensor, return_dict: bool) -> Any:
        posterior = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def _accepted(self, x: Tensor) -> Tensor:
        """As in diffusers, sides that the factor does not divide are rounded down, where the model can."""
        _shapes.check_tensor(x, "pixels")
        _shapes.check_axes(self.arch, tuple(x.shape), self.arch.channels[0], "pixels")
        multiple, factor = self._side_multiple(), self.arch.spatial_factor
        if x.shape[-2] % multiple or x.shape[-1] % multiple or x.shape[-2] < factor or x.shape[-1] < factor:
            raise ShapeError(
                f"Height and width must be at least {factor} and multiples of {multiple}, not {tuple(x.shape[-2:])}."
            )
        return x

    def _run(self, direction: Direction, x: Tensor) -> Tensor:
        if direction == "decode":
            self._latents(x)
        tiling = self.use_tiling and any(n > most for n, most in zip(x.shape[-2:], self._thresholds(direction)))
        run = self._tiled if tiling else self._whole
        if self.use_slicing and x.shape[0] > 1:
            return torch.cat([run(direction, one) for one in x.split(1)])
        return run(direction, x)

    def _whole(self, direction: Direction, x: Tensor, clamp: bool = True) -> Tensor:
        return self._pass(direction, x, tuple(x.shape), Options(self._max_memory), clamp=clamp)

    def _tiled(self, direction: Direction, x: Tensor) -> Tensor:
        factor, encoding = self.arch.spatial_factor, direction == "encode"
        # DC-AE pads its tiles. The residual Wan models cannot take a tile with a part of a latent pixel.
        whole_latents = self._side_multiple() > 1 and self.arch.variational
        down, across = (grid.repaired(direction, factor, whole_latents) for grid in self._grids(direction))

        def run(tile: Tensor) -> Tensor:
            if encoding and not self.arch.variational:
                tile = torch.nn.functional.pad(tile, (0, -tile.shape[-1] % factor, 0, -tile.shape[-2] % factor))
            return self._whole(direction, tile, clamp=False)

        y = tiled(run, x, down, across, factor if encoding else 1)
        return y.clamp(-1, 1) if self.arch.clamps and not encoding else y

    def _init_switches(self) -> None:
        raise NotImplementedError

    def _grids(self, direction: Direction) -> tuple[Grid, Grid]:
        raise NotImplementedError

    def _thresholds(self, direction: Direction) -> Sequence[int]:
        """A height or a width above these is tiled."""
        return [grid.tile for grid in self._grids(direction)]

    def _side_multiple(self) -> int:
        return 1

    def _config(self) -> dict[str, Any]:
        return self._arch_kind.from_config(self.config).to_config()

    def _statistics(self) -> Statistics | None:
        # Callers change them through register_to_config.
        return self._arch_kind.from_config(self.config).statistics() or super()._statistics()


def _decoded(y: Tensor, return_dict: bool) -> Any:
    return DecoderOutput(sample=y) if return_dict else (y,)
