"""`pack` and `unpack`: latent files as WebDataset shards."""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import tarfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm

from .._atomic import naming_write_errors, replacing
from .._errors import CheckpointError
from .._overwriting import check_outputs, location_id
from .._run.options import parse_bytes
from . import _latent_files
from ._dataset import LatentDataset
from ._folders import latent_files_below
from ._items import description_of, item_of
from ._latent_files import Header, LatentFile
from ._store import SET_ASIDE, version_id

VERSION = 2
_STAGING = ".vaezoo-pack-"


def pack(
    latents: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    shard_size: int | str = "1GB",
    shuffle: bool = False,
    force: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Write a folder of latent files as `latents-000000.tar` and so on, and return those.

    They replace earlier shards of the same latents, once all of them are written.

    Each sample has `safetensors` (the latent file), `txt` (its caption) and `json` (its sizes and source).

    Args:
        latents: What `encode` wrote.
        output: A folder.
        shard_size: A shard ends before its latent files would exceed this.
        shuffle: Mix the items, in a fixed order, so that each shard has some of every subfolder.
        force: Replace the shards of other latents too.
        progress: Show a bar.
    """
    limit, folder = parse_bytes(shard_size, "shard_size"), Path(output).expanduser()
    source = Path(latents).expanduser()
    paths, source_id = list(LatentDataset(source, normalize=False).paths), location_id(source)
    old = sorted(folder.glob("latents-" + "[0-9]" * 6 + ".tar"))
    objections = {} if force else _objections(old, source, paths)
    check_outputs(old, objection=objections.get, force=force)
    if shuffle:
        random.Random(0).shuffle(paths)
    groups, size = [list[Path]()], 0
    for path in paths:
        if (size := size + path.stat().st_size) > limit and groups[-1]:
            groups, size = [*groups, []], path.stat().st_size
        groups[-1].append(path)
    shards, keys = [folder / f"latents-{i:06}.tar" for i in range(len(groups))], itertools.count()
    with _staging(folder) as staging, tqdm(total=len(paths), unit="item", disable=not progress) as bar:
        for shard, group in zip(shards, groups):
            with replacing(staging / shard.name) as temporary, tarfile.open(temporary, "w") as archive:
                for path in group:
                    _add(archive, f"{next(keys):09}", path, source_id)
                    bar.update()
        _exchange(old, shards, staging)
    return shards


def unpack(record: Mapping[str, Any], *, sample: bool = True, normalize: bool = True) -> dict[str, Any]:
    """One sample of a shard, as the item that `LatentDataset` gives with `details=True`.

    Pass it to WebDataset's `map`.
    """
    file = LatentFile(f"{record.get('__url__')}, sample {record.get('__key__')}", bytearray(record["safetensors"]))
    return item_of(file, sample, normalize)


def _objections(shards: list[Path], source: Path, paths: list[Path]) -> dict[Path, str]:
    """Shards are an earlier result if `source` still has all their items, or has some and is where they came from."""
    if not shards:
        return {}
    aside = (file for folder in (source / SET_ASIDE).glob("*") for file in latent_files_below(folder))
    stored = set[tuple[str, int]]()
    for path in itertools.chain(paths, aside):
        with contextlib.suppress(CheckpointError):
            stored.add(_identity(LatentFile(path).header))
    source_id, objections, from_source, any_stored = location_id(source), dict[Path, str](), set[Path](), False
    for shard in shards:
        try:
            items = list(_items_in(shard))
        except (tarfile.TarError, OSError, ValueError, LookupError):
            items = []
        any_stored |= any(identity in stored for identity, _ in items)
        if not items:
            objections[shard] = "is damaged, or no shard of `vaezoo pack`"
        elif any(identity not in stored for identity, _ in items):
            objections[shard] = f"holds latents that {source} does not"
            if all(packed_from == source_id for _, packed_from in items):
                from_source.add(shard)
    return {shard: reason for shard, reason in objections.items() if not (any_stored and shard in from_source)}


def _identity(header: Header) -> tuple[str, int]:
    return version_id(header), header.start


def _items_in(shard: Path) -> Iterator[tuple[tuple[str, int], str | None]]:
    """Each item's identity, and the `location_id` of the folder that it was packed from."""
    with tarfile.open(shard) as archive:
        members = {member.name: member for member in archive if member.isfile()}
        for key in dict.fromkeys(name.partition(".")[0] for name in members):
            latents: Any = archive.extractfile(members[f"{key}.safetensors"])
            about: Any = archive.extractfile(members[f"{key}.json"])
            yield _identity(LatentFile(shard, latents.read()).header), json.load(about).get("latents_id")


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A hidden folder for the new shards. Those of killed runs are removed."""
    for remains in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(remains, ignore_errors=True)
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    try:
        with naming_write_errors(folder):
            staging.mkdir(parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _exchange(old: list[Path], new: list[Path], staging: Path) -> None:
    """Renames only, which are undone if one fails.

    The first shard leaves first and arrives last. So a kill in between leaves a set that no reader takes for whole.
    """
    moves = [(shard, staging / f"old-{shard.name}") for shard in old]
    moves += [(staging / shard.name, shard) for shard in reversed(new)]
    begun = list[tuple[Path, Path]]()
    try:
        for move in moves:
            begun.append(move)
            os.rename(*move)
    except BaseException:
        for origin, target in reversed(begun):
            if not os.path.lexists(origin) and os.path.lexists(target):
                os.rename(target, origin)
        raise


def _add(archive: tarfile.TarFile, key: str, path: Path, source_id: str) -> None:
    content = bytearray(path.read_bytes())
    file = LatentFile(path, content)
    tensors = file.tensors()  # A damaged file is named now, and not in the middle of training.
    if file.version < 3:  # Such a file may hold a path of this machine.
        _latent_files.write_to(rewritten := io.BytesIO(), file.header, tensors)
        content = bytearray(rewritten.getbuffer())
    about = description_of(file.header, flipped=False) | {"shape": file.shape, "statistics": file.header.statistics}
    about |= {"shard_format": VERSION, "latents_id": source_id}
    for ending, data in (
        ("safetensors", content),
        ("txt", file.header.caption.encode()),
        ("json", json.dumps(about).encode()),
    ):
        member = tarfile.TarInfo(f"{key}.{ending}")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
