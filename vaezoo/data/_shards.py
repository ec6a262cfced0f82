"""`pack` and `unpack`: latent files as WebDataset shards."""

import io
import itertools
import json
import os
import random
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm

from .._atomic import replacing, sweep
from .._run.budgets import parse_bytes
from ._dataset import LatentDataset
from ._items import description_of, item_of
from ._latent_files import LatentFile

VERSION = 1


def pack(
    latents: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    shard_size: int | str = "1GB",
    shuffle: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Write a folder of latent files as `latents-000000.tar` and so on, in place of any that `output` has.

    Returns them.

    Each sample has `safetensors` (the latent file as it is), `txt` (its caption) and `json` (its sizes and source).

    Args:
        latents: What `encode` wrote.
        output: A folder.
        shard_size: A shard ends before its latent files would exceed this.
        shuffle: Mix the items, in a fixed order, so that each shard has some of every subfolder.
        progress: Show a bar.
    """
    limit, folder = parse_bytes(shard_size, "shard_size"), Path(output).expanduser()
    paths = LatentDataset(latents, normalize=False).paths
    if shuffle:
        random.Random(0).shuffle(paths)
    groups, size = [list[Path]()], 0
    for path in paths:
        if (size := size + path.stat().st_size) > limit and groups[-1]:
            groups, size = [*groups, []], path.stat().st_size
        groups[-1].append(path)
    shards, keys = [folder / f"latents-{i:06}.tar" for i in range(len(groups))], itertools.count()
    sweep(folder)
    with tqdm(total=len(paths), unit="item", disable=not progress) as bar:
        for shard, group in zip(shards, groups):
            with replacing(shard) as temporary, tarfile.open(temporary, "w") as archive:
                for path in group:
                    _add(archive, f"{next(keys):09}", path)
                    bar.update()
    for stale in set(folder.glob("latents-" + "[0-9]" * 6 + ".tar")) - set(shards):
        stale.unlink()
    return shards


def unpack(record: Mapping[str, Any], *, sample: bool = True, normalize: bool = True) -> dict[str, Any]:
    """One sample of a shard, as the item that `LatentDataset` gives with `details=True`.

    Pass it to WebDataset's `map`.
    """
    file = LatentFile(f"{record.get('__url__')}, sample {record.get('__key__')}", bytearray(record["safetensors"]))
    return item_of(file, sample, normalize)


def _add(archive: tarfile.TarFile, key: str, path: Path) -> None:
    content = bytearray(path.read_bytes())
    file = LatentFile(path, content)
    file.tensors()  # A damaged file is named now, and not in the middle of training.
    about = description_of(file.header, flipped=False) | {"shape": file.shape, "statistics": file.header.statistics}
    about["shard_format"] = VERSION
    for ending, data in (
        ("safetensors", content),
        ("txt", file.header.caption.encode()),
        ("json", json.dumps(about).encode()),
    ):
        member = tarfile.TarInfo(f"{key}.{ending}")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
