"""A backward pass that runs the model again equals the forward pass, or raises. A stream's always does."""

import contextlib

import pytest
import torch
from torch import nn

import vaezoo
from tests.zoo import close, gradients, latents, least, loss_of, same_gradients, small, smallest
from vaezoo._run import execute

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
        (lambda vae: vae.decoder.conv_out.weight.data.mul_(1.0001), "conv_out.weight has other values"),
        (lambda vae: vae.decoder.conv_out.weight.register_hook(torch.neg), "conv_out.weight has a gradient hook"),
        (lambda vae: vae.decoder.conv_in.register_forward_hook(lambda *_: None), "hooks.* of decoder.conv_in "),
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


def test_a_change_is_refused_where_a_budget_makes_the_call_checkpoint():
    vae = small("kl")
    z = latents(vae, batch=1, latent=(16, 16))
    budget = vae.estimate_memory("decode", z.shape, backward=True) - 1
    assert "recomputing each block" in vae.explain("decode", z.shape, budget, backward=True).reason
    y = vae.decode(z, max_memory=budget)
    with torch.no_grad():
        vae.decoder.mid_block.resnets[0].conv1.bias.add_(1)
    with pytest.raises(vaezoo.UsageError, match=r"conv1\.bias was changed"):
        y.sum().backward()


def test_an_input_or_a_cache_that_was_changed_in_place_is_refused():
    vae = least("wan")
    z = latents(vae, 1, batch=1, latent=(8, 8))
    with torch.no_grad():
        cache = vae.decode_step(z, {})[1]
    budget = vae.estimate_memory("decode", (1, 16, 2, 8, 8), "1GiB")
    for changed in (z, cache["decoder.conv_in"]):
        y, _ = vae.decode_step(z, cache, max_memory=budget)
        changed.add_(1e-6)
        with pytest.raises(vaezoo.UsageError, match="changed in place"):
            y.sum().backward()


def test_a_hook_that_was_there_for_a_part_of_a_stream_is_refused():
    vae = least("wan")
    pieces = vae.decode_stream(latents(vae, 2, latent=(2, 2)))
    first = next(pieces)
    with vae.decoder.conv_in.register_forward_hook(lambda module, args, y: y * 1.00001):
        second = next(pieces)
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.conv_in were changed during the stream"):
        (first.sum() + second.sum()).backward()


@pytest.mark.parametrize(
    ("dtype", "change"), [(torch.float64, 1e-7), (torch.float32, 0.003), (torch.float16, 0.05), (torch.bfloat16, 0.2)]
)
def test_a_change_that_only_shows_in_the_output_is_refused(dtype, change):
    vae, strength = least("kl").to(dtype), torch.ones((), dtype=dtype)
    vae.decoder.conv_out.register_forward_hook(lambda module, args, y: y * strength)
    y = streamed(vae, latents(vae, latent=(2, 2)))
    strength.data += change  # torch keeps no record of this.
    with pytest.raises(vaezoo.UsageError, match="now gives other values"):
        y.sum().backward()


def test_rounding_to_the_callers_dtype_is_no_change():
    vae = least("kl").requires_grad_(False)
    z = latents(vae).requires_grad_()
    (found,) = torch.autograd.grad(streamed(vae, z, output_dtype=torch.bfloat16).sum(), z)
    close(found, torch.autograd.grad(vae.decode(z).sum(), z)[0], 1e-4)


def test_two_leaves_that_autograd_gives_one_gradient_each_get_their_own():
    vae = least("wan").double().requires_grad_(False)
    z = latents(vae, 3, latent=(2, 2)).double()
    first, second = (torch.zeros_like(z[:, :, :1], requires_grad=True) for _ in range(2))
    vae.post_quant_conv.register_forward_hook(lambda module, args, y: y + first + second)
    expected = torch.autograd.grad(vae.decode(z).sum(), (first, second))
    torch.testing.assert_close(torch.autograd.grad(streamed(vae, z).sum(), (first, second)), expected)


def test_a_chunk_without_a_gradient_passes_on_that_of_the_chunks_before_it():
    vae = least("wan").double().requires_grad_(False)
    first, second = latents(vae, 3, latent=(2, 2)).double().split([1, 2], 2)
    first.requires_grad_()
    expected = torch.autograd.grad(loss_of(vae.decode(torch.cat([first, second], 2))), first)
    found = torch.autograd.grad(loss_of(torch.cat(list(vae.decode_stream(iter([first, second]))), 2)), first)
    torch.testing.assert_close(found, expected)


def test_a_step_of_a_stream_that_ran_out_of_memory_is_tried_again_with_its_gradient(monkeypatch):
    vae = least("wan").double().requires_grad_(False)
    z = latents(vae, 5, batch=1, latent=(2, 2)).double().requires_grad_()
    expected, chunks, run_chunk = torch.autograd.grad(loss_of(vae.decode(z)), z), [], execute.run_chunk

    def failing_once(*arguments, **keywords):
        chunks.append(1)
        if len(chunks) == 4:
            raise torch.OutOfMemoryError("out of memory")
        return run_chunk(*arguments, **keywords)

    monkeypatch.setattr(execute, "run_chunk", failing_once)
    y = torch.cat(list(vae.decode_stream(iter(z.split([2, 3], 2)))), 2)
    assert len(chunks) == 7
    torch.testing.assert_close(torch.autograd.grad(loss_of(y), z), expected)


def test_a_step_with_gradients_is_not_split_over_a_group():
    vae = least("wan")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        with pytest.raises(vaezoo.UsageError, match="split over a group records no gradient"):
            vae.decode_step(latents(vae, 1), {}, group=torch.distributed.group.WORLD)
    finally:
        torch.distributed.destroy_process_group()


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


def test_a_batch_norm_in_training_gets_its_whole_batch_under_a_budget(no_grad):
    vae = small("dc-bn").train()
    z = latents(vae, latent=(2, 2))
    close(vae.decode(z, max_memory=smallest(vae, "decode", z.shape)), vae.decode(z))


def test_a_frozen_weight_that_was_changed_in_place_is_refused():
    vae = least("kl").requires_grad_(False)
    y = vae.decode(latents(vae).requires_grad_())
    vae.decoder.conv_in.weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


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
