"""`from_single_file`, through our own loader: any layout, and no config from the network."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from .._checkpoints.checkpoint import STATISTICS
from .._errors import CheckpointError, UsageError
from .._families import arch_of
from .._loading import HUB_OPTIONS, load
from .._registry import RECORDS

_LINK = re.compile(r"https://(?:huggingface\.co|hf\.co)/([^/]+/[^/]+)/(?:(?:blob|resolve)/([^/]+)/)?([^?]+).*")
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "disable_mmap", "use_safetensors")
_USUAL = ("sd15-vae", "flux1-vae", "cogvideox-5b-vae")


def from_single_file(cls: Any, pretrained_model_link_or_path_or_dict: Any, **kwargs: Any) -> Any:
    """Load one file, hub link or state dict.

    Beside diffusers' `torch_dtype`, `device`, `config`, `subfolder`, hub options and config keys, this takes `like=`,
    as `vaezoo.load` does.
    """
    source = pretrained_model_link_or_path_or_dict
    hub = {key: value for key in HUB_OPTIONS if (value := kwargs.pop(key, None)) is not None}
    if link := isinstance(source, str) and _LINK.fullmatch(source):
        source, hub = f"{link[1]}/{link[3]}", {"revision": link[2]} | hub
    config, subfolder = kwargs.pop("config", None) or {}, kwargs.pop("subfolder", None)
    if not isinstance(config, Mapping):
        config = cls.load_config(config, subfolder=subfolder, **{k: v for k, v in hub.items() if k != "revision"})
    dtype, alias = kwargs.pop("torch_dtype", None), kwargs.pop("dtype", None)
    device, like, keys = kwargs.pop("device", None), kwargs.pop("like", None), cls._arch_kind.keys()
    if unknown := [key for key, value in kwargs.items() if key not in (*keys, *_WITHOUT_EFFECT) and value is not None]:
        raise UsageError(f"{cls.__name__}.from_single_file has no argument {unknown[0]!r}.")
    overrides = {**config, **{key: value for key, value in kwargs.items() if key in keys}}
    core = load(source, device=device, dtype=dtype or alias, like=like, config=overrides, **hub)

    found = core.arch.to_config() | {"input_channels": core.arch.channels[0]}
    if core.arch.statistics() is None and core.arch.unknown_statistics:
        found |= _assumed_statistics(core._candidates, cls._arch_kind)
    with torch.device("meta"):
        vae = cls(**{key: found[key] for key in keys if key in found and key not in cls._arch_kind.extensions})
    for part in ("encoder", "decoder", "quant_conv", "post_quant_conv", "bn"):
        if getattr(core, part, True) is None and getattr(vae, part, None) is not None:
            setattr(vae, part, None)
    state = core.state_dict()
    if {k: v.shape for k, v in vae.state_dict().items()} != {k: v.shape for k, v in state.items()}:
        label = "The state dict" if isinstance(source, Mapping) else source
        raise CheckpointError(f"{label}: fits no {cls.__name__}. It is a kind of {core.arch.config_class}.")
    vae.load_state_dict(state, assign=True)
    return vae.to(core.dtype).eval() if "bn.running_mean" in state else vae.eval()


def _assumed_statistics(candidates: tuple[str, ...], kind: Any) -> dict[str, Any]:
    """Pipelines need some. As in diffusers they are guessed, but not in silence."""
    options = {name: arch_of(RECORDS[name].config) for name in candidates}
    name = next((name for name in (*_USUAL, *candidates) if name in options), None)
    config = (options[name] if name else kind()).to_config()
    if len({repr(arch.statistics()) for arch in options.values()}) != 1:
        warnings.warn(
            f"Shapes do not tell this autoencoder's latent statistics; those of {name or 'the defaults'} are assumed. "
            f"To choose, pass config= or like= ({', '.join(candidates) or 'a name from vaezoo.list_models()'}).",
            stacklevel=3,
        )
    return {key: value for key, value in config.items() if key in STATISTICS}
