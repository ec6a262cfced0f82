"""What holds for every swapped host, whether it is one of our small ones or a real one."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import vaezoo
from tests.zoo import close, gradients, loss_of, noise, same_gradients
from vaezoo._hosts.halves import owner_in


class Host(NamedTuple):
    make: Callable
    pixel_shape: tuple
    encode: Callable = lambda obj, x: obj.encode(x)
    decode: Callable = lambda obj, z: obj.decode(z)

    def pair(self, **options):
        """A stock object, and a swapped one with the same weights."""
        torch.manual_seed(0)
        stock = self.make()
        swapped = copy.deepcopy(stock)
        assert vaezoo.swap(swapped, **options) is swapped
        return stock, swapped

    def round_trip(self, obj, x=None):
        torch.manual_seed(1)  # Some hosts sample.
        z = self.encode(obj, noise(*self.pixel_shape) if x is None else x)
        return z, self.decode(obj, z)


@contextlib.contextmanager
def through_vaezoo(calls=1):
    """At least that many calls of a half are computed by us, and none is handed back with a warning."""
    ends = []
    with vaezoo.progress(lambda done, total: ends.append(done == total)), warnings.catch_warnings():
        warnings.filterwarnings("error", "vaezoo leaves")
        yield
    assert sum(ends) >= calls


def has_the_hosts_values(host, **options):
    stock, swapped = host.pair(**options)
    with torch.no_grad():
        expected = host.round_trip(stock)
        with through_vaezoo(calls=2):
            found = host.round_trip(swapped)
    for ours, theirs in zip(found, expected):
        close(ours, theirs, 1e-4)
    assert list(owner_in(swapped).state_dict()) == list(owner_in(stock).state_dict())


def has_the_hosts_gradients(host, checkpointing=False, **options):
    stock, swapped = host.pair(**options)
    owner = owner_in(swapped)
    owner.encoder.gradient_checkpointing = owner.decoder.gradient_checkpointing = checkpointing
    found = []
    for obj in (stock, swapped):
        owner_in(obj).requires_grad_(True)
        x = noise(*host.pixel_shape).requires_grad_()
        with through_vaezoo(calls=2) if obj is swapped else contextlib.nullcontext():
            y = host.round_trip(obj, x)[1]
        loss_of(y).backward()
        found.append(gradients(owner_in(obj)) | {"input": x.grad})
    same_gradients(found[1], found[0], 1e-3)
