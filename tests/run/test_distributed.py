"""Real processes: gloo on CPUs, and NCCL where there are enough GPUs. The assertions are in ranks.py."""

import pytest

from tests.processes import python
from tests.zoo import FAMILIES, small

UNTILED = [kind for kind in FAMILIES if not small(kind).arch.tiled]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenarios", "kinds", "processes"),
    [
        ("ddp fsdp", " ".join(FAMILIES), 2),
        ("budgets", "kl wan", 2),
        ("together accelerate", "wan", 2),
        ("rows", " ".join([*UNTILED, "wan22"]), 3),
    ],
)
def test_ranks_agree_with_one_process(scenarios, kinds, processes):
    output = python("-m", "tests.ranks", scenarios, kinds, processes=processes).stdout
    for scenario in scenarios.split():
        assert output.count(f"{scenario} passed") == processes
