"""What torch's CUDA allocator hands out: within budgets, below diffusers, and on a card that is short of memory."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vaezoo
from benchmarks import allocator, gradients, rows
from tests.fake_gpu import without_values
from tests.zoo import every_causal, every_family, latents, small, smallest
from vaezoo._kernels import devices
from vaezoo._measure import peak_memory

pytestmark = pytest.mark.usefixtures("dry")
GIB = 1 << 30


def published(name):
    """Frozen and in bfloat16. Its weights have no values."""
    return vaezoo.create(name, device="meta", dtype=torch.bfloat16).to_empty(device="cuda").requires_grad_(False)


def latents_of(vae, *size, batch=1):
    return without_values(torch.empty(vae.latent_shape((batch, 3, *size)), dtype=vae.dtype, device="cuda"))


def fill_gaps():
    """Tensors that take up the large free blocks which earlier tests left between their live ones.

    The allocator hands out such a block whole, and counts it whole, if it is at most 1 MiB larger than the request.
    """
    if torch.cuda.get_allocator_backend() != "native":  # The other one has no blocks.
        return []
    torch.cuda.empty_cache()
    stream = torch.cuda.current_stream().cuda_stream
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_type"] == "large"]
    segments = [segment for segment in segments if (segment["device"], segment["stream"]) == (0, stream)]
    gaps = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps]


def working_memory(call, warm_up=None):
    """`warm_up` runs first, or else `call` itself: the kernels check themselves, and cuBLAS takes its workspace."""
    (warm_up or call)()
    fillers = fill_gaps()
    peak, y = peak_memory(call, "cuda")
    fillers.clear()
    return peak - y.nbytes


def test_working_memory_does_not_depend_on_the_gaps_that_other_tests_left():
    held = fill_gaps()
    held += [torch.empty(kibibytes << 10, dtype=torch.uint8, device="cuda") for kibibytes in (2048, 3840, 2048)]
    del held[-2]
    assert working_memory(lambda: torch.empty(3 << 20, dtype=torch.uint8, device="cuda")) == 0


@every_family
def test_a_budget_holds(kind, no_grad):
    vae = small(kind).cuda()
    z = without_values(latents(vae, batch=1, latent=(128, 128)).cuda())
    budget, corner = 2 * smallest(vae, "decode", z.shape), z[..., :4, :4]
    corners_budget = smallest(vae, "decode", corner.shape)
    peak = working_memory(
        lambda: vae.decode(z, max_memory=budget), warm_up=lambda: vae.decode(corner, max_memory=corners_budget)
    )
    assert peak <= budget


@every_family
def test_a_budget_holds_in_both_passes(kind):
    vae = small(kind).cuda().requires_grad_(False)
    z = without_values(latents(vae, batch=1, latent=(64, 64)).cuda()).requires_grad_()
    budget, grad = (
        2 * smallest(vae, "decode", z.shape, backward=True),
        without_values(z.new_ones(vae.pixel_shape(z.shape))),
    )
    peak = working_memory(lambda: torch.autograd.grad(vae.decode(z, max_memory=budget), z, grad)[0])
    assert peak - grad.nbytes <= budget


@pytest.mark.parametrize(
    ("name", "size", "backend"),
    [
        (rows.FLUX, (1024, 1024), "torch"),
        (rows.FLUX, (1024, 1024), "triton"),
        (rows.WAN21, (17, 480, 832), "torch"),
        (rows.COG, (17, 256, 384), "torch"),
        (rows.HUNYUAN15, (9, 256, 384), "torch"),
        (rows.DC, (1024, 1024), "torch"),
    ],
)
def test_a_budget_holds_without_cudnn(name, size, backend, without_cudnn):
    vae = published(name)
    z = latents_of(vae, *size)
    assert "cuDNN is switched off" in vae.explain("decode", z.shape).reason
    with vaezoo.backend(backend):
        assert working_memory(lambda: vae.decode(z, max_memory="2GiB")) <= 2 * GIB
        assert working_memory(lambda: vae.decode(z)) <= vae.estimate_memory("decode", z.shape)


@pytest.mark.parametrize(("name", "size"), [(rows.FLUX, (512, 512)), (rows.WAN21, (9, 256, 256))])
def test_a_budget_holds_in_both_passes_without_cudnn(name, size, without_cudnn):
    vae = published(name)
    z = latents_of(vae, *size).requires_grad_()
    budget, grad = smallest(vae, "decode", z.shape, backward=True), without_values(z.new_ones(vae.pixel_shape(z.shape)))
    peak = working_memory(lambda: torch.autograd.grad(vae.decode(z, max_memory=budget), z, grad)[0])
    assert peak - grad.nbytes <= budget


@pytest.mark.parametrize("row", rows.PEAKS, ids=lambda row: row.key)
def test_a_default_call_allocates_no_more_than_diffusers(row, leave_free):
    leave_free(23 * GIB)
    with allocator.model(row) as (vae, x):
        found = allocator.beside_diffusers(vae, row.task, x)
    assert found["vaezoo"]["bytes"] <= found["diffusers"]["bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("row", rows.GRADIENTS, ids=lambda row: row.key)
def test_gradients_through_a_published_decoder_fit_their_budget(row, leave_free):
    leave_free((2 * row.budget + 4) * GIB)
    found = gradients.within_budget(row)
    assert found["bytes"] <= row.budget * GIB
    assert found["ratio"] <= row.target


@pytest.mark.slow
def test_seedvr_decodes_a_long_1080p_clip_on_one_card_with_less_arithmetic(leave_free):
    leave_free(30 * GIB)
    found = allocator.upscaling(rows.UPSCALING)
    assert found["bytes"] <= rows.UPSCALING.budget * GIB
    assert found["ratio"] <= rows.UPSCALING.target


@every_causal
def test_offloaded_borders_leave_the_gpu(kind):
    vae, peaks = small(kind).cuda(), []
    z = without_values(latents(vae, 21, batch=1, latent=(32, 32)).cuda())
    for offload in (False, True):
        vae.set_checkpointing(True, offload=offload)
        peaks.append(peak_memory(lambda: vae.decode(z).sum().backward(), "cuda")[0])
    assert peaks[1] < peaks[0]


def test_borders_are_offloaded_in_a_clip_whose_backward_pass_is_counted(leave_free):
    vae = published(rows.WAN21).set_checkpointing(True, offload=True)
    z = latents_of(vae, 17, 256, 256).requires_grad_()
    leave_free(8 * GIB)
    vae.decode(z).sum().backward()
    assert z.grad.shape == z.shape


def test_eight_large_images_decode_at_once(leave_free):
    vae = published(rows.FLUX)
    leave_free(20 * GIB)
    assert vae.decode(latents_of(vae, 1024, 1024, batch=8)).shape == (8, 3, 1024, 1024)


@pytest.mark.each_allocator
@pytest.mark.parametrize(("name", "size"), [(rows.QWEN, (2048, 2048)), (rows.WAN21, (17, 480, 832))])
def test_a_card_that_is_short_of_memory_gets_a_plan_that_fits(name, size, leave_free):
    vae = published(name)
    z = latents_of(vae, *size)
    assert vae.estimate_memory("decode", z.shape) > 2 * GIB
    leave_free(1.5 * GIB)
    assert vae.estimate_memory("decode", z.shape) <= 1.5 * GIB
    assert vae.decode(z).shape[2:] == size


def test_the_callers_checkpoint_keeps_its_plan_when_the_free_memory_changes(leave_free):
    vae = published(rows.WAN21)
    z = latents_of(vae, 9, 256, 256).requires_grad_()
    before = vae.explain("decode", z.shape, backward=True)
    y = checkpoint(vae.decode, z, use_reentrant=False)
    leave_free(1.1 * before.peak)
    assert vae.explain("decode", z.shape, backward=True).peak < before.peak
    y.sum().backward()
    assert z.grad.shape == z.shape


@pytest.mark.each_allocator
def test_the_free_memory_is_within_the_share_that_the_process_may_use():
    vae = published(rows.QWEN)
    z = latents_of(vae, 2048, 2048)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GIB) / torch.cuda.mem_get_info()[1])
    try:
        assert 0.9 * GIB < devices.free_memory(torch.device("cuda")) < 1.2 * GIB
        assert vae.decode(z).shape == (1, 3, 2048, 2048)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_free_memory_has_the_allocators_cache_and_not_the_pools_of_cuda_graphs():
    device = torch.device("cuda")
    before = devices.free_memory(device)
    torch.empty(GIB, dtype=torch.uint8, device=device)
    assert devices.free_memory(device) == pytest.approx(before, abs=GIB / 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.zeros(GIB, dtype=torch.uint8, device=device)
    assert devices.free_memory(device) == pytest.approx(before - GIB, abs=GIB / 8)
    del graph


def test_a_short_stream_fits_where_only_the_clip_in_one_piece_does(leave_free):
    vae = published(rows.WAN21)
    z = latents_of(vae, 17, 480, 832)
    leave_free(1.5 * GIB)  # The cache alone would take 1.9 GiB.
    assert [piece.shape[2] for piece in vae.decode_stream(z)] == [17]
