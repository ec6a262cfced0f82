"""Real processes: gloo on CPUs, and NCCL where there are enough GPUs. The assertions are in ranks.py."""

import pytest

from tests.processes import python


@pytest.mark.parametrize(
    ("scenarios", "processes"),
    [
        ("ddp", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("accelerate fsdp together", 2), ("rows", 3)]),
    ],
)
def test_ranks_agree_with_one_process(scenarios, processes):
    output = python("-m", "tests.ranks", *scenarios.split(), processes=processes).stdout
    for scenario in scenarios.split():
        assert output.count(f"{scenario} passed") == processes
