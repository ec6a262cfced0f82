"""The Triton kernels against the plain formulas: on a GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch

import vaezoo
from tests.spies import Operations
from tests.zoo import (
    DEVICE,
    FAMILIES,
    cases,
    close,
    gradients,
    latents,
    least,
    loss_of,
    noise,
    on,
    pixels,
    same_gradients,
    smallest,
)
from vaezoo._kernels.tensors import to_channels_last
from vaezoo._kernels.torch import TORCH
from vaezoo._kernels.torch.cells import Cell
from vaezoo._kernels.torch.norms import pooled

pytest.importorskip("triton", minversion="3.6")
from vaezoo._kernels.triton import TRITON, finish, launching, self_check

pytestmark = pytest.mark.filterwarnings("error:vaezoo uses the slower")  # A fallback would hide a wrong kernel.
SLOW = pytest.mark.slow
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(half, marks=SLOW) for half in (torch.float16, torch.bfloat16))], ids=str
)
every_shape = pytest.mark.parametrize(
    "shape", [(2, 96, 3, 5, 7), (1, 3, 37, 41), (2, 160, 4, 6), (1, 1152, 1, 2, 3)], ids=str
)
every_activation = pytest.mark.parametrize("activation", [None, "silu", "relu", "gelu", "mish"])


class Values:
    """Arguments in `dtype` for the kernel, and the same in float64 for the formula."""

    def __init__(self, dtype):
        self.dtype, self.seed = dtype, 0

    def __call__(self, *shape, mean=0.0):
        self.seed += 1
        x = (3 * noise(*shape, seed=self.seed) + mean).to(DEVICE, self.dtype)
        return to_channels_last(x) if x.ndim > 3 else x

    def place(self, *shape):
        """A view with gaps on every axis, and the tensor around it."""
        around = self(*(n + 2 for n in shape))
        return around[tuple(slice(1, -1) for _ in shape)], around


def exactly(value):
    return value.double() if isinstance(value, torch.Tensor) else value


def agrees(found, expected, dtype, slack=1):
    """To one unit in the last place, since the interpreter truncates where a GPU rounds, plus float32's own error."""
    assert found.shape == expected.shape
    bound = slack * torch.finfo(dtype).eps * expected.abs() + 2e-6 * slack * expected.abs().max()
    assert ((found.double() - expected).abs() <= bound).all(), (found.double() - expected).abs().max()


def check(name, values, x, **keywords):
    """With a result of its own, and written into a larger tensor of which nothing else changes."""
    expected = getattr(TORCH, name).run(x.double(), **{key: exactly(value) for key, value in keywords.items()})
    agrees(getattr(TRITON, name).run(x, **keywords), expected, x.dtype)
    out, around = values.place(*expected.shape)
    before = around.clone()
    getattr(TRITON, name).run(x, **keywords, out=out)
    agrees(out, expected, x.dtype)
    before[tuple(slice(1, -1) for _ in out.shape)] = out
    assert torch.equal(around, before)


@every_dtype
@every_shape
def test_finish_and_gate(shape, dtype):
    values, doubled = Values(dtype), (shape[0], 2 * shape[1], *shape[2:])
    check("finish", values, values(*shape), bias=values(shape[1]), residual=values.place(*shape)[0], activation="silu")
    check("finish", values, values(*shape).contiguous(), bias=values(shape[1]))
    check("gate", values, values(*doubled), bias=values(doubled[1]), activation="silu")


@every_activation
def test_activations_hold_far_from_zero_and_pass_nan_on(activation):
    x = torch.tensor([-1e4, -100, -20, -3, -0.0, 1e-3, 3, 20, 100, 1e4, torch.nan], device=DEVICE).view(1, -1, 1, 1)
    found, expected = (backend.finish.run(x, activation=activation) for backend in (TRITON, TORCH))
    torch.testing.assert_close(found, expected, equal_nan=True)


@every_dtype
@every_shape
def test_pixel_norm(shape, dtype):
    values, (batch, channels) = Values(dtype), shape[:2]
    plain = {"weight": values(channels), "shift": None, "eps": 0.0, "activation": "silu"}
    check("pixel_norm", values, values(*shape) * (values(batch, 1, *shape[2:]) > 0), **plain)  # With pixels of zeros.
    x, sums = values(*shape), {"bias": values(channels), "shortcut": values(*shape), "residual": values(*shape)}
    full = {"weight": values(batch, channels), "shift": values(batch, channels), "eps": 1e-5, "activation": None}
    check("pixel_norm", values, x, **full, **sums)
    total = torch.empty_like(x)
    TRITON.pixel_norm.run(x, **full, **sums, total=total)
    agrees(total, TORCH.finish.run(x.double(), bias=sums["bias"], residual=sums["shortcut"]), dtype)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 96, 2, 4, 10), 32),
        *(pytest.param(*row, marks=SLOW) for row in [((1, 6, 150, 102), 2), ((2, 160, 4, 6), 1)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.quick_cases("^100")
def test_group_norm(shape, groups, mean, dtype):
    values = Values(dtype)
    x, bias, shortcut, total = values(*shape, mean=mean), values(shape[1]), values(*shape), values(*shape)
    layer = {"groups": groups, "weight": values(shape[1]), "shift": values(shape[1]), "eps": 1e-6}
    coarse = {name: values(*shape[:-2], shape[-2] // 2, shape[-1] // 2) for name in ("scale_map", "shift_map")}

    def formula(x, **more):
        return TORCH.group_norm.run(x.double(), **{k: exactly(v) for k, v in (layer | more).items()}, activation="silu")

    slack = 1 + mean / 10 if dtype == torch.float32 else 1  # The mean itself is rounded to float32.
    agrees(TRITON.group_norm.run(x, **layer, **coarse, activation="silu"), formula(x, **coarse), dtype, slack)
    affine = TRITON.group_affine.run(TRITON.moments.run(x), **layer, bias=bias)
    biased = TORCH.finish.run(x.double(), bias=bias)
    agrees(TRITON.scale_shift.run(x, affine=affine, activation="silu"), formula(biased), dtype, slack)
    check("scale_shift", values, values(*shape), affine=values(4, *shape[:2]).float(), activation=None, **coarse)
    parts = TRITON.moments.run(x, bias=bias, shortcut=shortcut, total=total)
    agrees(total, biased + shortcut, dtype)
    torch.testing.assert_close(pooled([parts]).double(), TORCH.moments.run(total.double()), rtol=1e-5, atol=1e-6)


@every_dtype
@pytest.mark.parametrize("order", ["c t h w", "c t w h", "t h w c"])
@pytest.mark.parametrize(
    ("time", "space", "narrow", "wide"), [(2, 2, 6, 48), (2, 2, 6, 6), (1, 2, 40, 20), (2, 1, 3, 3), (1, 1, 6, 2)]
)
@pytest.mark.slow
def test_fold_and_unfold(time, space, narrow, wide, order, dtype):
    values, cell = Values(dtype), Cell(time, space, order)
    fine, coarse = (2, narrow, 2 * time + 1, 3 * space, 5 * space), (2, wide, 2 * time + 1 if time == 1 else 3, 3, 5)
    for history, tiled in (("zeros", False), ("copies", True)):
        folding = {"cell": cell, "channels": wide, "lead": time - 1, "history": history}
        check("fold", values, values(*fine), **folding, bias=values(narrow), residual=values(*coarse))
        unfolding = {"cell": cell, "channels": narrow, "skip": time - 1, "tiled": tiled}
        check("unfold", values, values(*coarse), **unfolding, bias=values(wide), residual=values(*fine))


@every_dtype
@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("shape", [(2, 96, 3, 5, 7), (1, 3, 37, 4)], ids=str)
def test_fill_border(shape, mode, dtype):
    inside, around = Values(dtype).place(*shape)
    expected = around.clone()
    TORCH.fill_border(expected[tuple(slice(1, -1) for _ in shape)], pad=(1, 1, 1, 1), modes=(mode, mode))
    assert not torch.equal(around, expected)
    TRITON.fill_border(inside, pad=(1, 1, 1, 1), modes=(mode, mode))
    assert torch.equal(around, expected)


def norm_call(name, values, shape, activation):
    channels = shape[1]
    inputs = {"x": values(*shape, mean=2), "weight": values(channels), "shift": values(channels)}
    if name == "modulated":
        inputs |= {key: values(*shape[:-2], shape[-2] // 2, shape[-1] // 2) for key in ("scale_map", "shift_map")}
    settings = {"eps": 1e-5, "activation": activation} | ({} if name == "pixel_norm" else {"groups": 2})
    return inputs, lambda backend, given: getattr(backend, name.replace("modulated", "group_norm")).run(
        **given, **settings
    )


@pytest.mark.parametrize("name", ["pixel_norm", "group_norm", "modulated"])
@pytest.mark.parametrize(
    ("shape", "activation", "dtype"),
    [
        *(((2, 96, 2, 10, 14), "silu", dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        *(((2, 6, 4, 6), activation, torch.float32) for activation in (None, "relu", "gelu", "mish")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_norms_have_the_formulas_gradients_and_save_only_their_inputs(name, shape, activation, dtype):
    values = Values(dtype)
    inputs, run = norm_call(name, values, shape, activation)
    grad, saved = values(*shape), []
    exact = {key: value.double().requires_grad_() for key, value in inputs.items()}
    inputs = {key: value.requires_grad_() for key, value in inputs.items()}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = run(TRITON, inputs)
    assert [t.data_ptr() for t in saved if t.numel() >= y.numel()] == [inputs["x"].data_ptr()]
    with Operations() as seen:
        found = torch.autograd.grad(y, list(inputs.values()), grad)
    assert seen.count("norm_backward")
    for ours, theirs in zip(found, torch.autograd.grad(run(TORCH, exact), list(exact.values()), grad.double())):
        close(ours.double(), theirs, max(1e-5, 4 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("name", ["pixel_norm", "group_norm", "modulated"])
def test_norms_have_second_derivatives(name):
    inputs, run = norm_call(name, Values(torch.float32), (1, 4, 2, 4), "silu")
    x, found = inputs["x"].requires_grad_(), []
    for backend in (TRITON, TORCH):
        (slope,) = torch.autograd.grad(
            run(backend, inputs | {"x": x.contiguous()}).square().sum(), x, create_graph=True
        )
        found += torch.autograd.grad(slope.square().sum(), x)
    close(*found, 1e-4)


def both_backends(run):
    results = []
    for name in ("triton", "torch"):
        with vaezoo.backend(name), Operations() as seen:
            results.append(run())
        assert any(seen.names_in("vaezoo")) == (name == "triton")
    return results


@on(*FAMILIES, "ltx-strided", "wan22", "dc-bn")
@pytest.mark.quick_cases("wan")
def test_whole_models_give_the_formulas_values(kind, no_grad):
    vae = least(kind).to(DEVICE)
    batch = 2 if kind in ("wan22", "dc", "dc-bn") else 1  # The interpreter runs each program in Python.
    x, z = (
        pixels(vae, 5 if vae.arch.tiled else 9, batch=batch, latent=(3, 2)),
        latents(vae, 4 if kind == "cogvideox" else 3, batch=batch, latent=(3, 2)),
    )
    close(*both_backends(lambda: vae.encode(x).mean), 1e-4)
    close(*both_backends(lambda: vae.decode(z)), 1e-4)
    if kind in ("wan22", "cogvideox", "ltx"):
        close(*both_backends(lambda: vae(pixels(vae, None, batch=1, latent=(2, 2)))[0]), 1e-4)
        close(*both_backends(lambda: torch.cat(list(vae.decode_stream(z)), 2)), 1e-4)


@pytest.mark.parametrize("kind", cases(["kl", "wan22", "cogvideox", "dc"]))
@pytest.mark.slow
def test_models_give_those_values_under_a_budget_and_wrapped(kind, no_grad):
    vae = least(kind).to(DEVICE)
    z = latents(vae, 2, batch=1, latent=(6, 8))
    with vaezoo.backend("triton"):
        budget = smallest(vae, "decode", z.shape)
        assert vae.explain("decode", z.shape, budget).route == "banded"
        lean = vae.decode(z, max_memory=budget)
    close(lean, vae.decode(z), 1e-4)
    close(*both_backends(lambda: vae.decode(z, wrap="both")), 1e-4)


@pytest.mark.parametrize("kind", cases(["wan", "cogvideox"]))
def test_a_cache_moves_between_backends(kind, no_grad):
    vae = least(kind).to(DEVICE)
    z = latents(vae, 5, batch=1, latent=(2, 3))
    with vaezoo.backend("triton"):
        head, cache = vae.decode_step(z[:, :, :3], {})
    assert all(entry.is_contiguous() for entry in cache.values())
    for tail in both_backends(lambda: vae.decode_step(z[:, :, 3:], cache)[0]):
        close(torch.cat([head, tail], 2), vae.decode(z), 1e-4)


@pytest.mark.parametrize("kind", cases(["kl", "wan", "cogvideox", "dc"]))
@pytest.mark.slow
def test_checkpointed_training_gives_the_formulas_gradients(kind):
    vae = least(kind).to(DEVICE).set_checkpointing(True)
    z, found = latents(vae, 2, batch=1, latent=(2, 3)), []
    for loss in both_backends(lambda: loss_of(vae.decode(z))):
        vae.zero_grad()
        loss.backward()  # Outside `vaezoo.backend`.
        found.append(gradients(vae))
    same_gradients(*found)


@pytest.mark.parametrize("fault", ["wrong", "does not compile"])
def test_a_faulty_kernel_warns_once_and_gives_way(fault, monkeypatch, no_grad):
    def faulty(kernel, programs, device, *arguments, **constants):
        if kernel is finish.finish_kernel and fault == "does not compile":
            raise RuntimeError("Failed to find C compiler.")
        launch(
            kernel,
            programs,
            device,
            *arguments,
            **(constants | {"ACTIVATION": "relu"} if kernel is finish.finish_kernel else constants),
        )

    launch = launching.launch
    monkeypatch.setattr(launching, "launch", faulty)
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_probed", set())
    vae = least("dc").to(DEVICE)
    z = latents(vae, batch=1, latent=(2, 2))
    with vaezoo.backend("torch"):
        expected = vae.decode(z)
    with vaezoo.backend("triton"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = vae.explain("decode", z.shape)  # No plan is made for kernels that will not run.
        with torch.enable_grad():
            vae.set_checkpointing(True).decode(z).sum().backward()
        for _ in range(2):
            close(vae.decode(z), expected, 1e-4)
    assert ["kernel finish failed" in str(warning.message) for warning in caught] == [True]
    assert plan.backend == "torch"
    assert ("differs from its formula" if fault == "wrong" else "C compiler") in plan.reason
