"""What the commands print."""

import sys
from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)


def printable(text: object) -> str:
    """A file's name need not be valid text."""
    encoding = sys.stdout.encoding or "utf-8"
    return str(text).encode(encoding, "backslashreplace").decode(encoding)


def failure(item: object, cause: str) -> str:
    return printable(f"failed: {cause}" if cause.startswith(f"{item}:") else f"failed: {item}: {cause}")


def mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:,.0f} MiB"
