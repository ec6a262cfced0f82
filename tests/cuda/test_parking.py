"""Calls that keep their cache and their waiting maps in the host's memory."""

import copy
import logging
import resource
import types

import pytest
import safetensors.torch
import torch

import vaezoo
import vaezoo.comfyui
from benchmarks import rows
from benchmarks.memory import least_on_device
from tests.comfyui import stand_in
from tests.cuda.test_memory import GIB, latents_of, published, working_memory
from tests.hosts.laws import Host
from tests.hosts.small_hosts import Wan, new_slots, stream
from tests.swap_in.pairs import pair
from tests.zoo import (
    CAUSAL,
    both_ways,
    call,
    close,
    input_for,
    latents,
    least,
    lengthened,
    noise,
    on,
    published_as,
    settled,
    small,
)
from vaezoo._bands import parking
from vaezoo._kernels import host_memory
from vaezoo._kernels.transfers import SLOTS, Transfers
from vaezoo._measure import peak_memory
from vaezoo._run import band_plans, forward_plans, plan
from vaezoo._run.options import Options

with_something_to_park = on("kl", "wan", "wan22", "cogvideox", "dc", "ltx", "hunyuan", "hunyuan15", "seedvr", "taehv")


@pytest.fixture
def always_parking(monkeypatch):
    """Every pass without gradients parks all that it can, in bands of a few rows."""
    usual = forward_plans.fastest_within
    settings = types.SimpleNamespace(band_bytes=16 << 10)

    def parked(call, room, like=None):
        if like is not None or not call.request.may_park:
            return usual(call, room, like)
        thickest = band_plans._candidates(call, "a test", None, cuts_freely=False)[0]
        return thickest.with_bands(parks_above=0, band_bytes=settings.band_bytes)

    monkeypatch.setattr(forward_plans, "fastest_within", parked)
    return settings


@pytest.fixture
def no_work():
    with vaezoo.progress(lambda done, total: pytest.fail("The call has begun.")):
        yield


def places(cache):
    return {entry.device.type for entry in cache.values() if entry.numel()}


def test_copies_keep_their_order_while_the_device_is_busy():
    """On a real device, a missing event lets a slot be used again too early."""
    device, busy = torch.device("cuda", 0), torch.ones(512, 512, device="cuda")
    values = [noise(2, 3, 9, 40, seed=seed) for seed in range(3 * SLOTS)]
    on_host = [torch.empty(2, 9, 40, 3).movedim(-1, 1) for _ in values]
    results = []
    with Transfers(device, slot_bytes=1000) as transfers:
        for value, place in zip(values, on_host):
            band = torch.empty_like(value, device=device)
            torch.mm(busy, busy)
            transfers.upload(value, band)
            transfers.download(band * 2, place)
            transfers.upload(place[..., 2:, :], band[..., 2:, :])
            results.append(band)
    for value, place, result in zip(values, on_host, results):
        assert torch.equal(place, value * 2)
        assert torch.equal(result.cpu(), torch.cat([value[..., :2, :], 2 * value[..., 2:, :]], -2))


@with_something_to_park
@both_ways
def test_parking_changes_no_value(kind, direction, quick_backend, always_parking, no_grad):
    vae = small(kind).cuda()
    x = input_for(vae, direction, 9 if kind == "ltx" else 4 + (kind == "cogvideox"), batch=1, latent=(5, 3))
    assert vae.explain(direction, x.shape).bytes_moved > 0
    y = call(vae, direction, x.cuda())
    with torch.enable_grad():
        close(y, call(vae, direction, x.cuda()), 1e-4)


@on("kl", "wan")
def test_parking_through_triton_gives_the_cpus_values(kind, always_parking, monkeypatch, no_grad):
    monkeypatch.setattr(parking, "FEW_PARTS", 0)
    always_parking.band_bytes = 0
    cpu = least(kind)
    gpu, z = copy.deepcopy(cpu).cuda(), latents(cpu, 3, batch=1, latent=(4, 2))
    assert gpu.explain("decode", z.shape).backend == "triton"
    y = gpu.decode(z, wrap="width")
    with torch.enable_grad():
        close(y.cpu(), cpu.decode(z, wrap="width"), 1e-4)


@on("kl", "dc", "wan")
def test_a_region_is_cut_from_parked_maps(kind, quick_backend, always_parking, no_grad):
    vae = small(kind).cuda()
    z = latents(vae, 3, batch=2, latent=(12, 3)).cuda()
    region = (*[slice(2, 6)] * (z.ndim - 4), slice(30, 37), slice(3, 9))
    y = vae.decode(z, region=region)
    with torch.enable_grad():
        close(y, vae.decode(z)[(..., *region)], 1e-4)


@on(*(kind for kind in CAUSAL if kind != "h3"))  # A model that is defined on tiles has no bands.
def test_steps_hand_their_cache_back_on_the_host_and_leave_the_callers_alone(kind, quick_backend, always_parking):
    vae = small(kind).cuda()
    chunks = [latents(vae, n, batch=1, latent=(3, 2), seed=n).cuda() for n in (settled(vae), lengthened(vae, 2, False))]
    with torch.no_grad():
        first, cache = vae.decode_step(chunks[0], {})
        before = copy.deepcopy(cache)
        second, following = vae.decode_step(chunks[1], cache)
        rest, _ = vae.decode_step(chunks[1][:, :, :0], following, last=True)
        streamed = list(vae.decode_stream(iter(chunks)))
    expected = vae.decode(torch.cat(chunks, 2))
    close(torch.cat([first, second, rest], 2), expected, 1e-4)
    close(torch.cat(streamed, 2), expected, 1e-4)
    assert places({key: entry for key, entry in following.items() if "fixed" not in key}) == {"cpu"}
    assert all(torch.equal(cache[key], before[key]) for key in before)


@pytest.mark.parametrize("options", [{}, {"max_memory": "1GiB"}, {"wrap": "width"}], ids=str)
def test_gradients_reach_a_cache_on_the_host(options, quick_backend):
    vae = least("wan").cuda().requires_grad_(False)
    z, found = latents(vae, 3, batch=1, latent=(2, 2)).cuda().requires_grad_(), []
    for place in ("cuda", "cpu"):
        cache = vae.decode_step(z[:, :, :1], {}, **options)[1]
        y, _ = vae.decode_step(z[:, :, 1:], {key: entry.to(place) for key, entry in cache.items()}, **options)
        found.append(torch.autograd.grad(y.square().sum(), z)[0])
    assert found[0][:, :, 0].abs().max() > 0
    close(*found, 1e-4)


def test_steps_that_park_have_gradients(quick_backend, monkeypatch, always_parking):
    vae = least("wan").cuda().requires_grad_(False)
    z = latents(vae, 3, batch=1, latent=(2, 2)).cuda().requires_grad_()
    expected = torch.autograd.grad(vae.decode(z).square().sum(), z)[0]
    monkeypatch.setattr(plan, "_choose", plan._swept_if_needed)
    first, cache = vae.decode_step(z[:, :, :1], {})
    second, _ = vae.decode_step(z[:, :, 1:], cache)
    assert places(cache) == {"cpu"}
    close(torch.autograd.grad(first.square().sum() + second.square().sum(), z)[0], expected, 1e-4)


def test_a_budget_below_the_devices_least_gives_the_plain_values(quick_backend, no_grad):
    vae = least("kl").cuda()
    z = latents(vae, batch=1, latent=(64, 8)).cuda()
    budget = least_on_device(vae, z.shape)
    assert not vae.explain("decode", z.shape, budget).bytes_moved
    assert vae.explain("decode", z.shape, budget - 1).bytes_moved
    close(vae.decode(z, max_memory=budget - 1), vae.decode(z), 1e-4)


@pytest.mark.each_allocator
@pytest.mark.parametrize(
    ("name", "size", "budget"), [(rows.FLUX, (1024, 1024), GIB // 2), (rows.COG, (9, 256, 384), GIB // 2)]
)
def test_explain_tells_the_hosts_memory_and_the_bytes_that_move(name, size, budget, simulator, dry):
    vae = published(name)
    z = latents_of(vae, *size)
    told = vae.explain("decode", z.shape, budget)
    assert "host memory" in str(told)
    assert working_memory(lambda: vae.decode(z, max_memory=budget)) <= told.peak <= budget
    before = simulator.transferred()
    host_peak = peak_memory(lambda: vae.decode(z, max_memory=budget), "cpu")[0]
    assert simulator.transferred() - before == pytest.approx(told.bytes_moved, rel=1e-3)
    assert 0.4 * told.host_memory < host_peak <= told.host_memory


def test_more_room_moves_fewer_bytes(dry):
    vae = published(rows.FLUX)
    moved = [vae.explain("decode", (1, 16, 256, 256), budget).bytes_moved for budget in ("0.5GiB", "2.5GiB", "9GiB")]
    assert moved[0] > moved[1] > moved[2] == 0


def test_a_clip_that_is_not_streamed_moves_its_cache_less_often(dry):
    vae = published(rows.WAN21)
    clip = vae._call_of_shape("decode", (1, 16, 41, 60, 104), Options(GIB))
    assert forward_plans.fastest_within(clip, GIB).span > 1
    assert forward_plans.fastest_within(clip.with_request(streams=True), GIB).span == 1


@pytest.mark.each_allocator
@pytest.mark.parametrize("how", ["stream", "iterable", "steps"])
def test_a_stream_runs_on_a_card_that_has_no_room_for_its_cache(how, dry, leave_free, no_grad):
    vae = published(rows.WAN21)
    z = latents_of(vae, 49 if how == "stream" else 9, 480, 832)
    leave_free(GIB)
    if how == "steps":
        cache, pieces = {}, []
        for frame in z.split(1, 2):
            piece, cache = vae.decode_step(frame, cache)
            pieces.append(piece)
    else:
        pieces = vae.decode_stream(z if how == "stream" else z.split(1, 2))
    assert [piece.shape[2] for piece in pieces] == [1] + [4] * (z.shape[2] - 1)


def test_a_stream_of_chunks_keeps_its_cache_on_a_card_that_has_room_for_one(simulator, dry, leave_free, no_grad):
    vae = published(rows.WAN21)
    z = latents_of(vae, 13, 480, 832)
    leave_free(3.5 * GIB)  # The cache takes 1.9 GiB.
    before = simulator.transferred()
    assert sum(piece.shape[2] for piece in vae.decode_stream(z.split(1, 2))) == 13
    assert simulator.transferred() - before < GIB / 100


def test_a_host_with_too_little_memory_refuses_before_any_work(dry, leave_free, no_work):
    vae = published(rows.FLUX)
    z = latents_of(vae, 4096, 4096)
    leave_free(3 * GIB)
    assert vae.explain("decode", z.shape).host_memory > 8 * GIB
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    used = host_memory._figures(host_memory.PROC / "self" / "status")["VmData"] * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2 * GIB, limit[1]))
    try:
        with pytest.raises(
            vaezoo.BudgetError, match=r"needs [\d.]+ GiB of the host's memory, which has [\d.]+ GiB"
        ) as e:
            vae.decode(z)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limit)
    assert isinstance(e.value, torch.OutOfMemoryError)
    assert not vae.explain("decode", z.shape, e.value.minimum).bytes_moved


def test_a_card_that_is_too_small_even_so_refuses_before_any_work(dry, leave_free, no_work):
    vae = published(rows.FLUX)
    z = latents_of(vae, 4096, 4096)
    leave_free(GIB // 2)
    with pytest.raises(torch.OutOfMemoryError, match="on the device, which has"):
        vae.decode(z)


def test_a_captured_call_does_not_park(dry):
    vae = published(rows.FLUX)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(vaezoo.BudgetError):
        vae.explain("decode", (1, 16, 128, 128), GIB // 2)


def test_a_model_with_trainable_weights_parks_outside_no_grad(dry, leave_free):
    vae = published(rows.FLUX).requires_grad_()
    z = latents_of(vae, 1024, 1024)
    leave_free(GIB * 0.6)
    assert vae.explain("decode", z.shape).host_memory
    assert vae.decode(z).requires_grad


def test_the_swap_in_and_a_swapped_stream_park(quick_backend, always_parking, no_grad):
    ours, theirs = pair("wan")
    z = latents(ours, 3, batch=1, latent=(3, 2))
    expected = theirs.decode(z).sample
    ours.cuda()
    close(ours.decode(z.cuda()).sample.cpu(), expected, 1e-4)
    stock, host = (obj.model.cuda() for obj in Host(Wan, ()).pair())
    slots = new_slots()
    z = noise(1, 4, 3, 3, 2).cuda()
    close(stream(host.decoder, z.split(1, 2), slots), stream(stock.decoder, z.split(1, 2), new_slots()), 1e-4)
    assert places(slots[0]) == {"cpu"}


def test_the_node_parks_under_a_low_ceiling_and_hands_back_if_the_host_is_full(monkeypatch, quick_backend, tmp_path):
    warnings = []
    monkeypatch.setattr(logging.getLogger("vaezoo"), "warning", lambda _, reason: warnings.append(reason))
    comfy, path = stand_in.install(monkeypatch), tmp_path / "vae.safetensors"
    vae = small("kl", block_out_channels=(32, 32, 32), norm_num_groups=32)
    with published_as("sd15-vae", vae):
        vaezoo.save(vae, path, "comfyui")
    z = latents(vae, batch=1, latent=(64, 8))
    on_device = least_on_device(vae.cuda(), z.shape)
    with safetensors.safe_open(path, "pt") as file, torch.inference_mode():
        stock = comfy.sd.VAE(sd=safetensors.torch.load_file(path), metadata=file.metadata())
        expected = stock.decode(z)
        stock.device = stock.patcher.load_device = torch.device("cuda", 0)
        assert vaezoo.comfyui.swap(stock).memory_used_decode(z.shape, z.dtype) > on_device
        node = vaezoo.comfyui.swap(stock, on_device - 1)
        close(node.decode(z).cpu(), expected, 1e-4)
        assert not warnings
        monkeypatch.setattr(host_memory, "available", lambda: 1000)
        close(node.decode(z), expected, 1e-4)
        assert ["of the host's memory" in reason for reason in warnings] == [True]
