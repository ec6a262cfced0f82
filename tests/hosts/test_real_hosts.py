"""The laws of `vaezoo.swap` on the real hosts, with tiny weights."""

import pytest

from tests.hosts import laws
from tests.hosts.real_hosts import FOLDER, HOSTS

pytestmark = pytest.mark.slow


@pytest.fixture(params=HOSTS)
def host(request):
    checkout = request.param.split()[0]
    if not (FOLDER / checkout).is_dir():
        pytest.skip("Set HOSTS to a folder with checkouts of the real hosts.")
    return HOSTS[request.param]


def test_the_values_are_the_hosts(host):
    laws.has_the_hosts_values(host)


@pytest.mark.parametrize("how", [{}, {"max_memory": "24MiB"}], ids=["plain", "budget"])
def test_the_gradients_are_the_hosts(host, how):
    laws.has_the_hosts_gradients(host, **how)
