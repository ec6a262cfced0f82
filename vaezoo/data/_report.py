"""What became of each file."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

_NOTES = {
    "padded": "padded with copies of the last frame. --trim cuts clips instead",
    "enlarged": "enlarged to fill a bucket",
    "replaced": "had latents of another input, model or settings, which were replaced",
    "restored": "renamed or brought back, without encoding",
    "uncaptioned": "without a caption, while others have one",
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
    """Sources whose latents of another input, model or settings were written over, with `force`."""
    recaptioned: list[Path] = field(default_factory=list)
    """Skipped sources whose latent files got a changed caption."""
    restored: list[Path] = field(default_factory=list)
    """Skipped sources whose latents were stored under another name, or had been set aside."""
    uncaptioned: list[Path] = field(default_factory=list)
    """Sources without a caption, if others have one."""
    set_aside: dict[Path, str] = field(default_factory=dict)
    """The sources whose items this run took out of service, with the reason. The items are kept in `.set-aside`."""

    def __str__(self) -> str:
        return summary(counts_of(self))


def counts_of(report: Report) -> collections.Counter[str]:
    """By field, and by each reason for ignoring a file or setting an item aside. Those of several processes add up."""
    counts = collections.Counter({name: len(paths) for name, paths in vars(report).items()})
    counts.update(f"ignored: {reason}" for reason in report.ignored.values())
    counts.update(f"set aside: {reason}" for reason in report.set_aside.values())
    return +counts


def summary(counts: Mapping[str, int]) -> str:
    outcomes = ("written", "skipped", "failed", *["ignored"] * ("ignored" in counts))
    lines = [", ".join(f"{counts.get(name, 0)} {name}" for name in outcomes)]
    lines += [f"  {count} {name}" for name, count in sorted(counts.items()) if ": " in name]
    return "\n".join(lines + [f"  {counts[name]} {note}" for name, note in _NOTES.items() if name in counts])
