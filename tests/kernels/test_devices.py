"""What the GPU path does that shows without a CUDA device. `tests/cuda/` has the rest."""

import pytest
import torch

import vaezoo
from tests.spies import Operations
from tests.zoo import close, latents, least
from vaezoo._kernels import devices

GPU = torch.device("cuda:0")


def test_rocm_gets_the_layout_that_it_takes(monkeypatch):
    from vaezoo._kernels.select import select

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.delenv("PYTORCH_MIOPEN_SUGGEST_NHWC", raising=False)
    assert not select(GPU, torch.bfloat16).backend.channels_last
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    assert devices.why_not_channels_last(GPU) is None


@pytest.mark.parametrize(("version", "is_faulty"), [(90701, False), (90800, True), (91400, True), (91500, False)])
def test_the_versions_of_cudnn_with_broken_3d_kernels_are_known(version, is_faulty):
    assert (version in devices.FAULTY_CUDNN_VERSIONS) == is_faulty


@pytest.mark.parametrize(
    ("message", "lacks_memory"),
    [
        ("MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)", True),
        ("Invalid buffer size: 20.25 GB", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("UR backend failed. UR backend returns:39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_lack_of_memory_is_recognised_in_a_plain_runtime_error(message, lacks_memory):
    assert devices.is_out_of_memory(RuntimeError(message)) == lacks_memory


def test_pointwise_convolutions_stay_convolutions_in_float32_which_have_tf32(no_grad):
    pytest.importorskip("triton")
    vae = least("wan").to("meta")
    with vaezoo.backend("triton"), Operations() as seen:
        vae.decode(latents(vae, None, latent=(16, 16)).to("meta"))
    assert not [args for name, args in seen.calls if name in ("mm", "addmm") and len(args[-2]) > 16]


def test_each_weight_is_laid_out_once_in_a_call_and_not_saved_for_a_frozen_one():
    pytest.importorskip("triton")
    vae, copies, saved = least("wan").to("meta").requires_grad_(False), [], []
    for frames in (7, 19):
        with vaezoo.backend("triton"), Operations() as seen:
            vae.decode(latents(vae, frames, latent=(32, 32)).to("meta"))
        copies.append(sum(name == "clone" and args[0].shape[1:-1] == (3, 3, 3) for name, args in seen.calls))
    assert copies[0] == copies[1] > 0
    with vaezoo.backend("triton"), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), id):
        vae.decode(latents(vae, 3).to("meta").requires_grad_())
    assert saved
    assert not [shape for shape in saved if shape[2:] == (3, 3, 3)]


def test_a_model_made_under_inference_mode_is_prepacked():
    from vaezoo._ops import packing

    with torch.inference_mode():
        vae = least("kl")
        z = latents(vae)
        expected = vae.decode(z)
        close(vae.prepack().decode(z), expected)
        with Operations() as seen:
            vae.decode(z)
        assert packing.packs(vae.decoder.conv_in)
        assert not seen.count("avg_pool")  # The upsampler's merged weights are kept.
        vae.decoder.conv_out.weight.mul_(2)
        assert not torch.allclose(vae.decode(z), expected)


def test_statistics_are_copied_to_the_device_once():
    vae = least("wan")
    z = latents(vae).to("meta")
    vae.normalize(z)
    with Operations() as seen:
        vae.denormalize(vae.normalize(z))
    assert not seen.count("_to_copy") + seen.count("lift_fresh")
