"""The choice of cases loses none."""

import pytest

SUITE = """
import pytest

@pytest.mark.sampled(quick=2, slow=1)
@pytest.mark.parametrize("kind", ["a", "b", "c"])
@pytest.mark.parametrize("size", [1, 2])
def test_law(kind, size): pass

@pytest.mark.slow
def test_slow(): pass

@pytest.mark.extra
def test_extra(): pass
"""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_the_slow_sample_and_the_rest_are_every_case(pytester):
    def passed(*options):
        run = pytester.inline_run("-p", "tests.sampling", *options)
        return {report.head_line for report in run.listoutcomes()[0]}

    pytester.makepyfile(SUITE)
    quick, slow, rest, every = passed(), passed("--slow"), passed("--rest-for=100000"), passed("--every-case")
    assert [len(cases) for cases in (quick, slow, rest, every)] == [2, 4, 4, 8]
    assert quick < slow and slow | rest == every
    assert {name[-2] for name in slow - {"test_slow"}} == {"a", "b", "c"}
    assert not passed("--rest-for=0")
