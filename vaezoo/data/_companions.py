"""The files that trainers keep with an item, and that are no items themselves: captions, masks and control images."""

import os
import re
from pathlib import Path

CAPTION_ENDINGS = (".txt", ".TXT", ".caption", ".CAPTION")
IS_MASK = "is the mask of a picture"
IS_CONDITION = "is the conditioning image of a picture"
IS_THUMBNAIL = "is a thumbnail"
PICTURE_REASONS = (IS_MASK, IS_CONDITION, IS_THUMBNAIL)
_MASK_LABEL = "-masklabel"
_BY_LABEL = {_MASK_LABEL: IS_MASK, "-condlabel": IS_CONDITION}
"""OneTrainer keeps these beside a.png, as a-masklabel.png and a-condlabel.png."""
_BY_FOLDER = {"_controls": IS_CONDITION, "@eaDir": IS_THUMBNAIL}
"""ai-toolkit's control images, and the thumbnails of a Synology drive."""
_DERIVED = re.compile(r"(.+)(?:\.(?:mask|depth|canny|control|inpaint|pose|line|normal)|[_-](?:mask|depth|canny))", re.I)
"""The stem of a picture such as a.depth.jpg or a_mask.png. Its group is the stem of the item."""


def caption_files(path: Path) -> list[Path]:
    """Where the caption of a.png may be, in order of preference: a.txt, a.caption, a.png.txt and so on."""
    replaced = [path.with_suffix(ending) for ending in CAPTION_ENDINGS]
    return [*replaced, path.with_name(f"{path.name}.txt")]


def mask_of(path: Path) -> Path | None:
    files = (path.with_name(path.stem + _MASK_LABEL + ending) for ending in (".png", ".PNG"))
    return next((file for file in files if os.path.lexists(file)), None)


def reason_for_picture(path: Path, name: str, stems: set[Path]) -> str | None:
    """Why a picture belongs to another item. `name` is its path within the input, `stems` are those of all media."""
    for folder in name.split("/")[:-1]:
        if folder in _BY_FOLDER:
            return _BY_FOLDER[folder]
    for label, reason in _BY_LABEL.items():
        if path.stem.lower().endswith(label):
            return reason
    match = _DERIVED.fullmatch(path.stem)
    if match is None or path.parent / match[1] not in stems:
        return None
    has_caption = any(file.is_file() for file in caption_files(path))  # Then it is an item, such as face_mask.png.
    if has_caption:
        return None
    return IS_MASK if path.stem.lower().endswith("mask") else IS_CONDITION
