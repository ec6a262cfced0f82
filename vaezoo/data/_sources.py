"""Finds the pictures and clips in what the caller names, and says why each other file is passed over."""

import fnmatch
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import NotFoundError, UsageError
from . import _companions
from ._folders import is_hidden, order, walk
from ._images import lacks_plug_in
from ._media import MEDIA

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Sources(NamedTuple):
    root: Path
    """What the files' names are relative to."""
    files: list[Path]
    ignored: dict[Path, str]
    folders: list[Path]
    """Those that the caller named. Every source below them is in `files`."""
    exclude: list[str]

    def name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()

    def is_excluded(self, path: Path) -> bool:
        return bool(self.exclude) and _is_excluded(self.name(path), self.exclude)


def find(source: Source, output: Path | None = None, exclude: Sequence[str] | str | None = None) -> Sources:
    """A folder, a file, or a list of either. What lies in the subfolder `output` of a folder is the caller's own."""
    single, patterns = isinstance(source, str | os.PathLike), _patterns(exclude)
    try:
        paths = [Path(path).expanduser() for path in ([source] if single else source)]  # type: ignore[arg-type,union-attr]
    except TypeError:
        raise UsageError(f"Expected a folder, a file or a list of paths, not {source!r:.80}.") from None
    if not paths or (single and not paths[0].exists()):
        raise NotFoundError(f"{paths[0]}: there is no such folder or file." if paths else "The list of paths is empty.")
    paths = list(dict.fromkeys(map(_without_parent_steps, paths)))
    if len(paths) > 1:  # A link in one entry's path must not lengthen the names of all.
        real_folder = functools.cache(Path.resolve)
        resolved = [real_folder(path) if path.is_dir() else real_folder(path.parent) / path.name for path in paths]
        paths = min(paths, resolved, key=_depth_below_root)
    files, ignored = list[Path](), dict[Path, str]()
    for path in paths:
        files += _below(path, output, ignored) if path.is_dir() else [path]
    root = (paths[0] if paths[0].is_dir() else paths[0].parent) if single else _common_folder(paths)
    found = Sources(root, [], ignored, [path for path in paths if path.is_dir()], patterns)
    media = [path for path in dict.fromkeys(files) if path.suffix.lower() in MEDIA]
    if not media:
        raise NotFoundError(f"{paths[0] if single else 'The list'}: holds no images or videos.")
    stems = {path.with_suffix("") for path in media}
    captioned = stems | set(media)
    for path in files:
        if found.is_excluded(path):
            ignored[path] = "is excluded"
        elif (reason := _why_no_source(path, captioned)) or (
            paths != [path] and (reason := _companions.reason_for_picture(path, found.name(path), stems))
        ):
            ignored[path] = reason
    first, real_path = dict[str, Path](), real_paths()
    for path in sorted((path for path in media if path not in ignored), key=Path.is_symlink):
        if first.setdefault(real_path(path), path) != path:
            ignored[path] = "is a link or a second path to another file of the input"
    return found._replace(files=[path for path in media if path not in ignored])


def real_paths() -> Callable[[Path], str]:
    """`os.path.realpath` for many files, with each folder resolved once."""
    folder = functools.cache(os.path.realpath)
    return lambda path: os.path.realpath(path) if os.path.islink(path) else os.path.join(folder(path.parent), path.name)


def _common_folder(paths: list[Path]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in paths]))


def _depth_below_root(paths: list[Path]) -> int:
    return max(os.path.abspath(path).count(os.sep) for path in paths) - len(_common_folder(paths).parts)


def _without_parent_steps(path: Path) -> Path:
    """Only the file system knows where `link/..` leads."""
    if ".." not in path.parts or os.path.realpath(path) == os.path.realpath(os.path.normpath(path)):
        return path
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _why_no_source(path: Path, captioned: set[Path]) -> str | None:
    """`captioned` are the paths that a caption's file may have, without its ending."""
    ending = path.suffix.lower()
    if ending in _companions.CAPTION_ENDINGS and path.with_suffix("") in captioned:
        return "is the caption of a picture or a clip"
    if ending not in MEDIA:
        return f"is no picture or clip ({ending or 'no ending'})"
    return lacks_plug_in(ending)


def _patterns(exclude: object) -> list[str]:
    patterns = [] if exclude is None else [exclude] if isinstance(exclude, str | os.PathLike) else exclude
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(p, str | os.PathLike) for p in patterns):
        raise UsageError(f"exclude takes patterns such as ['masks/*'], not {exclude!r:.60}.")
    if absolute := [pattern for pattern in patterns if os.path.isabs(pattern)]:
        raise UsageError(f"exclude takes patterns within the input, such as 'masks/*', not {absolute[0]}.")
    return [Path(pattern).as_posix().removeprefix("**/") for pattern in patterns]


def _is_excluded(name: str, patterns: list[str]) -> bool:
    """A pattern may match the file or a folder above it, at any depth."""
    parts = name.split("/")
    runs = ["/".join(parts[i:j]) for i, j in itertools.combinations(range(len(parts) + 1), 2)]
    return any(pattern in runs or fnmatch.filter(runs, pattern) for pattern in patterns)


def _below(root: Path, output: Path | None, ignored: dict[Path, str]) -> list[Path]:
    files, own = list[Path](), output and os.path.realpath(output)

    def visit(folder: Path) -> Iterator[tuple[str, bool]]:
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            ignored[folder], entries = f"is a folder that cannot be read ({error.strerror})", []
        for entry in entries:
            if is_hidden(entry.name):
                ignored[folder / entry.name] = "is hidden"
            elif not entry.is_dir():
                files.append(folder / entry.name)
            elif os.path.realpath(entry) != own:
                yield entry.name, entry.is_symlink()

    ignored |= dict.fromkeys(walk(root, visit), "is a link to another folder of the input")
    return sorted(files, key=order)
