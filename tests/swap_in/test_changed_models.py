"""What a user did to a model is honoured or refused by name, by the swap-in's classes and by `swap`."""

import copy
import random

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from torch import nn

import vaezoo
import vaezoo.diffusers as ours
from tests.swap_in.pairs import CURRENT, decoded, encoded, every_family, every_model, kinds, pair, short_latents, stock
from tests.zoo import close, latents, oracle, pixels, small

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)


def hook(vae, path):
    vae.get_submodule(path).register_forward_hook(lambda module, inputs, y: y * 0.5 if torch.is_tensor(y) else None)


def patch_forward(vae, path):
    layer = vae.get_submodule(path)
    original = layer.forward
    layer.forward = lambda *args, **kwargs: original(*args, **kwargs) + 0.25


def patch_conv_forward(vae, path):
    layer = vae.get_submodule(path)
    layer._conv_forward = lambda x, weight, bias: type(layer)._conv_forward(layer, x, weight.flip(-1), bias)


def scale_weight(vae, path):
    layer = vae.get_submodule(path)
    layer.weight = nn.Parameter(layer.weight * 1.5)


def drop_bias(vae, path):
    vae.get_submodule(path).bias = None


def wrap_around(vae, path):
    vae.get_submodule(path).padding_mode = "circular"


def other_kernel(vae, path):
    old = vae.get_submodule(path)
    torch.manual_seed(0)
    vae.set_submodule(path, nn.Conv2d(old.in_channels, old.out_channels, 5, padding=4, dilation=2))


def followed_by_tanh(vae, path):
    vae.set_submodule(path, nn.Sequential(vae.get_submodule(path), nn.Tanh()))


def remove(vae, path):
    vae.set_submodule(path, nn.Identity())


def larger_eps(vae, path):
    vae.get_submodule(path).eps = 0.3


def weight_norm(vae, path):
    nn.utils.parametrizations.weight_norm(vae.get_submodule(path))


def keeps_sides(layer):
    return type(layer) is nn.Conv2d and layer.stride == (1, 1) and layer.padding == (1, 1)


CHANGES = {
    hook: lambda layer: not list(layer.children()),
    patch_forward: lambda layer: isinstance(layer, (*CONVOLUTIONS, nn.GroupNorm, nn.Linear)),
    # diffusers ignores this patch on H3's causal layers, where we honour it.
    patch_conv_forward: lambda layer: isinstance(layer, CONVOLUTIONS) and "H3" not in type(layer).__name__,
    scale_weight: lambda layer: isinstance(layer, (*CONVOLUTIONS, nn.GroupNorm, nn.Linear)),
    drop_bias: lambda layer: isinstance(layer, (*CONVOLUTIONS, nn.Linear)),
    wrap_around: lambda layer: isinstance(layer, CONVOLUTIONS) and any(layer.padding),
    other_kernel: keeps_sides,
    followed_by_tanh: lambda layer: keeps_sides(layer) or isinstance(layer, nn.GroupNorm),
    remove: lambda layer: isinstance(layer, nn.GroupNorm | nn.SiLU | nn.ReLU),
    larger_eps: lambda layer: isinstance(layer, nn.GroupNorm),
    weight_norm: lambda layer: isinstance(layer, CONVOLUTIONS),
}


def random_changes(theirs, mine, seed):
    rng, shared = random.Random(seed), dict(mine.named_modules())
    options = {
        change: [path for path, layer in theirs.named_modules() if path in shared and fits(layer)]
        for change, fits in CHANGES.items()
    }
    chosen = rng.sample([change for change in CHANGES if options[change]], 3)
    return {rng.choice(options[change]): change for change in chosen}


@every_family
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
def test_random_changes_give_diffusers_values_or_one_of_our_errors(kind, seed, no_grad):
    mine, theirs = pair(kind)
    changes, x, z = random_changes(theirs, mine, f"{kind}{seed}"), pixels(mine, 5), short_latents(mine)
    for path, change in changes.items():
        change(mine, path)
        change(theirs, path)
    expected = encoded(theirs, x), decoded(theirs, z)

    def budgeted():
        mine.set_max_memory("1GiB")
        return mine

    for twin in (lambda: mine, lambda: ours.swap(theirs), budgeted):
        try:
            vae = twin()
            results = encoded(vae, x), decoded(vae, z)
        except vaezoo.UsageError as error:
            assert any(path in str(error) for path in changes), (changes, error)
        else:
            for result, wanted in zip(results, expected):
                close(result, wanted, 1e-4)


@every_model
def test_swap_takes_a_bare_model_of_either_library(kind, no_grad):
    theirs, native = stock(kind), small(kind)
    x, z = pixels(native), latents(native)
    for old in (theirs, native):
        new = ours.swap(old)
        assert isinstance(new, type(theirs)) and isinstance(new, vaezoo.Autoencoder)
        assert ours.swap(new) is new and not any(module.training for module in new.modules())
        assert {id(p) for p in new.parameters()} == {id(p) for p in old.parameters()}
        close(encoded(new, x), encoded(theirs, x))
        close(decoded(new, z), decoded(theirs, z))


@every_family
@pytest.mark.parametrize("how", ["model", "sequential", "casting"])
@pytest.mark.quick_cases("kl")
def test_swap_works_after_offloading_or_casting(kind, how, no_grad):
    theirs, z = stock(kind), latents(small(kind))
    if how == "model":
        cpu_offload_with_hook(theirs, torch.device("cpu"))
    elif how == "sequential":
        cpu_offload(theirs, torch.device("cpu"))
    else:
        theirs.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    expected, new = decoded(theirs, z), ours.swap(theirs)
    for _ in range(2):
        close(decoded(new, z), expected)
    assert {(p.is_meta, p.dtype) for p in new.parameters()} == {(p.is_meta, p.dtype) for p in theirs.parameters()}
    assert hasattr(new, "_hf_hook") == (how != "casting")


@pytest.mark.skipif(not CURRENT, reason="This diffusers offloads by groups only with an accelerator.")
def test_swap_says_what_to_move_for_group_offloading():
    theirs = stock("kl")
    theirs.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(vaezoo.UsageError, match="Call swap before the line that switches group offloading on"):
        ours.swap(theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda vae: setattr(vae.decoder.mid_block.resnets[0], "output_scale_factor", 2),
            "resnets.0 has a changed output_scale",
        ),
        (lambda vae: hook(vae, "decoder.mid_block"), "vae.decoder.mid_block is hooked"),
        (lambda vae: setattr(vae, "decode", lambda z: z), "vae is hooked or patched"),
        (lambda vae: setattr(vae.decoder, "extra", nn.Tanh()), "vae.decoder.extra was added"),
        (lambda vae: remove(vae, "decoder.mid_block"), "vae.decoder.mid_block was replaced"),
    ],
)
def test_swap_names_what_it_cannot_carry(change, message):
    theirs = stock("kl")
    change(theirs)
    with pytest.raises(vaezoo.UsageError, match=message):
        ours.swap(theirs)


@kinds("kl", "wan", "dc")
def test_a_patch_of_the_convolution_class_is_called(kind, monkeypatch, no_grad):
    mine, theirs = pair(kind)
    z, original = latents(mine), nn.Conv2d._conv_forward
    before = decoded(mine, z)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, w, b: original(self, x, w.flip(-1), b))
    close(decoded(mine, z), decoded(theirs, z))
    assert not torch.allclose(decoded(mine, z), before, atol=1e-3)


def test_dynamic_quantisation(no_grad):
    mine, theirs = (torch.ao.quantization.quantize_dynamic(vae, {nn.Linear}) for vae in pair("kl"))
    close(decoded(mine, latents(mine)), decoded(theirs, latents(mine)), 1e-2)


def test_a_forward_written_for_diffusers_halves(no_grad):
    def forward(self, z, latent_embeds=None):
        x = self.mid_block(self.conv_in(z), None)
        for block in self.up_blocks:
            x = block(x, None) * 0.9
        return self.conv_out(self.conv_act(self.conv_norm_out(x)))

    mine, theirs = pair("kl")
    for vae in (mine, theirs):
        vae.decoder.forward = forward.__get__(vae.decoder)
    close(decoded(mine, latents(mine)), decoded(theirs, latents(mine)))


def test_end_layers_of_other_widths_are_used_and_saved(tmp_path, no_grad):
    mine, theirs = pair("kl")
    first, last = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 4, 3, padding=1)
    for vae in (mine, theirs):
        vae.encoder.conv_in, vae.decoder.conv_out = copy.deepcopy(first), copy.deepcopy(last)
    x = pixels(mine)
    assert x.shape[1] == 4
    vaezoo.save(mine, tmp_path)
    for vae in (mine, ours.load(tmp_path), ours.swap(theirs)):
        close(vae(x).sample, theirs(x).sample)


def test_load_gives_the_class_that_pipelines_take():
    vae = ours.load("demo-vae", dtype=torch.bfloat16)
    assert (type(vae), vae.dtype, len(vae.config.latents_mean)) == (ours.AutoencoderKLWan, torch.bfloat16, 16)
    with pytest.raises(vaezoo.UsageError, match="no swap-in for TAEHV"):
        ours.swap(small("taehv"))


def test_what_a_trainer_keeps_on_the_model_comes_along():
    theirs = oracle(small("wan"))
    theirs.register_buffer("mean", torch.ones(3))
    theirs.decoder.register_buffer("scratch", torch.ones(2), persistent=False)
    theirs.gain, theirs.note = torch.nn.Parameter(torch.ones(())), "mine"
    ours = vaezoo.diffusers.swap(theirs)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert (ours.gain is theirs.gain, ours.note, ours.double().decoder.scratch.dtype) == (True, "mine", torch.float64)


def test_the_models_budget_reaches_every_call(no_grad):
    vae = vaezoo.diffusers.swap(oracle(small("wan")))
    x, z = pixels(vae), latents(vae)
    vae.set_max_memory(1)
    for call in (
        lambda: next(vae.decode_stream(z)),
        lambda: vae.decode_step(z, {}),
        lambda: vae.encode_step(x, {}),
        lambda: vae.estimate_memory("decode", z.shape),
        lambda: vae.explain("encode", x.shape),
    ):
        with pytest.raises(vaezoo.BudgetError):
            call()
