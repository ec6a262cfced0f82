"""`load`, `inspect` and `create`."""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ._arch import Arch
from ._autoencoder import Autoencoder
from ._checkpoints import files, folders, hub
from ._checkpoints.checkpoint import Checkpoint
from ._checkpoints.settings import Claims
from ._errors import NotFoundError, UsageError
from ._families.family import arch_of
from ._kernels.devices import best_device
from ._registry import DATA, RECORDS, Record, record_of, suggestion

Source = str | os.PathLike[str] | Mapping[str, Any]
Config = str | os.PathLike[str] | Mapping[str, Any] | None
BOTH_HALVES = ("encoder", "decoder")
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


@dataclass(frozen=True)
class CheckpointInfo:
    """What `inspect` finds."""

    family: str
    """As `vaezoo list` shows it, such as "kl" or "wan"."""
    layout: str
    dtype: torch.dtype
    """That of most weights."""
    parameters: int
    size_bytes: int
    """Of the autoencoder's tensors as stored."""
    latent_channels: int
    spatial_factor: int
    temporal_factor: int
    parts: tuple[str, ...]
    """"encoder", "decoder" or both."""
    has_statistics: bool
    """Whether `normalize` will work."""
    candidates: tuple[str, ...]
    """The published models that it could be."""
    config: dict[str, Any]
    """As diffusers would have it."""


def load(
    source: Source,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    like: str | None = None,
    config: Config = None,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    ema: bool = False,
) -> Autoencoder:
    """Load a model, in eval mode.

    Args:
        source: A name from `list_models`, a hub repo, "owner/repo/file", a file or folder in any layout, or a state
            dict. A path that exists comes first.
        device: The CPU by default.
        dtype: float32 by default. "auto" keeps each weight as it is stored.
        like: The published model whose latent statistics, and other settings that shapes do not show, apply.
        config: Keys of a diffusers config, or the path of one, to override what the checkpoint says.
        subfolder: Where the autoencoder is within a repo or folder. By default "vae" and then the top are tried.
        variant: Such as "fp16". A variant that is the only one is found by itself.
        revision: A branch, tag or commit on the hub.
        token: For gated and private repos. The stored login is the default.
        cache_dir: Instead of the usual hub cache.
        local_files_only: Use the cache, and no network.
        force_download: Download even what is cached.
        ema: Take the averaged weights of a training checkpoint.

    Raises:
        CheckpointError: With the file and the cause.
    """
    place = usable_device(device)
    precision = None if dtype == "auto" else floating_dtype(dtype)
    online = dict(zip(HUB_OPTIONS, (revision, token, cache_dir, local_files_only, force_download)))
    label, checkpoint = open_checkpoint(source, like, config, subfolder, variant, online, ema)
    with files.blaming(label):
        return checkpoint.load(place, precision)


def inspect(
    source: Source,
    *,
    like: str | None = None,
    config: Config = None,
    subfolder: str | None = None,
    variant: str | None = None,
    **hub_options: Any,
) -> CheckpointInfo:
    """Check a checkpoint and describe it without reading its weights. The arguments are those of `load`."""
    if unknown := sorted(set(hub_options) - set(HUB_OPTIONS)):
        raise UsageError(f"inspect has no argument {unknown[0]!r}.")
    checkpoint = open_checkpoint(source, like, config, subfolder, variant, hub_options)[1]
    model, elements = checkpoint.model, collections.Counter[torch.dtype]()
    for tensor in checkpoint.tensors.values():
        elements[tensor.dtype] += tensor.numel()
    return CheckpointInfo(
        family=model.arch.family,
        layout=str(checkpoint.layout),
        dtype=elements.most_common(1)[0][0],
        parameters=sum(p.numel() for p in model.parameters()),
        size_bytes=sum(n * dtype.itemsize for dtype, n in elements.items()),
        latent_channels=model.latent_channels,
        spatial_factor=model.spatial_factor,
        temporal_factor=model.temporal_factor,
        parts=tuple(half for half in BOTH_HALVES if getattr(model, half) is not None),
        has_statistics=model._statistics() is not None,
        candidates=checkpoint.candidates,
        config=model.arch.to_config(),
    )


def create(
    name: str, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None, **overrides: Any
) -> Autoencoder:
    """A model with fresh random weights, in training mode.

    Args:
        name: A name from `list_models`.
        device: torch's default device by default.
        dtype: torch's default dtype by default.
        **overrides: Keys of the model's diffusers config, such as `base_dim=16`.
    """
    config = dict(record_of(name).config)
    known = type(arch_of(config)).keys()
    if unknown := sorted(set(overrides) - set(known)):
        raise UsageError(f"{name} has no config key {unknown[0]!r}. Its keys are: {', '.join(known)}.")
    # Lists that only say "the usual block" for each stage follow a new number of stages.
    if isinstance(widths := overrides.get("block_out_channels"), list | tuple):
        usual = arch_of(config).to_config()
        config |= {key: usual[key][:1] * len(widths) for key in ("down_block_types", "up_block_types") if key in usual}
    arch = arch_of(config | overrides)
    if arch.channels[1] != (published := arch_of(record_of(name).config)).channels[1]:  # Another latent space.
        arch = arch_of(config | published.without_statistics() | overrides)
    with torch.get_default_device() if device is None else usable_device(device):
        model = arch.build()
    for half in record_of(name).absent_halves:
        setattr(model, half, None)
    model._candidates = () if overrides else (name,)
    return model if dtype is None else model.to(floating_dtype(dtype))


def architecture_of(source: str, like: str | None) -> Arch:
    """That of a config, of a folder with one, or of anything that `load` takes."""
    path = Path(source).expanduser()
    for file in (path, path / "vae" / folders.CONFIG, path / folders.CONFIG):
        if file.suffix.lower() == ".json" and file.is_file() and "_class_name" in (config := files.read_json(file)):
            return arch_of(config)
    return open_checkpoint(source, like, None, None, None, {})[1].model.arch


def require_halves(name: str, needed: Sequence[str], present: Sequence[str]) -> None:
    for half in needed:
        if half not in present:
            raise UsageError(f"{name}: the {half} is absent from this checkpoint, and this command needs it.")


def open_checkpoint(
    source: Source,
    like: str | None,
    config: Config,
    subfolder: str | None,
    variant: str | None,
    online: dict[str, Any],
    ema: bool = False,
) -> tuple[str, Checkpoint]:
    record = None if like is None else record_of(like)
    overrides = dict(config) if isinstance(config, Mapping) else {} if config is None else _config_at(Path(config))
    if isinstance(source, Mapping):
        label, container, config, published = "The state dict", files.of_mapping(source), None, None
    else:
        found, published = _locate(source, subfolder, variant, online)
        label, config = str(found.weights), files.read_json(found.config) if found.config else None
        container = files.open_file(found.weights)
    with files.blaming(label):
        return label, Checkpoint(container, Claims(config, overrides, record, published, label), ema)


def _config_at(path: Path) -> dict[str, Any]:
    return files.read_json(path / folders.CONFIG if path.is_dir() else path)


def _locate(
    source: object, subfolder: str | None, variant: str | None, online: dict[str, Any]
) -> tuple[folders.Found, Record | None]:
    """The files, and the record that they are known to belong to."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"Expected a model's name, a hub repo, a path or a state dict, not {source!r:.80}.")
    path = Path(os.path.expanduser(source))
    if os.path.lexists(path):
        return folders.find_on_disk(path, subfolder, variant), None
    if isinstance(source, str) and (record := RECORDS.get(source)):
        if record.url is not None:
            return folders.Found(hub.download_url(record.url, online), None), record
        if record.home is not None:
            raise NotFoundError(f"{source}: is not on the hub. Download {record.home}, and load that file.")
        if record.repo is None:
            return folders.Found(DATA / f"{record.name}.safetensors", None), None
        if record.lies_beside_a_vae and subfolder is None:
            subfolder = record.subfolder
        return hub.download(record.repo, record.file, subfolder, variant, online), record
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?", source) if isinstance(source, str) else None
    if match is None or match[1].lower().endswith((*folders.EXTENSIONS, ".json")):
        hint = suggestion(source) if isinstance(source, str) and path.name == source else ""
        raise NotFoundError(f"{source}: there is no such file, folder or model.{hint}")
    repo, inside = match.groups()
    file = inside if inside and inside.lower().endswith(folders.EXTENSIONS) else None
    published = hub.known(repo, file)
    owner = repo.partition("/")[0]
    if os.path.isdir(owner) and not (published or hub.known(repo) or online.get("revision")):
        raise NotFoundError(
            f"{source}: there is no such file or folder in {owner}. For a hub repo of that name, pass revision='main' "
            "or run from another folder."
        )
    try:
        found = hub.download(repo, file, subfolder if file or not inside else inside, variant, online)
    except NotFoundError as error:
        if published:
            raise
        raise NotFoundError(f"{source}: there is no such file or folder, so the hub was tried. {error}") from error
    own_files = (None, published.file, published.original and published.original[1]) if published else ()
    return found, published if file in own_files else None


def shareable_name(source: Source) -> str:
    """What a file that may be shared calls a model. Of a path, only the last part is kept."""
    if isinstance(source, Mapping):
        return "a state dict"
    path = os.path.expanduser(source)
    return os.path.basename(os.path.abspath(path)) if os.path.lexists(path) else os.fspath(source)


def usable_device(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"The device {device!r} is not available: {str(error).splitlines()[0][:120]}") from None


def floating_dtype(dtype: object) -> torch.dtype:
    if dtype is None:
        return torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UsageError(f"dtype must be a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    return dtype


def computing_device(device: torch.device | str | None) -> torch.device:
    """For a command, which needs values. The default is the best device there is."""
    if (place := usable_device(device or best_device())).type == "meta":
        raise UsageError("The device 'meta' holds no values, so nothing can run on it.")
    return place
