"""diffusers' calls and switches, on top of any of our models."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, ModelMixin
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
from .._ops.offloading import is_group_offloaded
from .._progress import in_part
from .._run.options import Extras, Options, parse_bytes
from ._deriving import EqualToTheirs
from ._outputs import Reconstruction
from ._single_file import from_single_file
from ._tiling import Grid, tiled

DIRECT: Any = object()
"""The default of `cache` in an encoder or a decoder.

Our own steps always pass one; code written for diffusers never does.
"""


class Adapter(Autoencoder, ModelMixin, ConfigMixin, PeftAdapterMixin, metaclass=EqualToTheirs):
    _supports_gradient_checkpointing = True
    _group_offload_block_modules: ClassVar[list[str]] = ["quant_conv", "post_quant_conv", "encoder", "decoder", "bn"]
    _no_split_modules: ClassVar[list[str]] = ["Encoder", "Decoder"]
    _arch_kind: ClassVar[type[Arch]]
    config: Any

    dtype = ModelMixin.dtype
    device = ModelMixin.device
    from_single_file: Any = classmethod(from_single_file)

    def _build(self, arch: Any) -> None:
        super().__init__(arch)
        self._gradient_checkpointing_func = None
        self.use_slicing = self.use_tiling = False
        self._init_switches()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("vaezoo.") and "_arch_kind" in vars(cls):
            cls.__module__ = "vaezoo.diffusers"  # A saved pipeline stores this path.

    @apply_forward_hook
    def encode(self, x: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        return self._encoded(self._sliced("encode", self._accepted(x)), return_dict)

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True) -> Any:  # type: ignore[override]
        self._latents(z)
        return decoded(self._sliced("decode", z), return_dict)

    def forward(  # type: ignore[override]
        self,
        sample: Tensor,
        sample_posterior: bool = False,
        return_dict: bool = True,
        generator: torch.Generator | None = None,
    ) -> Any:
        """The reconstruction. The result also has the posterior, as `latent_dist`."""
        return self._reconstructed(self._encode_for_decoding(sample), sample_posterior, return_dict, generator)

    def tiled_encode(self, x: Tensor) -> Any:
        return self._tiled("encode", self._accepted(x))

    def tiled_decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._latents(z)
        return decoded(self._tiled("decode", z), return_dict)

    def to_json_string(self) -> str:
        """What `save_pretrained` writes. Statistics that were only assumed are left unknown."""
        config = json.loads(super().to_json_string())
        if unknown := self._without_assumed_statistics():
            warnings.warn(
                "The latent statistics were only assumed, so they are not saved. Pipelines need them: load the model "
                "with like=.",
                stacklevel=2,
            )
        return json.dumps(config | unknown, indent=2, sort_keys=True) + "\n"

    def enable_slicing(self) -> None:
        self.use_slicing = True

    def disable_slicing(self) -> None:
        self.use_slicing = False

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def set_max_memory(self, max_memory: int | str | None) -> None:
        """Keep every later call within this much working memory, with exact results, unlike tiling. None lifts it."""
        self._max_memory = None if max_memory is None else parse_bytes(max_memory)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """Once the halves are offloaded by groups, this leaves out the latent statistics, which their readers move.

        diffusers would offload them with a second prefetcher around those of the halves, and then refuse its own hooks.
        """
        is_offloaded = any(map(is_group_offloaded, self.children()))
        hidden = {id(buffer) for buffer in self._buffers.values()} if is_offloaded else set()
        return (pair for pair in super().named_buffers(*args, **kwargs) if id(pair[1]) not in hidden)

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

    def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
        return decoded(self._run("decode", z), return_dict)

    def _encode_for_decoding(self, x: Tensor, *arguments: Any) -> Any:
        shared = self._shared_with_decoder(x, Options(self._max_memory))
        if shared is None:
            return self.encode(x, *arguments)
        return self._encode_within(shared.saved_activation_limit, x, *arguments)

    @apply_forward_hook
    def _encode_within(self, saved_activation_limit: float, x: Tensor, *arguments: Any) -> Any:
        """As `encode`, but it keeps no more than that for its backward pass."""
        moments = self._sliced("encode", self._accepted(x), *arguments, saved_activation_limit=saved_activation_limit)
        return self._encoded(moments, return_dict=True)

    def _reconstructed(self, encoded: Any, samples: bool, return_dict: bool, generator: Any, *decoding: Any) -> Any:
        posterior = encoded.latent_dist
        y = self.decode(posterior.sample(generator=generator) if samples else posterior.mode(), *decoding).sample
        return Reconstruction(y, moments=posterior.parameters) if return_dict else (y,)

    def _encoded(self, moments: Tensor, return_dict: bool) -> Any:
        posterior = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def _accepted(self, x: Tensor) -> Tensor:
        """As in diffusers, sides that the factor does not divide are rounded, where the model can."""
        _shapes.check_tensor(x, "pixels")
        _shapes.check_axes(self.arch, tuple(x.shape), self.pixel_channels, "pixels")
        multiple, factor = self._side_multiple(), self.arch.spatial_factor
        if x.shape[-2] % multiple or x.shape[-1] % multiple or x.shape[-2] < factor or x.shape[-1] < factor:
            raise ShapeError(
                f"Height and width must be at least {factor} and multiples of {multiple}, not {tuple(x.shape[-2:])}."
            )
        return x

    def _without_surplus_frames(self, x: Tensor) -> Tensor:
        """As in diffusers, frames that do not fill a latent frame are dropped, but not in silence."""
        frames = x.shape[2] if x.ndim == 5 else 1
        usable = self.arch.timing.previous_safe(frames)
        if usable < frames and not torch.compiler.is_compiling():
            message = (
                f"Only the first {usable} of {frames} frames are encoded. Give 1 + {self.temporal_factor}k frames."
            )
            warnings.warn(message, stacklevel=2)
        return x if usable == frames else x[:, :, :usable]

    def _with_valid_frames(self, x: Tensor) -> Tensor:
        if x.ndim == 5 and not self.arch.timing.is_safe(x.shape[2]):
            raise ShapeError(f"A clip must have 1 + {self.temporal_factor}k frames, not {x.shape[2]}.")
        return x

    def _sliced(self, direction: Direction, x: Tensor, *arguments: Any, **how: Any) -> Tensor:
        """The pass over `x`, one sample at a time if slicing is on.

        Args:
            arguments: Those of `_encode` or `_decode` after the input. A tensor has one entry for each sample.
            how: Keywords of `_whole`. diffusers' signatures of `_encode` and `_decode` have no place for them.
        """
        slices, parts = x.split(1) if self.use_slicing else [x], []
        how = self._as_one_of(len(slices), how)
        for index, one in enumerate(slices):
            own: Any = [a[index : index + 1] if self.use_slicing and isinstance(a, Tensor) else a for a in arguments]
            with in_part(index, len(slices)):
                if how:
                    y = self._run(direction, one, **self._how_of(direction, *own), **how)
                else:
                    y = self._encode(one, *own) if direction == "encode" else self._decode(one, *own)
            parts.append(y if isinstance(y, Tensor) else y[0])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _how_of(self, direction: Direction, *arguments: Any) -> dict[str, Any]:
        """The arguments of `_encode` or `_decode` after the input, as keywords of `_whole`."""
        return {}

    def _as_one_of(self, passes: int, how: dict[str, Any]) -> dict[str, Any]:
        """`how` for one of the slices, tiles or windows of a call. They share its budget, so none keeps activations."""
        if passes == 1 or self._max_memory is None:
            return how
        return how | {"saved_activation_limit": 0}

    def _run(self, direction: Direction, x: Tensor, **how: Any) -> Tensor:
        tiling = self.use_tiling and any(n > most for n, most in zip(x.shape[-2:], self._thresholds(direction)))
        return (self._tiled if tiling else self._whole)(direction, x, **how)

    def _whole(
        self,
        direction: Direction,
        x: Tensor,
        window: Any = None,
        saved_activation_limit: float = math.inf,
        **extras: Any,
    ) -> Tensor:
        options = Options(self._max_memory, window=window, saved_activation_limit=saved_activation_limit)
        return self._pass(direction, x, self._padded_shape(direction, x), options, extras=Extras(**extras))

    def _padded_shape(self, direction: Direction, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape)

    def _tiled(self, direction: Direction, x: Tensor, clamp: bool = True, **how: Any) -> Tensor:
        factor, encoding = self.arch.spatial_factor, direction == "encode"
        # DC-AE pads its tiles. Models that fold their maps cannot take a tile with a part of a latent pixel.
        whole_latents = self._side_multiple() > 1 and self.arch.variational
        down, across = (grid.repaired(direction, factor, whole_latents) for grid in self._grids(direction))

        def run(tile: Tensor, tile_count: int) -> Tensor:
            if encoding and not self.arch.variational:
                tile = torch.nn.functional.pad(tile, (0, -tile.shape[-1] % factor, 0, -tile.shape[-2] % factor))
            return self._whole(direction, tile, clamp=False, **self._as_one_of(tile_count, how))

        y = tiled(run, x, down, across, factor if encoding else 1, self._thinnest_tile(direction))
        if encoding:
            return y[..., : x.shape[-2] // factor, : x.shape[-1] // factor]
        return y.clamp(-1, 1) if clamp and self.arch.clamps else y

    def _thinnest_tile(self, direction: Direction) -> int:
        return 1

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


class Images(Adapter):
    def tiled_encode(self, x: Tensor, return_dict: bool = True) -> Any:
        return self._encoded(super().tiled_encode(x), return_dict)


def decoded(y: Tensor, return_dict: bool) -> Any:
    return DecoderOutput(sample=y) if return_dict else (y,)
