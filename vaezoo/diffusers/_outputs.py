"""The result of `forward`: diffusers' `DecoderOutput`, which here also carries the posterior."""

from typing import Any

from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from torch import Tensor

from .._kernels.torch_private import forget_pytree_rule, pytree
from .._latents import posterior_of


class Reconstruction(DecoderOutput):
    """Its keys, length and tuple are those of a `DecoderOutput`. The encoder's raw output rides along."""

    def __init__(self, sample: Any, commit_loss: Tensor | None = None, moments: Tensor | None = None) -> None:
        if isinstance(sample, dict):
            sample, moments = sample["sample"], sample.get("moments")
        super().__init__(sample, commit_loss)
        object.__setattr__(self, "moments", moments)

    @property
    def latent_dist(self) -> Any:
        """The posterior, as `encode` gives it."""
        return DiagonalGaussianDistribution(self.moments)

    @property
    def posterior(self) -> Any:
        return self.latent_dist

    def items(self) -> Any:
        # accelerate rebuilds a result from its items, to cast or move it, and the posterior must survive that.
        return {"sample": self.sample, "moments": self.moments}.items()

    def __reduce__(self) -> Any:
        return type(self), (self.sample, None, self.moments)


class PointReconstruction(Reconstruction):
    """Of DC-AE, whose `encode` gives `latent` and no `latent_dist`."""

    @property
    def latent(self) -> Tensor:
        return self.moments

    @property
    def latent_dist(self) -> Any:
        raise AttributeError("latent_dist")

    @property
    def posterior(self) -> Any:
        return posterior_of(self.moments, variational=False)


def _register(kind: type[Reconstruction]) -> None:
    """Replace the pytree rule that diffusers gives every output class, which sees only the keys."""
    forget_pytree_rule(kind)
    pytree.register_pytree_node(
        kind,
        lambda result: ([result.sample, result.moments], None),
        lambda leaves, _: kind(dict(zip(("sample", "moments"), leaves))),
        serialized_type_name=f"vaezoo.diffusers.{kind.__name__}",
    )


_register(Reconstruction)
_register(PointReconstruction)
