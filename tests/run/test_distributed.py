"""Real processes: gloo on CPUs, and NCCL where there are enough GPUs. The assertions are in ranks.py."""

import pytest

from tests.processes import python
from tests.zoo import FAMILIES, small

OTHERS = " ".join(kind for kind in FAMILIES if kind not in ("kl", "wan"))
UNTILED = " ".join(kind for kind in OTHERS.split() if not small(kind).arch.tiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenarios", "kinds", "processes"),
    [
        ("ddp", "kl wan", 2),
        ("budgets", "kl wan", 2),
        ("accelerate", "wan", 2),
        ("fsdp", "kl", 2),
        ("fsdp together", "wan", 2),
        ("rows", "kl wan wan22", 3),
        ("ddp", OTHERS, 2),
        ("fsdp", OTHERS, 2),
        ("rows", UNTILED, 3),
    ],
)
def test_ranks_agree_with_one_process(scenarios, kinds, processes):
    output = python("-m", "tests.ranks", scenarios, kinds, processes=processes).stdout
    for scenario in scenarios.split():
        assert output.count(f"{scenario} passed") == processes
