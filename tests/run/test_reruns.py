"""A backward pass that runs the model again equals the forward pass, or raises. A stream's always does."""

import contextlib

import pytest
import torch
from torch import nn

import vaezoo
from tests.zoo import close, gradients, latents, loss_of, same_gradients, small, smallest

BUDGET = {"max_memory": "64MiB"}


def streamed(vae, z, **options):
    return torch.cat(list(vae.decode_stream(z, **options)), 2 * (z.ndim == 5))


def test_dropout_in_bands_is_refused():
    vae = small("wan", dropout=0.3).train()
    z = latents(vae, 1, batch=1, latent=(32, 32))
    with pytest.raises(vaezoo.UsageError, match="dropout drops values at random"):
        vae.decode(z, max_memory=smallest(vae, "decode", z.shape)).sum().backward()


def test_an_adapter_that_was_off_in_the_forward_pass_is_refused():
    import peft

    model = peft.get_peft_model(small("kl"), peft.LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False))
    with model.disable_adapter():
        y = streamed(model, latents(model).requires_grad_())
    with pytest.raises(vaezoo.UsageError, match="adapters"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda vae: vae.decoder.conv_in.weight.mul_(2), "conv_in.weight was changed"),
        (lambda vae: vae.decoder.conv_out.weight.data.mul_(2), "other values"),
        (lambda vae: vae.decoder.conv_in.register_forward_hook(lambda *_: None), "hooks"),
        (lambda vae: vae.train(), "training mode"),
    ],
)
def test_a_change_between_the_passes_is_refused(change, words):
    vae = small("kl")
    y = streamed(vae, latents(vae))
    with torch.no_grad():
        change(vae)
    with pytest.raises(RuntimeError, match=words):
        y.sum().backward()


def test_a_second_derivative_is_refused():
    vae = small("kl")
    z = latents(vae).requires_grad_()
    with pytest.raises(vaezoo.UsageError, match="second derivative"):
        torch.autograd.grad(streamed(vae, z).square().sum(), z, create_graph=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_rerun_has_the_forward_passs_autocast(autocast):
    vae, found = small("kl"), []
    for decode in (vaezoo.Autoencoder.decode, streamed):
        vae.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            y = decode(vae, latents(vae))
        # Plain autograd should not run under autocast. The rerun must ignore it.
        with contextlib.nullcontext() if autocast or not found else torch.autocast("cpu", torch.bfloat16):
            y.backward(torch.ones_like(y))
        found.append(gradients(vae))
    same_gradients(*found, 0.05 if autocast else 1e-4)


def test_batch_norm_statistics_are_updated_once():
    plain, budgeted = (small("dc-bn").train() for _ in range(2))
    loss_of(plain.decode(latents(plain))).backward()
    loss_of(streamed(budgeted, latents(plain))).backward()
    torch.testing.assert_close(budgeted.state_dict(), plain.state_dict())


def test_a_block_of_the_users_own_is_named_under_a_budget_and_counted_without_one(no_grad):
    vae = small("kl")
    z = latents(vae)
    vae.decoder.mid_block = nn.Sequential(vae.decoder.mid_block, nn.Tanh())
    assert vae.estimate_memory("decode", z.shape) > 0
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.mid_block must be called"):
        vae.decode(z, **BUDGET)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_wrap_holds_with_any_padding_mode(mode, no_grad):
    vae = small("kl")
    for layer in vae.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = mode
    z = latents(vae)
    close(vae.decode(z.roll(1, -1), wrap="width"), vae.decode(z, wrap="width").roll(4, -1))
