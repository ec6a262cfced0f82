"""The posterior, and the statistics that take latents to and from what a diffusion model sees."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ._errors import ShapeError, UsageError
from ._kernels.enclosing_checkpoint import as_in_forward_pass
from ._kernels.tensors import at_least_fp32, is_eager, is_traced

LOGVAR_RANGE = (-30.0, 20.0)


# A named tuple is the one container that DDP, FSDP, accelerate and torch.export all look inside.
class Posterior(NamedTuple):
    """A diagonal Gaussian over raw latents, with the fields `mean` and `logvar`. It is a pytree."""

    mean: Tensor
    logvar: Tensor

    @property
    def std(self) -> Tensor:
        """The standard deviation."""
        return torch.exp(0.5 * self.logvar)

    def mode(self) -> Tensor:
        """The most likely latents: the mean."""
        return self.mean

    def sample(self, generator: torch.Generator | Sequence[torch.Generator] | None = None) -> Tensor:
        """Draw latents, from one generator or one per sample. A CPU generator works on any device."""
        return self.mean + self.std * standard_normal(self.mean, generator)

    def kl(self) -> Tensor:
        """The KL divergence from the standard normal, of shape (B,), summed in float32 or wider."""
        mean, logvar = at_least_fp32(self.mean), at_least_fp32(self.logvar)
        return 0.5 * (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1)


class PointPosterior(Posterior):
    """The posterior of a deterministic encoder. `logvar` is the floor of its range."""

    __slots__ = ()

    @property
    def std(self) -> Tensor:
        return torch.zeros_like(self.mean)

    def sample(self, generator: torch.Generator | Sequence[torch.Generator] | None = None) -> Tensor:
        return self.mean

    def kl(self) -> Tensor:
        # Tied to the mean, so that `kl().backward()` works in every family.
        return at_least_fp32(self.mean.flatten(1)[:, :0]).sum(1)


def posterior_of(moments: Tensor, variational: bool) -> Posterior:
    """Wrap an encoder's output, which nobody else may hold."""
    if not variational:
        return PointPosterior(moments, torch.full_like(moments, LOGVAR_RANGE[0]))
    mean, logvar = moments.chunk(2, dim=1)
    in_place = not (moments.requires_grad or torch.compiler.is_compiling())
    return Posterior(mean, logvar.clamp_(*LOGVAR_RANGE) if in_place else logvar.clamp(*LOGVAR_RANGE))


def unpacked(tokens: Tensor, channels: int, grid: Sequence[int]) -> Tensor:
    """(B, tokens, values) as (B, channels, *grid). A token holds one position, or a square of them."""
    side = math.isqrt(tokens.shape[2] // channels)
    *frames, height, width = grid
    if (
        tokens.shape[2] != channels * side**2
        or tokens.shape[1] * side**2 != math.prod(grid)
        or height % side
        or width % side
    ):
        raise ShapeError(
            f"Packed latents of the shape {tuple(tokens.shape)} do not fit that size, whose latents are "
            f"{(channels, *grid)}."
        )
    z = rearrange(tokens, "b (t h w) (c i j) -> b c t (h i) (w j)", h=height // side, w=width // side, i=side, j=side)
    return z if frames else z.squeeze(2)


def require_generators(generator: object) -> None:
    several = generator if isinstance(generator, Sequence) and generator else [generator]
    if generator is not None and not all(isinstance(one, torch.Generator) for one in several):
        raise UsageError(
            f"generator must be a torch.Generator or a list of them, not {generator!r:.60}. For a seed, pass "
            "torch.Generator().manual_seed(seed)."
        )


def standard_normal(like: Tensor, generator: torch.Generator | Sequence[torch.Generator] | None) -> Tensor:
    if generator is None:
        return torch.randn(like.shape, dtype=like.dtype, device=like.device)
    if isinstance(generator, torch.Generator):
        return _drawn_from(generator, like)
    require_generators(generator)
    if len(generator) != like.shape[0]:
        raise ShapeError(f"Got {len(generator)} generators for a batch of {like.shape[0]}.")
    return torch.cat([standard_normal(like[:1], one) for one in generator])


def _drawn_from(generator: torch.Generator, like: Tensor) -> Tensor:
    """A caller's checkpoint rewinds only torch's own generators, so its second run gets the first one's values."""

    def draw() -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=generator.device).to(like.device)

    return draw() if is_traced() else as_in_forward_pass("noise", draw)


def unrounded(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `Module.to` does to a tensor, without the rounding to half precision. For statistics that are buffers."""

    def converted(values: Tensor) -> Tensor:
        result = convert(values)
        return values.to(result.device) if result.is_floating_point() and result.itemsize < 4 else result

    return converted


@dataclass(frozen=True)
class Statistics:
    """normalised = (packed − mean) · scale / std, where `packed` has each patch × patch block in its channels."""

    mean: Sequence[float] | Tensor = (0.0,)
    std: Sequence[float] | Tensor = (1.0,)
    scale: float = 1.0
    patch: tuple[int, int] = (1, 1)

    def normalize(self, z: Tensor) -> Tensor:
        i, j = self.patch
        if z.shape[-2] % i or z.shape[-1] % j:
            raise ShapeError(
                f"These latents are packed in {i}×{j} patches, which do not divide {z.shape[-2]}×{z.shape[-1]}. "
                "Encode an image whose latent sides are even."
            )
        packed = rearrange(z, "b c ... (h i) (w j) -> b (c i j) ... h w", i=i, j=j)
        mean, std = self._per_channel(packed)
        return ((at_least_fp32(packed) - mean) * self.scale / std).to(z.dtype)

    def denormalize(self, z: Tensor) -> Tensor:
        mean, std = self._per_channel(z)
        packed = (at_least_fp32(z) * std / self.scale + mean).to(z.dtype)
        return rearrange(packed, "b (c i j) ... h w -> b c ... (h i) (w j)", i=self.patch[0], j=self.patch[1])

    def _per_channel(self, z: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.float64 if z.dtype == torch.float64 else torch.float32
        shape = (-1,) + (1,) * (z.ndim - 2)
        mean, std = (on_device(values, dtype, z) for values in (self.mean, self.std))
        return mean.reshape(shape), std.reshape(shape)


def on_device(values: Sequence[float] | Tensor, dtype: torch.dtype, beside: Tensor) -> Tensor:
    """Constants as a tensor on the device of `beside`."""
    if is_eager(beside) and not isinstance(values, Tensor):
        return _on_device(tuple(values), dtype, beside.device)
    return torch.as_tensor(values, dtype=dtype, device=beside.device)


@functools.lru_cache(64)
def _on_device(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy to a GPU waits for it, and cannot be captured in a CUDA graph. So it is made once."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
