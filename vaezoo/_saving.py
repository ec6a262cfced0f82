"""`save`."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._atomic import replacing, sweep
from ._autoencoder import Autoencoder
from ._checkpoints import folders, mapping, metadata, tensorfile
from ._checkpoints.checkpoint import check, skeleton
from ._checkpoints.layouts import LAYOUTS
from ._checkpoints.recognize import unwrapped
from ._errors import CheckpointError, UsageError, WriteError

_SAFETENSORS = (".safetensors", ".sft")


def save(model: nn.Module, path: str | os.PathLike[str], layout: str = "diffusers") -> None:
    """Write a model. An older one at `path` stays whole until the new one is.

    Args:
        model: An `Autoencoder`, perhaps inside DDP or `torch.compile`.
        path: A folder for the diffusers layout, or one file for any. A `.safetensors` file also carries the config
            and the latent statistics. `.pt`, `.pth`, `.bin` and `.ckpt` hold the tensors alone.
        layout: "diffusers", or the family's own: "ldm" or "bfl", "wan", "sat", "efficientvit".
    """
    inner = (
        next((m for m in model.modules() if isinstance(m, Autoencoder)), None) if isinstance(model, nn.Module) else None
    )
    if inner is None:
        raise UsageError(f"save takes a vaezoo model, not {type(model).__name__}.")
    path, own = Path(os.path.expanduser(path)), LAYOUTS[inner.arch.family]
    if layout != "diffusers" and layout not in own:
        choices = ", ".join(["diffusers", *own])
        raise CheckpointError(f"The {inner.arch.family} family has no layout {layout!r}. It has: {choices}.")
    single = path.suffix.lower() in folders.EXTENSIONS
    if path.exists() and path.is_dir() == single:
        raise WriteError(
            f"{path}: is a {'folder' if single else 'file'}, where a {'file' if single else 'folder'} is to go."
        )
    if layout != "diffusers" and not single:
        raise CheckpointError(f"{path}: the {layout} layout is one file. End its name with .safetensors.")
    weights, config = _weights(inner), inner._config()
    if layout != "diffusers":
        weights = mapping.to_theirs(weights, own[layout](weights, inner.arch))
    sweep(path.parent if single else path)
    if not single:
        _write_folder(path, weights, config)
        return
    with replacing(path) as temporary:
        if path.suffix.lower() in _SAFETENSORS:
            tensorfile.write(temporary, weights, metadata.encode(config, layout))
        else:
            _write_pickle(temporary, weights, nested=layout in ("ldm", "sat"))


def _weights(model: Autoencoder) -> dict[str, Tensor]:
    state: dict[str, Any] = {unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    try:
        check(state, skeleton(model.arch, state).state_dict())
    except CheckpointError as error:
        raise CheckpointError(f"The model {error}. Merge or remove adapters before saving.") from None
    if any(tensor.is_meta for tensor in state.values()):
        raise CheckpointError("The model has weights on the meta device, and so no values to save.")
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state.items()}


def _write_folder(folder: Path, weights: dict[str, Tensor], config: dict[str, Any]) -> None:
    if config.get("scaling_factor", config.get("latents_mean", 0)) is None:
        message = f"{folder}: the latent statistics are unknown, and pipelines need them. Load the model with like=."
        warnings.warn(message, stacklevel=3)
    # Both files are on disk before either replaces its predecessor.
    with replacing(folder / folders.CONFIG) as settings:
        settings.write_text(json.dumps(config, indent=2) + "\n")
        with replacing(folder / f"{folders.STEM}.safetensors") as temporary:
            tensorfile.write(temporary, weights, metadata.encode(config, "diffusers"))
    # diffusers would prefer the shards of an older model.
    (folder / f"{folders.STEM}.safetensors.index.json").unlink(missing_ok=True)


def _write_pickle(path: Path, weights: dict[str, Tensor], nested: bool) -> None:
    dense = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    try:
        with open(path, "wb") as file:
            torch.save({"state_dict": dense} if nested else dense, file)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error.__context__ or error).partition("\n")[0]) from error
