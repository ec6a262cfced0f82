"""Distances between pictures in the features of a trained network.

Each takes two (N, 3, H, W) in [-1, 1], and gives (N,).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import NotFoundError, UsageError, naming_missing_extras
from .._kernels.tensors import to_frames
from ..data._media import as_rgb

Distance = Callable[[Tensor, Tensor], Tensor]
DINO = "facebook/dinov2-small"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Frozen(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network.eval().requires_grad_(False)

    def train(self, mode: bool = True) -> "_Frozen":
        return self


class Dino(_Frozen):
    """One minus the cosine between DINOv2's features of each patch, as the mean over every third layer."""

    def __init__(self) -> None:
        with naming_missing_extras():
            import transformers
        try:
            super().__init__(transformers.AutoModel.from_pretrained(DINO))
        except OSError as error:
            cause = str(error).partition("\n")[0][:200]
            raise NotFoundError(f"{DINO} cannot be loaded ({cause}). --perceptual none does without it.") from error

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        distances = [(x - y).square().sum(-1).mean(-1) / 2 for x, y in zip(self._features(a), self._features(b))]
        return torch.stack(distances).mean(0)

    def _features(self, x: Tensor) -> list[Tensor]:
        patch = self.network.config.patch_size
        x = F.interpolate(x, [math.ceil(side / patch) * patch for side in x.shape[2:]], mode="bilinear")
        mean, std = (x.new_tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        layers = self.network(pixel_values=((x + 1) / 2 - mean) / std, output_hidden_states=True).hidden_states
        return [F.normalize(tokens[:, 1:].float(), dim=-1) for tokens in layers[3::3]]


class Lpips(_Frozen):
    """LPIPS on VGG, through its authors' package."""

    def __init__(self) -> None:
        with naming_missing_extras():
            import lpips
        try:
            super().__init__(lpips.LPIPS(net="vgg", verbose=False))
        except OSError as error:
            raise NotFoundError(
                f"The VGG weights of LPIPS cannot be downloaded ({error}). Try --perceptual dino."
            ) from error

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if min(a.shape[2:]) < 16:  # VGG halves the sides four times.
            a, b = (F.interpolate(x, [max(side, 16) for side in x.shape[2:]], mode="bilinear") for x in (a, b))
        return self.network(a, b).flatten()


def distance_named(choice: str | Distance | None) -> Distance | None:
    if choice is None or callable(choice):
        return choice
    if choice not in ("dino", "lpips", "none"):
        raise UsageError(
            f"perceptual must be 'dino', 'lpips', 'none' or a function of two batches, not {choice!r:.40}."
        )
    return None if choice == "none" else Dino() if choice == "dino" else Lpips()


def mean_distance(distance: Distance, a: Tensor, b: Tensor) -> Tensor:
    """For batches of pictures or clips with 1, 3 or 4 channels. Each frame counts as a picture."""
    pictures = (as_rgb((to_frames(x) if x.ndim == 5 else x).transpose(0, 1)).transpose(0, 1) for x in (a, b))
    return distance(*pictures).float().mean()
