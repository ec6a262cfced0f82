"""`from_single_file`, through our own loader: any layout, and no config from the network."""

import re
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from .._checkpoints.files import blaming
from .._errors import CheckpointError, NotFoundError, UsageError
from .._loading import HUB_OPTIONS, floating_dtype, open_checkpoint, usable_device
from ._native import from_native

_LINK = re.compile(r"https://(?:huggingface\.co|hf\.co)/([^/]+/[^/]+)/(?:(?:blob|resolve)/([^/]+)/)?([^?]+).*")
_WITHOUT_EFFECT = ("low_cpu_mem_usage", "disable_mmap", "use_safetensors")


def from_single_file(cls: Any, pretrained_model_link_or_path_or_dict: Any, **kwargs: Any) -> Any:
    """Load one file, hub link or state dict.

    Beside diffusers' `torch_dtype`, `device`, `device_map`, `config`, `original_config`, `config_revision`,
    `subfolder`, hub options and config keys, this takes `like=`, as `vaezoo.load` does.
    """
    source, keys = pretrained_model_link_or_path_or_dict, cls._arch_kind.keys()
    hub = {key: value for key in (*HUB_OPTIONS, "proxies") if (value := kwargs.pop(key, None)) is not None}
    if link := isinstance(source, str) and _LINK.fullmatch(source):
        source, hub = f"{link[1]}/{link[3]}", {"revision": link[2]} | hub
    config, subfolder, revision = (kwargs.pop(key, None) for key in ("config", "subfolder", "config_revision"))
    if config and not isinstance(config, Mapping):
        config = cls.load_config(config, subfolder=subfolder, **(hub | {"revision": revision}))
    scale, sizes = _training_config(kwargs.pop("original_config", None))
    dtype, alias, device, device_map, like = (
        kwargs.pop(k, None) for k in ("torch_dtype", "dtype", "device", "device_map", "like")
    )
    if unknown := [key for key, value in kwargs.items() if key not in (*keys, *_WITHOUT_EFFECT) and value is not None]:
        raise UsageError(f"{cls.__name__}.from_single_file has no argument {unknown[0]!r}.")
    overrides = {**scale, **(config or {}), **{key: value for key, value in kwargs.items() if key in keys}}
    dtype, place = dtype or alias, usable_device(device or _only_device(device_map))
    precision = None if dtype == "auto" else floating_dtype(dtype)

    label, checkpoint = open_checkpoint(source, like, overrides, None, None, hub)
    with blaming(label):
        found = checkpoint.model.arch.to_config()
        if wrong := [key for key, value in sizes.items() if found.get(key) != value]:
            raise CheckpointError(f"has {wrong[0]} {found.get(wrong[0])}, but original_config says {sizes[wrong[0]]}")
        vae = from_native(checkpoint.load(place, precision), cls)
    if isinstance(device_map, Mapping) and set(device_map) != {""}:
        import accelerate

        return accelerate.dispatch_model(vae, dict(device_map))
    return vae


def _only_device(device_map: Any) -> Any:
    """An autoencoder is small, so "auto" and its like mean the first accelerator."""
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.accelerator.current_accelerator(check_available=True)
    return device_map.get("") if isinstance(device_map, Mapping) else device_map


def _training_config(source: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """From the YAML of a latent-diffusion run: its scale, and the sizes that the weights must have."""
    if source is None:
        return {}, {}
    try:
        online = isinstance(source, str) and source.startswith(("https://", "http://"))
        if not isinstance(source, Mapping):
            with urllib.request.urlopen(source, timeout=30) if online else Path(source).open("rb") as file:
                source = yaml.safe_load(file)
        run = source["model"]["params"]
        network = run["first_stage_config"]["params"]["ddconfig"] if "first_stage_config" in run else run["ddconfig"]
        sizes = {
            "block_out_channels": tuple(network["ch"] * multiple for multiple in network["ch_mult"]),
            "layers_per_block": network["num_res_blocks"],
            "latent_channels": network["z_channels"],
        }
        return {"scaling_factor": float(run["scale_factor"])} if "scale_factor" in run else {}, sizes
    except OSError as error:
        raise NotFoundError(f"original_config cannot be read: {error}") from error
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"original_config is not the YAML of a latent-diffusion run ({error!r:.120}).") from error
