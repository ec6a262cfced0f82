"""`save`."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._arch import Arch
from ._atomic import replacing
from ._autoencoder import Autoencoder
from ._checkpoints import folders, mapping, metadata, tensorfile
from ._checkpoints.checkpoint import check, dtype_for, skeleton
from ._checkpoints.recognize import unwrapped
from ._checkpoints.settings import inferred
from ._errors import CheckpointError, UsageError, WriteError
from ._families.family import Family, arch_of, families
from ._families.shapes import Config, Shapes
from ._loading import floating_dtype
from ._registry import RECORDS

_SAFETENSORS = (".safetensors", ".sft")


def save(
    model: nn.Module, path: str | os.PathLike[str], layout: str = "diffusers", *, dtype: torch.dtype | None = None
) -> None:
    """Write a model. An older one at `path` stays whole until the new one is.

    Args:
        model: An `Autoencoder`, perhaps inside DDP or `torch.compile`.
        path: A folder for the diffusers layout, or one file for any. A `.safetensors` file also carries the config
            and the latent statistics. `.pt`, `.pth`, `.bin` and `.ckpt` hold the tensors alone, so a model with a
            setting that its shapes do not show is refused.
        layout: "diffusers"; "comfyui" for whichever ComfyUI reads for this family; or one of the family's own, such as
            "ldm" or "wan".
        dtype: Store the weights in this. The model itself is not changed.
    """
    inner = (
        next((m for m in model.modules() if isinstance(m, Autoencoder)), None) if isinstance(model, nn.Module) else None
    )
    if inner is None:
        raise UsageError(f"save takes a vaezoo model, not {type(model).__name__}.")
    path, family = Path(os.path.expanduser(path)), families()[inner.arch.family]
    if layout not in (choices := dict.fromkeys(["diffusers", "comfyui", *family.layouts])):
        raise CheckpointError(f"The {family.name} family has no layout {layout!r}. It has: {', '.join(choices)}.")
    single = path.suffix.lower() in folders.EXTENSIONS
    if single and path.suffix.lower() not in folders.WRITTEN_EXTENSIONS:
        raise CheckpointError(f"{path}: vaezoo reads {path.suffix} files, but writes none. Name it .safetensors.")
    if path.exists() and path.is_dir() == single:
        raise WriteError(
            f"{path}: is a {'folder' if single else 'file'}, where a {'file' if single else 'folder'} is to go."
        )
    if layout != "diffusers" and not single:
        raise CheckpointError(f"{path}: the {layout} layout is one file. End its name with .safetensors.")
    weights, arch = _weights(inner, None if dtype is None else floating_dtype(dtype))
    config, extras = arch.to_config(), dict[str, Tensor]()
    if layout == "comfyui":
        layout, extras = _for_comfyui(family, arch, weights, inner)
        if path.suffix.lower() not in _SAFETENSORS and family.metadata(arch, layout):
            raise CheckpointError(f"{path}: ComfyUI needs this model's description, which only .safetensors holds.")
    if single and path.suffix.lower() not in _SAFETENSORS and (lost := _not_shown_by_shapes(family, arch, weights, {})):
        raise CheckpointError(
            f"{path}: a {path.suffix} file holds the tensors alone, and would lose {lost}. Name it .safetensors."
        )
    if layout != "diffusers":
        passed_on = {name: tensor.to(dtype or tensor.dtype) for name, tensor in inner._passed_on.items()}
        renamed = mapping.to_theirs(weights, family.layouts[layout](weights, arch))
        weights = renamed | family.padding(weights, arch) | passed_on | extras
    if not single:
        _write_folder(path, weights, config)
        return
    with replacing(path) as temporary:
        if path.suffix.lower() in _SAFETENSORS:
            tensorfile.write(temporary, weights, metadata.encode(config, layout) | family.metadata(arch, layout))
        else:
            dense = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
            write_pickle(temporary, {"state_dict": dense} if layout in ("ldm", "sat") else dense)


def _not_shown_by_shapes(family: Family, arch: Arch, weights: dict[str, Tensor], described: Config) -> str:
    """In words, the settings that a reader gets wrong if it has only the weights and what is `described`."""
    try:
        read = inferred(family, weights, family.archs[0].unknown_statistics | described)
        if not described and Shapes(weights).has("decoder"):
            family.refuse_guessing(read, described)
    except CheckpointError:
        return "settings that its shapes do not show"
    full = inferred(family, weights, arch.to_config())
    return ", ".join(f"{key}={getattr(full, key)!r:.60}" for key in full.differences(read))


def _for_comfyui(
    family: Family, arch: Arch, weights: dict[str, Tensor], model: Autoencoder
) -> tuple[str, dict[str, Tensor]]:
    """The layout that ComfyUI reads, and the tensors that it needs beside the weights. What it misreads is refused."""
    if family.comfyui is None:
        raise CheckpointError(f"ComfyUI has no autoencoder of the {family.name} family.")
    if (layout := family.comfyui(arch)) is None:
        raise CheckpointError(f"ComfyUI has no {arch.config_class} like this one.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What the description loses is refused below.
        description = family.metadata(arch, layout)
    if description:
        if lost := _not_shown_by_shapes(family, arch, weights, family.config_in_metadata(description, weights) or {}):
            raise CheckpointError(f"ComfyUI's description of a model cannot hold {lost}.")
    else:
        published = [arch_of(record.config) for record in RECORDS.values() if record.card]
        siblings = [other for other in published if other.config_class == arch.config_class]
        if keys := min([arch.differences(other) for other in siblings], key=len):
            raise CheckpointError(
                f"ComfyUI builds only the published networks of the {family.name} family, and the nearest of them has "
                f"another {', '.join(keys)}."
            )
    if model._comfyui_settings and model._comfyui_settings.keys() == set(family.comfyui_settings):
        return layout, model._comfyui_settings
    return layout, family.comfyui_extras(weights, arch, model._candidates)


def _weights(model: Autoencoder, dtype: torch.dtype | None) -> tuple[dict[str, Tensor], Arch]:
    """With the architecture that describes them, which is not the config's if a layer was replaced by a wider one."""
    state: dict[str, Any] = {unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    arch = arch_of(model._config() | model._without_assumed_statistics())
    try:
        check(state, skeleton(arch, state).state_dict())
    except CheckpointError as error:
        try:
            arch = inferred(families()[arch.family], state, arch.to_config())
            check(state, skeleton(arch, state).state_dict())
        except CheckpointError:
            raise CheckpointError(
                f"The model {error}. No config describes it. Merge or remove any adapters before saving."
            ) from None
    if any(tensor.is_meta for tensor in state.values()):
        raise CheckpointError("The model has weights on the meta device, and so no values to save.")
    state = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in state.items()}
    return {name: t.to(dtype_for(arch, name, t, dtype)) for name, t in state.items()}, arch


def _write_folder(folder: Path, weights: dict[str, Tensor], config: dict[str, Any]) -> None:
    if config.get("scaling_factor", config.get("latents_mean", 0)) is None:
        message = f"{folder}: the latent statistics are unknown, and pipelines need them. Load the model with like=."
        warnings.warn(message, stacklevel=3)
    _finish_folder(folder)
    with replacing(folder / f"{folders.STEM}.safetensors") as temporary:
        tensorfile.write(temporary, weights, metadata.encode(config, "diffusers"))
        with replacing(folder / folders.NEXT_CONFIG) as settings:
            settings.write_text(json.dumps(config, indent=2) + "\n")
    _finish_folder(folder)


def _finish_folder(folder: Path) -> None:
    """The last steps of a save, whether of this one or of one that was killed."""
    if (staged := folders.unfinished_config(folder)) is None:
        return
    # diffusers would prefer the shards of an older model.
    (folder / f"{folders.STEM}.safetensors.index.json").unlink(missing_ok=True)
    os.replace(staged, folder / folders.CONFIG)


def write_pickle(path: Path, content: Any) -> None:
    try:
        with open(path, "wb") as file:
            torch.save(content, file)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error.__context__ or error).partition("\n")[0]) from error
