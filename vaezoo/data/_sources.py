"""Finds the pictures and clips in what the caller names, and says why each other file is passed over."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._errors import MediaError, NotFoundError, UsageError
from ._folders import is_hidden, order, walk
from ._images import lacks_plug_in
from ._media import IMAGES, PLUG_INS, VIDEOS

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
MEDIA = IMAGES | VIDEOS | PLUG_INS.keys()
MAX_CAPTION_BYTES = 1 << 20


class Sources(NamedTuple):
    root: Path
    """What the files' names are relative to."""
    files: list[Path]
    ignored: dict[Path, str]

    def name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root)).as_posix()


def find(source: Source, output: Path | None = None) -> Sources:
    """A folder, a file, or a list of either. What lies in the subfolder `output` of a folder is the caller's own."""
    single = isinstance(source, str | os.PathLike)
    try:
        paths = list(dict.fromkeys(Path(path).expanduser() for path in ([source] if single else source)))  # type: ignore[arg-type,union-attr]
    except TypeError:
        raise UsageError(f"Expected a folder, a file or a list of paths, not {source!r:.80}.") from None
    if not paths or (single and not paths[0].exists()):
        raise NotFoundError(f"{paths[0]}: there is no such folder or file." if paths else "The list of paths is empty.")
    files, ignored = list[Path](), dict[Path, str]()
    for path in paths:
        files += _below(path, output, ignored) if path.is_dir() else [path]
    places = [path if path.is_dir() else path.parent for path in paths]
    root = places[0] if single else Path(os.path.commonpath([os.path.abspath(place) for place in places]))
    media = [path for path in files if path.suffix.lower() in MEDIA]
    if not media:
        raise NotFoundError(f"{paths[0] if single else 'The list'}: holds no images or videos.")
    captions = {path.with_suffix("") for path in media}
    for path in (path for path in files if path.suffix.lower() not in MEDIA):
        is_caption = path.suffix in (".txt", ".TXT") and path.with_suffix("") in captions
        ignored[path] = (
            "is the caption of a picture or a clip"
            if is_caption
            else f"is no picture or clip ({path.suffix.lower() or 'no ending'})"
        )
    linked = {path: os.path.realpath(path) for path in media if path.is_symlink()}
    real = {os.path.realpath(path) for path in media if path not in linked} if linked else set()
    ignored |= {path: "is a link to another file of the input" for path, target in linked.items() if target in real}
    ignored |= {path: problem for path in media if (problem := lacks_plug_in(path.suffix.lower()))}
    return Sources(root, [path for path in dict.fromkeys(media) if path not in ignored], ignored)


def caption_of(path: Path) -> str:
    """The text of the .txt file beside a picture or a clip. Empty if there is none."""
    for file in (path.with_suffix(".txt"), path.with_suffix(".TXT")):
        if not file.is_file():
            continue
        if file.stat().st_size > MAX_CAPTION_BYTES:
            raise MediaError(f"its caption {file.name} is larger than the limit of {MAX_CAPTION_BYTES >> 20} MiB")
        try:
            if "\0" not in (text := file.read_text("utf-8-sig")):
                return text.strip()
        except UnicodeDecodeError:
            pass
        raise MediaError(f"its caption {file.name} is not UTF-8 text. Save it as UTF-8")
    return ""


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
