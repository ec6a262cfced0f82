"""`prepack` saves the work on the weights, and is never stale."""

import copy
import gc
import weakref

import pytest
import torch

import vaezoo
from benchmarks import traffic
from tests.ops.test_hooks import with_lora
from tests.spies import Operations
from tests.zoo import WIDE, close, every_family, latents, small, smallest

pytestmark = pytest.mark.usefixtures("no_grad")


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.quick_cases("float32-kl")
def test_packed_weights_give_the_same_values_at_every_size_and_leave_the_state_dict(kind, dtype):
    # With random weights and heads of 4 channels, DC-AE's attention divides by nearly 0 at some positions, and so
    # magnifies bfloat16's rounding tenfold. The published heads have 32 channels.
    heads = {"attention_head_dim": 32} if (kind, dtype) == ("dc", torch.bfloat16) else {}
    plain = small(kind, **WIDE[kind], **heads).to(dtype)
    vae = copy.deepcopy(plain).prepack()
    for frames, sides in ((1, (12, 12)), (3, (3, 5)), (1, (12, 12)), (1, (12, 11))):
        z = latents(vae, frames, batch=1, latent=sides)
        close(vae.decode(z), plain.decode(z), 1e-4 if dtype == torch.float32 else 0.05)
    close(
        vae.decode(z, max_memory=smallest(vae, "decode", z.shape)),
        plain.decode(z),
        1e-4 if dtype == torch.float32 else 0.05,
    )
    torch.testing.assert_close(vae.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert all(weight.is_contiguous() for weight in vae.state_dict().values())


def test_a_packed_model_transforms_nothing_again(processor):
    processor("zen-3")
    vae = small("kl", **WIDE["kl"])
    z = latents(vae, batch=1, latent=(16, 16))

    def weight_transforms():
        with Operations() as seen:
            vae.decode(z)
        in_torch = sum(name == "mm" and args[0].shape[-1] == 9 for name, args in seen.calls)
        return in_torch + seen.count("native_weights") + seen.count("reorder")

    unpacked = weight_transforms()
    vae.prepack().decode(z)
    assert (weight_transforms(), unpacked > 0) == (0, True)
    vae.prepack(False)
    assert weight_transforms() == unpacked


def test_packing_saves_a_gpus_weight_work_too():
    vae, z = vaezoo.create("flux1-vae", device="meta", dtype=torch.bfloat16), torch.empty(1, 16, 32, 32, device="meta")
    with vaezoo.backend("triton"):
        before = traffic.counted(lambda: vae.decode(z))
        vae.prepack().decode(z)
        after = traffic.counted(lambda: vae.decode(z))
    assert after.other_bytes < before.other_bytes - 2 * sum(
        p.nbytes for p in vae.decoder.parameters() if p.ndim == 4 and p.shape[-1] == 3
    )


def scaled(weights, through=lambda weight: weight):
    for weight in weights:
        through(weight).mul_(0.9)


EDITS = {
    "in place": lambda vae: scaled(vae.parameters()),
    "through data": lambda vae: scaled(vae.parameters(), lambda weight: weight.data),
    "load": lambda vae: vae.load_state_dict({name: 0.9 * t for name, t in vae.state_dict().items()}),
    "assign": lambda vae: vae.load_state_dict({name: 0.9 * t for name, t in vae.state_dict().items()}, assign=True),
    "cast and back": lambda vae: vae.bfloat16().float(),
    "merge a lora": lambda vae: with_lora(vae).merge_and_unload(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.quick_cases("cpu")
def test_an_edit_shows_in_the_next_call(edit, backend):
    vae = small("wan", **WIDE["wan"]).prepack()
    z = latents(vae, 1, batch=1, latent=(12, 12))
    with vaezoo.backend(backend):
        before = vae.decode(z)
        EDITS[edit](vae)
        after = vae.decode(z)
    assert (after - before).abs().max() > 1e-3
    close(after, copy.deepcopy(vae).decode(z), 1e-4)


def test_moving_the_weights_frees_the_old_ones_and_gradients_are_unaffected():
    vae = small("kl", **WIDE["kl"]).prepack()
    z = latents(vae, batch=1, latent=(12, 12))
    vae.decode(z)
    with torch.enable_grad():
        vae.decode(z).sum().backward()
    assert all(p.grad is not None for p in vae.decoder.parameters())
    old = [weakref.ref(p.untyped_storage()) for p in vae.parameters()]
    vae.double()
    gc.collect()
    assert not any(storage() for storage in old)
