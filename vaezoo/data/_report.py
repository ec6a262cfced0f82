"""What became of each file."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_NOTES = {
    "padded": "padded with copies of the last frame. --trim cuts clips instead",
    "enlarged": "enlarged to fill a bucket",
    "replaced": "had latents of another model or other settings, which were replaced",
    "recaptioned": "had the caption updated, without encoding",
}


@dataclass
class Report:
    """Every file of the input is in one of the first four. Printing it gives the counts."""

    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Their latents were up to date."""
    failed: dict[Path, str] = field(default_factory=dict)
    """With the cause."""
    ignored: dict[Path, str] = field(default_factory=dict)
    """With the reason, such as being a caption, a hidden file or too short a clip."""
    padded: list[Path] = field(default_factory=list)
    """Clips whose last frame was repeated up to a valid length."""
    enlarged: list[Path] = field(default_factory=list)
    """Sources that were smaller than their bucket."""
    replaced: list[Path] = field(default_factory=list)
    """Sources whose latents of another model or other settings were written over."""
    recaptioned: list[Path] = field(default_factory=list)
    """Skipped sources whose latent files got a changed caption."""

    def __str__(self) -> str:
        return summary(counts_of(self))


def counts_of(report: Report) -> collections.Counter[str]:
    """By field, and by each reason for ignoring a file. Those of several processes add up."""
    counts = collections.Counter({name: len(paths) for name, paths in vars(report).items()})
    return counts + collections.Counter(f"ignored: {reason}" for reason in report.ignored.values())


def summary(counts: Mapping[str, int]) -> str:
    outcomes = ("written", "skipped", "failed", *["ignored"] * ("ignored" in counts))
    lines = [", ".join(f"{counts.get(name, 0)} {name}" for name in outcomes)]
    lines += [f"  {count} {name}" for name, count in sorted(counts.items()) if name.startswith("ignored: ")]
    return "\n".join(lines + [f"  {counts[name]} {note}" for name, note in _NOTES.items() if name in counts])
