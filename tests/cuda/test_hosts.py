"""`vaezoo.swap` on a card."""

import pytest
import torch

import vaezoo
from tests.hosts.laws import Host, through_vaezoo
from tests.hosts.small_hosts import KL, Wan, new_slots, stream
from tests.zoo import close, noise
from vaezoo._measure import peak_memory


@pytest.mark.parametrize("host", [Host(Wan, (1, 3, 9, 8, 8)), Host(KL, (1, 3, 8, 8))], ids=["wan", "kl"])
def test_a_host_that_moves_to_the_card_after_the_swap_keeps_its_values(host, quick_backend, no_grad):
    stock, swapped = host.pair()
    getattr(swapped, "model", swapped).cuda()
    with through_vaezoo():
        found = host.round_trip(swapped, noise(*host.pixel_shape).cuda())[1]
    close(found.cpu(), host.round_trip(stock)[1], 1e-4)


@pytest.mark.parametrize("switch", [{"cache_device": torch.device("cpu")}, {"cpu_cache": True}], ids=str)
def test_the_cache_rests_where_the_host_asks(switch, quick_backend, no_grad):
    stock, swapped = (obj.model for obj in Host(Wan, ()).pair())
    vars(swapped.cuda().decoder).update(switch)
    z, slots = noise(1, 4, 3, 2, 2), new_slots()
    close(stream(swapped.decoder, z.cuda().split(1, 2), slots).cpu(), stream(stock.decoder, z.split(1, 2)), 1e-4)
    assert {entry.device.type for entry in slots[0].values()} == {"cpu"}


def test_a_stream_takes_less_memory_than_the_hosts_own(dry, no_grad):
    host, z = Wan(width=64), noise(1, 4, 4, 64, 64).to("cuda", torch.bfloat16)
    host.model.to(z)
    stock = peak_memory(lambda: host.decode(z), z.device)[0]
    vaezoo.swap(host).decode(z)
    assert peak_memory(lambda: host.decode(z), z.device)[0] < stock
