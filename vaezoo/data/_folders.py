"""Walks a tree of folders in a fixed order, each once, however many links lead to it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ._latent_files import SUFFIX

Subfolders = Iterable[tuple[str, bool]]
"""The name of each, and whether it is a link."""


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def walk(root: Path, visit: Callable[[Path], Subfolders]) -> list[Path]:
    """Call `visit` on `root` and on all that it gives.

    Returns the links that lead to a folder that was visited already.

    Links are followed last, so that a new link never renames what is there.
    """
    seen, repeats, folders, links = set[str](), list[Path](), [root], list[Path]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := os.path.realpath(folder)) in seen:
            repeats.append(folder)
            continue
        seen.add(real)
        for name, is_link in sorted(visit(folder)):
            (links if is_link else folders).append(folder / name)
    return repeats


def order(path: Path) -> tuple[tuple[str, ...], str]:
    """A folder's files by name, and then its subfolders."""
    return path.parent.parts, path.name


def latent_files_below(root: Path) -> list[Path]:
    """By their names alone, so damaged files are among them. Empty if there is no such folder."""
    files = list[Path]()

    def visit(folder: Path) -> Subfolders:
        entries = [entry for entry in os.scandir(folder) if not is_hidden(entry.name)] if folder.is_dir() else []
        files.extend(folder / entry.name for entry in entries if entry.name.endswith(SUFFIX) and not entry.is_dir())
        return [(entry.name, entry.is_symlink()) for entry in entries if entry.is_dir()]

    walk(root, visit)
    return sorted(files, key=order)
