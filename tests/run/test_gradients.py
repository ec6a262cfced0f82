"""Within a budget, gradients are autograd's and both passes stay within it."""

import copy
import functools
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vaezoo
import vaezoo.diffusers
from tests.zoo import (
    FAMILIES,
    both_ways,
    call,
    cases,
    close,
    every_causal,
    every_family,
    gradients,
    input_for,
    latents,
    least,
    loss_of,
    noise,
    on,
    oracle,
    pixels,
    same_gradients,
    small,
    smallest,
)
from vaezoo._kernels import devices
from vaezoo._measure import peak_memory
from vaezoo._run import backward_estimate
from vaezoo._run.backward_plans import _recorded

pytestmark = pytest.mark.filterwarnings("error:max_memory is")


def all_gradients(vae, x, run, seed=0):
    vae.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(seed)
    loss_of(run(x)).backward()
    return gradients(vae) | {"input": x.grad}


def plans(vae, direction, shape):
    """Each plan of both passes with its least budget, from the leanest up to a plain backward pass."""
    budget, found = smallest(vae, direction, shape, backward=True), {}
    while True:
        plan = vae.explain(direction, shape, budget, backward=True)
        assert plan.peak <= budget
        found.setdefault((plan.snapshots, plan.extra_work), plan)
        if not plan.extra_work:
            return list(found.values())
        budget = int(budget * 1.02)


def leanest(vae, direction, shape):
    return {"max_memory": smallest(vae, direction, shape, backward=True)}


@both_ways
@on(*FAMILIES, "wan22", "ltx2", "ltx-strided")
@pytest.mark.quick_cases("kl")
def test_every_plan_gives_autograds_gradients_and_more_memory_means_less_work(kind, direction):
    vae = least(kind).double()
    frames = {"hunyuan": 2, "cogvideox": 9, "ltx": 6, "h3": 6}.get(kind, 4)  # Each gives chunks of uneven lengths.
    x = input_for(vae, direction, frames, batch=2, latent=(4, 5)).double()
    expected, found = all_gradients(vae, x, functools.partial(call, vae, direction)), plans(vae, direction, x.shape)
    assert len(found) > 1
    assert [plan.extra_work for plan in found] == sorted((plan.extra_work for plan in found), reverse=True)
    for plan in found:
        run = functools.partial(call, vae, direction, max_memory=plan.peak)
        same_gradients(all_gradients(vae, x, run), expected, 1e-10)


def test_every_number_of_snapshots_is_used_and_gives_autograds_gradients():
    vae = least("wan").double().requires_grad_(False).set_checkpointing(True)
    z = latents(vae, 7, batch=1, latent=(12, 12)).double()
    expected, seen = all_gradients(vae, z, vae.decode), set()
    least_budget = smallest(vae, "decode", z.shape, backward=True)
    cache = sum(entry.nbytes for entry in vae.decode_step(z[:, :, :2], {})[1].values())
    for budget in range(least_budget, least_budget + 6 * cache, cache):
        seen.add(vae.explain("decode", z.shape, budget, backward=True).snapshots)
        same_gradients(all_gradients(vae, z, functools.partial(vae.decode, max_memory=budget)), expected, 1e-10)
    assert seen == set(range(6))


@both_ways
@pytest.mark.parametrize("trainable", [False, True])
@every_family
@pytest.mark.quick_cases("kl|wan-True-encode")
def test_the_allocator_stays_within_the_budget(kind, direction, trainable):
    vae = small(kind).requires_grad_(trainable)
    x = input_for(vae, direction, 3 if kind == "hunyuan" else 5, batch=1, latent=(12, 16)).requires_grad_()
    grad, options = torch.ones_like(call(vae, direction, x)), plans(vae, direction, x.shape)
    for plan in (options[0], options[-1]):
        vae.zero_grad()
        x.grad = None

        def both_passes(budget=plan.peak):
            y = call(vae, direction, x, max_memory=budget)
            y.backward(grad)
            return y

        peak, y = peak_memory(both_passes)
        beside = y.untyped_storage().nbytes() + x.nbytes + sum(one.nbytes for one in gradients(vae).values())
        assert peak - beside <= plan.peak


@pytest.mark.slow
def test_memory_does_not_grow_with_the_clip():
    vae = small("wan").requires_grad_(False)
    assert len({smallest(vae, "decode", (1, 16, frames, 16, 16), backward=True) for frames in (5, 9, 41)}) == 1


@pytest.mark.slow
def test_a_budget_for_the_forward_pass_alone_runs_and_the_backward_pass_warns_of_its_minimum():
    vae = small("wan")
    z = latents(vae, 3, batch=1, latent=(16, 16))
    budget, minimum = smallest(vae, "decode", z.shape), smallest(vae, "decode", z.shape, backward=True)
    with pytest.warns(RuntimeWarning, match=f"is {minimum} bytes"):
        found = all_gradients(vae, z, functools.partial(vae.decode, max_memory=budget))
    same_gradients(found, all_gradients(vae, z, vae.decode))
    assert "snapshots    0" in str(vae.explain("decode", z.shape, minimum, backward=True))


@pytest.mark.slow
def test_a_call_that_would_not_fit_in_the_free_memory_takes_a_leaner_plan(monkeypatch):
    vae = small("wan").requires_grad_(False)
    z = latents(vae, 9, batch=1, latent=(16, 16))
    plain, expected = peak_memory(lambda: all_gradients(vae, z, vae.decode))
    monkeypatch.setattr(devices, "free_memory", lambda device: plain // 2)
    peak, found = peak_memory(lambda: all_gradients(vae, z, vae.decode))
    assert peak <= plain // 2
    same_gradients(found, expected)


@on("kl", "wan", "cogvideox", "hunyuan")
@pytest.mark.quick_cases("kl")
def test_forward_shares_one_budget_between_its_halves(kind):
    vae = small(kind)
    x = pixels(vae, 9, batch=1, latent=(8, 12))
    shapes = {"encode": x.shape, "decode": vae.latent_shape(x.shape)}
    budget = max(smallest(vae, *pair, backward=True) for pair in shapes.items())
    peak, found = peak_memory(lambda: all_gradients(vae, x, lambda x: vae(x, max_memory=budget)[0]))
    same_gradients(found, all_gradients(vae, x, lambda x: vae(x)[0]))
    assert peak <= budget + 6 * x.nbytes + 2 * sum(grad.nbytes for grad in found.values())


@pytest.mark.parametrize("switch", ["enable_slicing", "enable_tiling", None])
def test_passes_that_share_a_budget_keep_no_activations_beyond_their_share(switch):
    vae = vaezoo.diffusers.swap(oracle(least("kl")))
    x = pixels(vae, latent=(4, 4))
    if switch:
        getattr(vae, switch)()
        vae.tile_sample_min_size, vae.tile_latent_min_size = 4 * vae.spatial_factor - 1, 3
    decoder_peak = vae.estimate_memory("decode", vae.latent_shape(x.shape), "1GiB", backward=True)
    assert vae.estimate_memory("encode", x.shape, "1GiB", backward=True) <= decoder_peak
    vae.set_max_memory(decoder_peak)
    posterior = vae.encode(x).latent_dist if switch else vae(x).latent_dist
    vae.encoder.conv_in.weight.register_hook(torch.neg)
    with pytest.raises(vaezoo.UsageError, match="runs the model again"):  # Only a sweep minds a gradient hook.
        posterior.mean.sum().backward()


@every_causal
def test_steps_and_streams_give_autograds_gradients(kind):
    vae = least(kind).double()
    z = latents(vae, 7, batch=1).double()
    parts = [3, 2, 2] if kind == "cogvideox" else [1, 4, 2]
    expected, options = all_gradients(vae, z, vae.decode), leanest(vae, "decode", z.shape)

    def by_steps(z):
        cache, pieces = {}, []
        for i, part in enumerate(z.split(parts, 2)):
            y, cache = vae.decode_step(part, cache, last=i == 2, **options)
            pieces.append(y)
        return torch.cat(pieces, 2)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A step also holds the cache that it returns.
        same_gradients(all_gradients(vae, z, by_steps), expected, 1e-10)
    for source in (lambda z: z, lambda z: iter(z.split(parts, 2))):
        found = all_gradients(vae, z, lambda z, source=source: torch.cat(list(vae.decode_stream(source(z))), 2))
        same_gradients(found, expected, 1e-10)


def test_a_loss_on_one_piece_of_a_stream_has_its_gradient():
    vae = least("wan").double()
    z = latents(vae, 5).double()
    expected = all_gradients(vae, z, lambda z: vae.decode(z)[:, :, 3:5])
    same_gradients(all_gradients(vae, z, lambda z: list(vae.decode_stream(z))[2]), expected, 1e-10)


@pytest.mark.slow
def test_a_stream_keeps_no_activations_and_its_gradients_cost_no_square():
    vae, peaks, work = small("wan"), [], []
    for frames in (8, 32):
        z = latents(vae, frames, batch=1, latent=(8, 8)).requires_grad_()
        peaks.append(peak_memory(lambda z=z: sum(1 for _ in vae.decode_stream(z)))[0])
        with FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()
            sum(piece.sum() for piece in vae.decode_stream(z)).backward()
        work.append(counter.get_total_flops())
    assert peaks[1] < 1.1 * peaks[0]
    assert work[1] < 5 * work[0]


def with_lora(vae):
    import peft

    peft.get_peft_model(vae, peft.LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False))


def with_hook(vae):
    vae.gain = torch.nn.Parameter(torch.tensor(1.5))  # Not among the decoder's weights.
    vae.decoder.requires_grad_(False).conv_in.register_forward_hook(lambda module, args, y: y * vae.gain)


def with_dropout(vae):
    for module in vae.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3


CHANGES = {
    "lora": with_lora,
    "hook": with_hook,
    "compile": lambda vae: vae.compile(backend="eager"),
    "offload": lambda vae: vae.set_checkpointing(True, offload=True),
}


@pytest.mark.parametrize(("kind", "change"), cases([(kind, change) for kind in ("kl", "wan") for change in CHANGES]))
@pytest.mark.quick_cases("kl|hook")
def test_a_changed_model_has_its_gradients_within_a_budget(kind, change):
    vae = least(kind)
    z = latents(vae, 4)
    CHANGES[change](vae)
    plain = copy.copy(vae)
    plain._compiled_steps = None
    expected, options = all_gradients(vae, z, plain.decode), leanest(vae, "decode", z.shape)
    same_gradients(all_gradients(vae, z, functools.partial(vae.decode, **options)), expected)


def test_dropout_draws_the_same_numbers_when_it_runs_again():
    vae = least("wan").double()
    with_dropout(vae)
    z = latents(vae, 4, batch=1).double()
    decode, direction = functools.partial(vae.decode, clamp=False, **leanest(vae, "decode", z.shape)), noise(*z.shape)
    grad, ends = all_gradients(vae, z, decode)["input"], []
    for step in (1e-6, -1e-6):
        torch.manual_seed(0)
        ends.append(
            (decode(z + step * direction.double()) * noise(*vae.pixel_shape(z.shape)[1:], seed=7)).square().mean()
        )
    assert (ends[0] - ends[1]).item() / 2e-6 == pytest.approx((grad * direction).sum().item(), rel=1e-4)


@on("kl", "wan")
@pytest.mark.slow
def test_autocast_gives_gradients_as_good_as_plain_autograds(kind):
    vae, errors = least(kind), []
    z = latents(vae, 4, latent=(8, 8))
    exact = all_gradients(vae, z, functools.partial(vae.decode, clamp=False))["input"]
    for bounded in (False, True):

        def decode(z, bounded=bounded):
            with torch.autocast("cpu", torch.bfloat16):
                return vae.decode(z, clamp=False, **(leanest(vae, "decode", z.shape) if bounded else {}))

        errors.append((all_gradients(vae, z, decode)["input"] - exact).norm())
    assert errors[1] <= 1.5 * errors[0] < 0.2 * exact.norm()


@on("kl", "wan")
@pytest.mark.slow
def test_two_backward_passes_over_one_graph_agree(kind):
    vae = least(kind).double()
    z = latents(vae, 6).double().requires_grad_()
    expected = torch.autograd.grad(loss_of(vae.decode(z)), z)[0]
    for plan in plans(vae, "decode", z.shape):
        loss = loss_of(vae.decode(z, max_memory=plan.peak))
        for _ in range(2):
            close(
                torch.autograd.grad(loss, z, retain_graph=True)[0] / expected.norm(), expected / expected.norm(), 1e-10
            )


@pytest.mark.parametrize(
    "switch", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("enable_slicing", "enable_tiling"))]
)
@pytest.mark.slow
def test_the_swap_in_bounds_both_passes_and_can_leave_out_its_clamp(switch):
    native = least("wan").requires_grad_(False)
    native.decoder.conv_out.weight.mul_(20)
    vae, z = vaezoo.diffusers.swap(oracle(native)).requires_grad_(False), latents(native, 7, latent=(12, 12))
    if switch:
        getattr(vae, switch)(*(32, 32, 24, 24) * (switch == "enable_tiling"))
    unclamped = vae.decode(z, clamp=False).sample
    assert unclamped.abs().max() > 1
    close(unclamped.clamp(-1, 1), vae.decode(z).sample)
    plain, expected = peak_memory(lambda: all_gradients(vae, z, lambda z: vae.decode(z, clamp=False).sample))
    budget = smallest(native, "decode", z.shape, backward=True)
    vae.set_max_memory(budget)
    peak, found = peak_memory(lambda: all_gradients(vae, z, lambda z: vae.decode(z, clamp=False).sample))
    same_gradients(found, expected)
    assert peak <= budget + 6 * unclamped.nbytes < plain


@on("wan", "ltx", "ltx2", "hunyuan15", "seedvr", "taehv", "cogvideox")
@pytest.mark.parametrize("wrap", [None, "width"])
def test_the_chunks_that_a_count_leaves_out_are_no_heavier_than_those_it_takes(kind, wrap):
    vae = small(kind)
    call = vae._call_of_shape("decode", latents(vae, 12, batch=1, latent=(8, 8)).shape, vae._options(None, wrap))
    for route in (_recorded(call, 1, "none"), _recorded(call, 1, "blocks")):
        step, counter = backward_estimate.of_step(call, route), backward_estimate._Counter(call, route)
        assert step.peak >= max(counter.cost(outline).peak for outline in counter.outlines())
        assert step.least_recorded <= backward_estimate.of_recording(call, route).recorded
