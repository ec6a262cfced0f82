"""Window attention and its rotary positions, on each backend, against their definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vaezoo
from benchmarks.measure import executed_flops
from tests.zoo import DEVICE, close, noise
from vaezoo._kernels import window_gradients
from vaezoo._kernels.select import select
from vaezoo._kernels.torch import TORCH, rotation, window_attention

SLOW = pytest.mark.slow


def by_definition(x, keys, values, window, head):
    """All scores, under one mask."""
    mask = torch.ones(1, 1, dtype=torch.bool)
    for length, size in zip(x.shape[2:], window):
        places = torch.arange(length)
        distance = places - (places - size // 2).clamp(0, length - size)[:, None]
        mask = torch.kron(mask, (distance >= 0) & (distance < size))
    queries, keys, values = (one.flatten(2).unflatten(1, (-1, head)).mT for one in (x, keys, values))
    scores = (queries @ keys.mT / head**0.5).masked_fill(~mask, -math.inf)
    return (scores.softmax(-1) @ values).mT.reshape(x.shape)


def rotated_by_definition(x, head, weight, first_row):
    heads = x.movedim(1, -1).unflatten(-1, (-1, head))
    heads = torch.nn.functional.rms_norm(heads, (head,), weight, 1e-6)
    places = torch.meshgrid(*(torch.arange(n, dtype=x.dtype) for n in x.shape[2:]), indexing="ij")
    axes = zip(places, (0, first_row, 0), (head // 8, 3 * head // 16, 3 * head // 16))
    angles = torch.stack([(i + first) * 10000 ** (-j / pairs) for i, first, pairs in axes for j in range(pairs)], -1)
    pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)).contiguous()) * torch.exp(1j * angles)[..., None, :]
    return torch.view_as_real(pairs).flatten(-3).movedim(-1, 1)


@st.composite
def cases(draw):
    window = tuple(draw(st.sampled_from([1, 3, 5, 9])) for _ in range(3))
    sides = [size + draw(st.integers(0, most)) for size, most in zip(window, (2, 5, 14))]
    start = draw(st.integers(0, sides[1] - 1))
    return window, sides, start, draw(st.integers(start + 1, sides[1]))


def band_of(maps, window, start, stop):
    """The queries, the keys and the values that those rows need, and the place of the first among the keys."""
    low, last = (window_attention.first_seen(row, window[1], maps[0].shape[3]) for row in (start, stop - 1))
    return maps[0][:, :, :, start:stop], *(x[:, :, :, low : last + window[1]] for x in maps[1:]), start - low


@SLOW
@given(cases())
def test_any_band_has_the_values_and_the_gradients_of_the_definition(case):
    window, sides, start, stop = case
    maps = [3 * noise(1, 32, *sides, seed=seed).double().requires_grad_() for seed in range(3)]
    expected = by_definition(*maps, window, 16)[:, :, :, start:stop]
    *bands, first_row = band_of(maps, window, start, stop)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window_attention, "MOST_BOXES", 2)
        y = window_gradients.attend(TORCH, *bands, window, 16, first_row)
        close(y, expected, 1e-12)
        grad = noise(*y.shape).double()
        for found, wanted in zip(*(torch.autograd.grad(one, maps, grad) for one in (y, expected))):
            close(found, wanted, 1e-12)


@SLOW
@pytest.mark.parametrize(
    ("dtype", "head", "tolerance"), [(torch.float32, 48, 1e-5), (torch.bfloat16, 64, 2e-2), (torch.float16, 16, 2e-3)]
)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_each_backend_has_the_values_of_the_definitions(name, dtype, head, tolerance):
    with vaezoo.backend(name):
        backend = select(DEVICE, dtype).backend
    assert backend.name == name
    maps, window = [(3 * noise(2, 2 * head, 5, 9, 6, seed=seed)).to(dtype) for seed in range(3)], (3, 5, 5)
    x, keys, values, first_row = band_of([one.to(DEVICE) for one in maps], window, 6, 9)
    y = backend.window_attention.run(x, keys=keys, values=values, window=window, head=head, first_row=first_row)
    expected = by_definition(*(one.double() for one in maps), window, head)[:, :, :, 6:]
    close(y.double().cpu(), expected, tolerance)
    weight = noise(head).to(dtype) + 1
    turns = rotation.table_of_turns(9, head, torch.float32, DEVICE)
    y = backend.rotated_heads.run(x, turns=turns, weight=weight.to(DEVICE), eps=1e-6, first_row=6)
    close(y.double().cpu(), rotated_by_definition(x.double().cpu(), head, weight.double(), 6), tolerance)


@SLOW
def test_the_published_window_takes_little_more_than_twice_the_necessary_arithmetic():
    x = noise(1, 16, 25, 24, 48)
    settings = {"window": (11, 11, 11), "head": 16, "first_row": 0}
    executed = executed_flops(lambda: TORCH.window_attention.run(x, keys=x, values=x, **settings))
    assert 1 < executed / (4 * x.numel() * 11**3) < (14 / 11) ** 3
