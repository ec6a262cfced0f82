"""Replaces a loaded pipeline's autoencoder."""

from typing import Any, TypeVar

import diffusers
import torch

from .._errors import UsageError
from .._ops.ordinary import has_hooks
from . import _classes
from ._adapter import Adapter

Pipeline = TypeVar("Pipeline")
_SWITCHES = ("use_slicing", "use_tiling", "tile_", "num_latent_frames_batch_size", "num_sample_frames_batch_size")


def swap(pipe: Pipeline) -> Pipeline:
    """Put our class in place of `pipe.vae`, and return the pipeline.

    The weights are shared, not copied. Device, dtype, mode, slicing, tiling and checkpointing stay as they were.

    Raises:
        UsageError: We have no such autoencoder, or it carries something that would be lost. Nothing is changed.
    """
    owner: Any = pipe
    old = getattr(pipe, "vae", None)
    if not isinstance(old, torch.nn.Module):
        raise UsageError(f"{type(pipe).__name__} has no vae to swap.")
    if not isinstance(old, Adapter):
        owner.vae = _twin(old)
    return pipe


def _twin(old: Any) -> Adapter:
    name = type(old).__name__
    kind = getattr(_classes, name, None)
    if kind is None or type(old) is not getattr(diffusers, name, None):
        raise UsageError(f"vaezoo has no swap-in for {name}. The pipeline is unchanged.")
    if (
        any(has_hooks(module) or "forward" in vars(module) for module in old.modules())
        or {"encode", "decode"} & vars(old).keys()
    ):
        raise UsageError(
            f"This {name} is hooked or patched, as by offloading, layerwise casting or compiling. Swap first, and "
            "switch those on afterwards. The pipeline is unchanged."
        )
    keys = kind._arch_kind.keys()
    with torch.device("meta"):
        new = kind(**{key: old.config[key] for key in keys if key in old.config})
    new.register_to_config(**old.config)
    # Fused projections are copies of to_q, to_k and to_v.
    state = {
        key: value
        for key, value in old.state_dict(keep_vars=True).items()
        if not (".attentions." in key and ".to_qkv." in key and key not in new.state_dict())
    }
    if state.keys() != new.state_dict().keys():
        raise UsageError(f"This {name} has adapters or other changed layers. Swap first. The pipeline is unchanged.")
    for key, tensor in state.items():
        path, _, leaf = key.rpartition(".")
        layer, theirs = new.get_submodule(path), old.get_submodule(path)
        setattr(layer, leaf, tensor)
        if hasattr(theirs, "padding_mode"):
            layer.padding_mode = theirs.padding_mode
    if hasattr(new, "set_attn_processor"):
        new.set_attn_processor(old.attn_processors)
    for key, value in vars(old).items():
        if key.startswith(_SWITCHES):
            setattr(new, key, value)
    return new.set_checkpointing(old.is_gradient_checkpointing).train(old.training)
