"""A dry run that jumps over the middle of a tall picture counts what one that does not would."""

import pytest

from tests.entries import ENTRIES
from tests.zoo import WIDE, both_ways, input_for, on, small, smallest
from vaezoo._bands import schedule


@on("kl", "cogvideox", "wan", "dc", *(kind for kind in WIDE if ENTRIES[kind].cache_growth), "seedvr")
@both_ways
@pytest.mark.quick_cases("encode-kl")
def test_jumping_changes_no_estimate_and_saves_most_of_the_work(kind, direction, monkeypatch):
    found, bands = [], []
    compute = schedule.Schedule._compute
    monkeypatch.setattr(schedule.Schedule, "_compute", lambda *args: bands.append(None) or compute(*args))
    for periods in (schedule.MIN_PERIODS, 10**9):
        monkeypatch.setattr(schedule, "MIN_PERIODS", periods)
        vae = small(kind, **WIDE[kind])
        shape = (
            *input_for(vae, direction, 1, batch=1, latent=(1, 1)).shape[:-2],
            *(n * (4 if direction == "encode" else 1) for n in (403, 200)),
        )
        bands.clear()
        found.append((vae.estimate_memory(direction, shape), smallest(vae, direction, shape), len(bands)))
    assert found[0][:2] == pytest.approx(found[1][:2], rel=1e-3)
    assert found[0][2] < found[1][2] / 2
