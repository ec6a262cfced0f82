"""Which cases a run takes. A pytest plugin, which conftest.py loads.

Most tests are laws that hold for every family, dtype or processor, and all their cases take an hour on a slow machine.
So a costly test has the mark `sampled(quick=..., slow=...)`: a plain run takes `quick` of its cases, and `--slow` takes
`slow` more. The choice is the same in every run. The other cases, and those marked `extra`, need `--every-case`.
"""

import time
import zlib
from collections import Counter, defaultdict

import pytest

STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also the slow tests, and more cases of the sampled ones")
    parser.addoption("--every-case", action="store_true", help="all cases of all tests")
    parser.addoption("--rest-for", type=int, metavar="SECONDS", help="what --slow leaves out, for at most this long")


@pytest.hookimpl(tryfirst=True)  # Before -k, so that it narrows the same sample.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--every-case"):
        return
    rest, tests = config.getoption("--rest-for") is not None, defaultdict(list)
    for item in items:
        tests[item.path, item.originalname].append(item)
    sample = {case for cases in tests.values() for case in _sample(cases, rest or config.getoption("--slow"))}
    inside, outside = [item for item in items if item in sample], [item for item in items if item not in sample]
    config.hook.pytest_deselected(items=inside if rest else outside)
    items[:] = _shuffled(outside) if rest else inside


def pytest_runtest_setup(item):
    seconds = item.config.getoption("--rest-for")
    if seconds is not None and time.monotonic() - STARTED > seconds:
        pytest.skip("The time of --rest-for is over.")


def _sample(cases, with_slow):
    mark = cases[0].get_closest_marker("sampled")
    cases = [case for case in cases if not case.get_closest_marker("extra")]
    quick = [case for case in cases if not case.get_closest_marker("slow")]
    if mark is None:
        return cases if with_slow else quick
    quick = _shuffled(quick)[: mark.kwargs["quick"]]
    others = _shuffled([case for case in cases if case not in quick], taken=quick)
    return quick + others[: mark.kwargs["slow"] * with_slow]


def _shuffled(cases, taken=()):
    """In an order that their names fix, and in which no model comes again before all others have come."""
    turns, turn_of = Counter(map(_model, taken)), {}
    for case in sorted(cases, key=lambda case: zlib.crc32(case.name.encode())):
        turn_of[case] = turns[_model(case)]
        turns[_model(case)] += 1
    return sorted(turn_of, key=turn_of.get)


def _model(case):
    return case.callspec.params.get("kind") if hasattr(case, "callspec") else None
