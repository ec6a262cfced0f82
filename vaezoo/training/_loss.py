"""The loss of an autoencoder."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autoencoder import Autoencoder
from .._errors import UsageError
from ._discriminator import Discriminator
from ._perceptual import Distance, distance_named, mean_distance
from ._scores import check_pair

MOST_BALANCE = 1e4
"""The largest factor on the adversarial term, for a discriminator that gives next to no gradient."""


class Loss(nn.Module):
    """Pixel error, plus a perceptual distance, the posterior's KL divergence and an adversarial term.

    One backward pass gives the autoencoder its gradients, and `discriminator` those of its hinge loss. Give the
    discriminator an optimiser of its own.

    Args:
        perceptual: "dino", "lpips", "none", or any function of two (N, 3, H, W) batches in [-1, 1] that gives
            distances.
        adversarial: The adversarial term's gradient at the decoder's last layer is scaled to this share of that of the
            pixel and perceptual terms. With 0 there is no discriminator.
        perceptual_weight: On the perceptual distance.
        pixel: "l1" or "l2".
        kl_weight: On the KL divergence, against the pixel error summed over a sample.
        channels: Of the pictures, for the discriminator.

    Attributes:
        discriminator: A module, or None.
        terms: The last call's terms by name, without weights or gradients, for logging.
    """

    def __init__(
        self,
        perceptual: str | Distance | None = "dino",
        adversarial: float = 0.0,
        *,
        perceptual_weight: float = 0.1,
        pixel: str = "l1",
        kl_weight: float = 1e-6,
        channels: int = 3,
    ) -> None:
        super().__init__()
        if pixel not in ("l1", "l2"):
            raise UsageError(f"pixel must be 'l1' or 'l2', not {pixel!r:.40}.")
        if not all(0 <= weight < math.inf for weight in (adversarial, perceptual_weight, kl_weight)):
            raise UsageError("The adversarial, perceptual and KL weights must be finite, and at least 0.")
        self.pixel, self.adversarial = pixel, adversarial
        self.perceptual_weight, self.kl_weight = perceptual_weight, kl_weight
        self.discriminator = Discriminator(channels) if adversarial else None
        self.perceptual, self.terms = distance_named(perceptual), dict[str, Tensor]()

    def forward(
        self,
        reconstruction: Tensor,
        target: Tensor,
        posterior: Any = None,
        *,
        model: nn.Module | None = None,
        adversarial: bool = True,
    ) -> Tensor:
        """The autoencoder's loss, as one number.

        Args:
            reconstruction: Pictures or clips, best from a call with `clamp=False`.
            target: What they should be.
            posterior: For the KL term.
            model: The autoencoder, whose last layer the adversarial term is balanced at. Without it, that is done at
                the pixels, which is cheaper.
            adversarial: False leaves the discriminator out, as in the first steps of a run.
        """
        check_pair(reconstruction, target)
        y, x = reconstruction.float(), target.float()
        terms = {"pixel": (F.l1_loss if self.pixel == "l1" else F.mse_loss)(y, x)}
        loss = terms["pixel"]
        if self.perceptual is not None:
            terms["perceptual"] = mean_distance(self.perceptual, y, x)
            loss = loss + self.perceptual_weight * terms["perceptual"]
        if self.discriminator is not None and adversarial:
            constants = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
            terms["adversarial"] = -torch.func.functional_call(self.discriminator, constants, (y,)).mean()
            real, made = self.discriminator(torch.cat([x, y]).detach()).chunk(2)
            terms["discriminator"] = hinge = (F.relu(1 - real).mean() + F.relu(1 + made).mean()) / 2
            terms["balance"] = _balance(loss, terms["adversarial"], _last_weights(model) or [y])
            loss = loss + self.adversarial * terms["balance"] * terms["adversarial"] + (hinge - hinge.detach())
        if posterior is not None:
            terms["kl"] = posterior.kl().mean() / x[0].numel()
            loss = loss + self.kl_weight * terms["kl"]
        self.terms = {name: term.detach() for name, term in terms.items()}
        return loss


def _last_weights(model: nn.Module | None) -> list[Tensor]:
    """The trainable kernels of the decoder's last layer."""
    vae = None if model is None else next((m for m in model.modules() if isinstance(m, Autoencoder)), None)
    last = None if vae is None else vae._end_layers("decode")[1]
    return [] if last is None else [weight for weight in last.parameters() if weight.requires_grad and weight.ndim > 1]


def _balance(wanted: Tensor, adversarial: Tensor, at: list[Tensor]) -> Tensor:
    """The factor that gives `adversarial` a gradient as large as that of `wanted`."""
    if not wanted.requires_grad:
        return wanted.new_ones(())
    ours, theirs = (
        nn.utils.get_total_norm(torch.autograd.grad(term, at, retain_graph=True)) for term in (wanted, adversarial)
    )
    return (ours / (theirs + 1e-8)).clamp_max(MOST_BALANCE)
