"""Finds an autoencoder's files in a folder, on disk or on the hub."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import CheckpointError, NotFoundError
from .._families.family import is_config_class
from . import metadata
from .files import blaming, open_file, read_json, shards_of

STEM = "diffusion_pytorch_model"
COMPONENTS = ("vae", "diffusion_decoder")
"""What pipelines call their autoencoders."""
CONFIG = "config.json"
NEXT_CONFIG = ".config.next.json"
"""`save` writes this, then replaces the weights, and then renames this to `CONFIG`."""
WRITTEN_EXTENSIONS = (".safetensors", ".sft", ".pt", ".pth", ".bin", ".ckpt")
EXTENSIONS = (*WRITTEN_EXTENSIONS, ".gguf")

Fetch = Callable[[str], Path | None]
"""A file by its name within the folder, or None if there is none."""


class Found(NamedTuple):
    weights: Path
    config: Path | None


def weight_names(variant: str | None) -> list[str]:
    tag = f".{variant}" if variant else ""
    forms = [
        (f"{STEM}{tag}.{e}", f"{STEM}.{e}.index{tag}.json", f"{STEM}{tag}.{e}.index.json")
        for e in ("safetensors", "bin")
    ]
    return list(dict.fromkeys(name for names in forms for name in names))


def find(fetch: Fetch, subfolder: str, variants: Sequence[str | None], needs_config: bool) -> Found | None:
    """The diffusers layout. The config is looked at first, so that no other kind of model is downloaded."""
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    config = fetch(prefix + CONFIG)
    if config is None and needs_config:
        return None
    kind = read_json(config).get("_class_name", "Autoencoder") if config else "Autoencoder"
    if not str(kind).startswith("Autoencoder") and not is_config_class(kind):
        with blaming(config):
            raise CheckpointError(f"is the config of {kind!r:.80}, which is no supported autoencoder")
    for name in (name for variant in variants for name in weight_names(variant)):
        if weights := fetch(prefix + name):
            for shard in shards_of(weights) if name.endswith(".json") else ():
                fetch(prefix + shard)
            return Found(weights, config)
    return None


def find_on_disk(path: Path, subfolder: str | None, variant: str | None) -> Found:
    found = _find_on_disk(path, subfolder, variant)
    ours = found.weights.name == f"{STEM}.safetensors"
    return found._replace(config=unfinished_config(found.weights.parent) or found.config) if ours else found


def files_of_model(path: Path) -> list[Path]:
    """All that loading `path` reads. Empty if it is not on disk."""
    if not path.exists():
        return []
    try:
        weights, config = find_on_disk(path, None, None)
        shards = [weights.parent / name for name in shards_of(weights)] if weights.suffix == ".json" else []
    except CheckpointError:  # It may be a config alone. Otherwise, loading it says what is wrong.
        return [path]
    return [file for file in (weights, config, *shards) if file is not None]


def unfinished_config(folder: Path) -> Path | None:
    """The config of the folder's weights, if a `save` was killed after it had replaced those and before it replaced
    that.
    """
    staged, weights = folder / NEXT_CONFIG, folder / f"{STEM}.safetensors"
    if not (staged.is_file() and weights.is_file()):
        return None
    return staged if metadata.decode(open_file(weights).metadata) == read_json(staged) else None


def _find_on_disk(path: Path, subfolder: str | None, variant: str | None) -> Found:
    if not path.is_dir():
        if path.name == CONFIG and path.is_file():
            return find_on_disk(path.parent, "", variant)
        beside = path.with_name(CONFIG)
        return Found(path, beside if path.name.startswith(STEM) and beside.is_file() else None)
    if subfolder is None:
        subfolder = next((name for name in COMPONENTS if (path / name).is_dir()), "")
    folder = path / subfolder
    if not folder.is_dir():
        raise NotFoundError(f"{folder}: there is no such folder.")
    files = {file.name.lower(): file for file in sorted(folder.iterdir()) if not file.name.startswith(".")}
    present = [part for name in files if name.startswith(STEM) and "-of-" not in name for part in name.split(".")[1:]]
    variants = [variant] if variant else [None, *dict.fromkeys(present)]
    if found := find(lambda name: files.get(name.lower()), "", variants, needs_config=False):
        return found
    others: list[Path] = []
    for endings in (".index.json", WRITTEN_EXTENSIONS, EXTENSIONS):  # Beside another file, a GGUF is mostly a denoiser.
        others = others or [file for name, file in files.items() if name.endswith(endings) and file.is_file()]
    if len(others) == 1 and not variant:
        return Found(others[0], files.get(CONFIG))
    if variant or not others:
        raise NotFoundError(
            f"{folder}: holds no autoencoder weights{f' of the variant {variant!r}' if variant else ''}."
        )
    raise CheckpointError(f"{folder}: holds several checkpoints ({', '.join(f.name for f in others[:5])}). Name one.")
