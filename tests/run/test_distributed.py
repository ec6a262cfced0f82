"""Real processes: gloo on CPUs, and NCCL where there are enough GPUs. The assertions are in ranks.py."""

import pytest

from tests.processes import python
from tests.zoo import FAMILIES, small

OTHERS = " ".join(kind for kind in FAMILIES if kind not in ("kl", "wan"))
UNTILED = " ".join(kind for kind in OTHERS.split() if not small(kind).arch.tiled)


@pytest.mark.parametrize(
    ("scenarios", "kinds", "processes"),
    [
        ("ddp", "kl wan", 2),
        pytest.param("budgets", "kl wan", 2, marks=pytest.mark.slow),
        pytest.param("accelerate", "wan", 2, marks=pytest.mark.slow),
        pytest.param("fsdp", "kl", 2, marks=pytest.mark.slow),
        pytest.param("fsdp together", "wan", 2, marks=pytest.mark.slow),
        pytest.param("rows", "kl wan wan22", 3, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("ddp", OTHERS, 2), ("fsdp", OTHERS, 2), ("rows", UNTILED, 3)]
        ),
    ],
)
def test_ranks_agree_with_one_process(scenarios, kinds, processes):
    output = python("-m", "tests.ranks", scenarios, kinds, processes=processes).stdout
    for scenario in scenarios.split():
        assert output.count(f"{scenario} passed") == processes
