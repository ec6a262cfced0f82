"""One of diffusers' models beside its swap-in."""

import diffusers

import vaezoo.diffusers as ours
from tests.entries import ENTRIES
from tests.zoo import FAMILIES, IN_DIFFUSERS, latents, on, oracle, small
from vaezoo._registry import RECORDS
from vaezoo.diffusers._deriving import their_class

CURRENT = not diffusers.__version__.startswith("0.3")
"""Older versions lack some arguments and config keys, and offload by groups only with an accelerator."""


def present(*wanted):
    """Those that this version of diffusers has."""
    return [kind for kind in wanted if their_class(RECORDS[ENTRIES[kind].name].config["_class_name"])]


def kinds(*wanted):
    return on(*present(*wanted))


every_model, every_family = kinds(*IN_DIFFUSERS), kinds(*FAMILIES)


def stock(kind, **overrides):
    return oracle(small(kind, **overrides))


def pair(kind, **overrides):
    theirs = stock(kind, **overrides)
    mine = getattr(ours, type(theirs).__name__).from_config(theirs.config).eval()
    mine.load_state_dict(theirs.state_dict())
    return mine, theirs


def encoded(vae, x):
    result = vae.encode(x)
    return result.latent_dist.parameters if hasattr(result, "latent_dist") else result[0]


def timestep_for(vae, x):
    """What follows the input in a call of LTX-Video, which has no default for it."""
    return [x.new_full((len(x),), 0.05)] * vae.config.get("timestep_conditioning", False)


def decoded(vae, z):
    return vae.decode(z, *timestep_for(vae, z)).sample


def short_latents(vae, **sizes):
    """Two latent frames, or the fewest that diffusers decodes."""
    return latents(vae, max(2, ENTRIES[vae.arch.family].fewest_latent_frames_in_diffusers), **sizes)
