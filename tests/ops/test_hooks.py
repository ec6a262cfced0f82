"""Speed is lost layer by layer, and only where it must be."""

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import vaezoo
from tests.zoo import FAMILIES, cases, close, every_family, latents, pixels, small, smallest
from vaezoo import _ops

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(("kind", "frames"), [("kl", 1), ("dc", 1), ("wan22", 1), ("wan", 9), ("cogvideox", 9)])
@pytest.mark.quick_cases("-1$")
def test_hooks_on_layers_fire_and_change_nothing(kind, frames, no_grad):
    vae = small(kind)
    x = pixels(vae, frames, latent=(5, 3))
    expected, fired = vae(x)[0], set()
    kinds = (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear, torch.nn.GroupNorm, _ops.PixelNorm, _ops.RMSNorm)
    layers = {m for name, m in vae.named_modules() if isinstance(m, kinds) and (frames > 1 or "time_conv" not in name)}
    for layer in layers:
        layer.register_forward_hook(lambda module, args, y: fired.add(module))
    budget = max(smallest(vae, "encode", x.shape), smallest(vae, "decode", vae.latent_shape(x.shape)))
    for options in ({}, {"max_memory": budget}):
        fired.clear()
        close(vae(x, **options)[0], expected)
        assert fired == layers


def test_a_hook_on_a_block_sees_whole_tensors(no_grad):
    vae, seen = small("kl"), []
    vae.decoder.mid_block.register_forward_hook(lambda module, args, y: seen.append(y.clone()))
    vae.decode(latents(vae))
    assert [y.shape for y in seen] == [(2, 16, 4, 6)]
    plan = vae.explain("decode", latents(vae).shape)
    assert (plan.route, plan.slow_layers) == ("whole", {"decoder.mid_block": "it has a hook"})
    assert plan.peak == vae.estimate_memory("decode", latents(vae).shape) > 0
    with pytest.raises(vaezoo.UsageError, match=r"max_memory never forms whole activations, but decoder\.mid_block"):
        vae.decode(latents(vae), max_memory="1GiB")


def test_a_hook_slows_its_own_layer_and_sees_its_whole_input_once():
    vae, seen = small("wan"), []
    z, layer = latents(vae, None, latent=(96, 96)), vae.decoder.conv_in
    before = work(vae, z)
    layer.register_forward_hook(lambda module, args, y: seen.append(y.shape))
    plan = vae.explain("decode", z.shape)
    assert (plan.route, list(plan.slow_layers)) == ("banded", ["decoder.conv_in"])
    # Called as it is, the layer also convolves its two frames of history.
    assert work(vae, z) - before == 2 * 2 * z[:, 0].numel() * layer.weight[:, :, 0].numel()
    assert seen == [(2, 16, 1, 96, 96)]


def test_a_hook_that_needs_all_rows_is_honoured_or_refused_under_a_budget():
    vae = small("wan")
    z = latents(vae, None, batch=1, latent=(64, 16))
    vae.decoder.up_blocks[-1].resnets[0].conv1.register_forward_hook(lambda module, args, y: y - y.mean())
    with vaezoo.backend("torch"):
        expected = vae.decode(z)
    close(vae.decode(z, max_memory="1GiB"), expected)
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.up_blocks\.2\.resnets\.0\.conv1 has a hook that changes"):
        vae.decode(z, max_memory=smallest(vae, "decode", z.shape))


def work(vae, z):
    with FlopCounterMode(display=False) as counter:
        vae.decode(z)
    return counter.get_total_flops()


def with_lora(vae):
    kinds = (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)
    targets = [name for name, m in vae.named_modules() if isinstance(m, kinds) and getattr(m, "groups", 1) == 1]
    return get_peft_model(vae, LoraConfig(r=1, lora_alpha=0.5, target_modules=targets, init_lora_weights=False))


def padding_with(mode):
    def change(vae):
        for module in vae.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                module.padding_mode = mode
                module._reversed_padding_repeated_twice = [n for n in reversed(module.padding) for _ in range(2)]

    return change


CPU = torch.device("cpu")
CHANGES = {
    "layerwise casting": lambda vae: apply_layerwise_casting(
        vae, torch.bfloat16, torch.float32, skip_modules_pattern=()
    ),
    "sequential offload": lambda vae: cpu_offload(vae, CPU),
    "leaf offload": lambda vae: apply_group_offloading(vae, CPU, offload_type="leaf_level"),
    "block offload": lambda vae: apply_group_offloading(vae.decoder, CPU, num_blocks_per_group=1),
    "merged lora": lambda vae: with_lora(vae).merge_adapter(),
    "lora": with_lora,
    **{mode: padding_with(mode) for mode in ("reflect", "circular", "replicate")},
}


ONE_OF_EACH_SORT = ("layerwise casting", "sequential offload", "lora", "reflect")


@pytest.mark.parametrize(
    ("kind", "change"),
    cases([(kind, change) for kind in FAMILIES for change in (CHANGES if kind in ("kl", "wan") else ONE_OF_EACH_SORT)]),
)
@pytest.mark.quick_cases("kl-(lora|seq|reflect|layerwise)")
def test_ordinary_changes_keep_the_route_and_the_saved_arithmetic(kind, change):
    vae, called = small(kind), small(kind)
    z = latents(vae, None, latent=(6, 5))
    with vaezoo.backend("torch"):
        before = work(vae, z)
    for model in (vae, called):
        torch.manual_seed(0)
        CHANGES[change](model)
    for module in called.modules():  # The same model with every layer and block called as it is.
        module.register_forward_hook(lambda *_: None)
    plan = vae.explain("decode", z.shape)
    assert (plan.route, plan.slow_layers) == ("tiled" if vae.arch.tiled else "banded", {})
    with vaezoo.backend("torch"):
        # An upsampler's input is padded here, and on so small a map its border is a visible share.
        assert work(vae, z) <= before * {"lora": 1.3, "reflect": 1.15, "circular": 1.15, "replicate": 1.15}.get(
            change, 1
        )
    for x in (z, latents(vae, 2, batch=1, latent=(3, 5)))[: 1 + vae.causal]:
        expected = called.decode(x)
        close(vae.decode(x), expected, 1e-4)
        close(vae.decode(x, max_memory=smallest(vae, "decode", x.shape)), expected, 1e-4)
        with vaezoo.backend("torch"):
            close(vae.decode(x), expected, 1e-4)


@pytest.mark.parametrize("change", ["sequential offload", "block offload", "lora", "reflect"])
@pytest.mark.quick_cases("block")
def test_those_changes_keep_the_fused_kernels(change):
    vae = small("wan", dim_mult=(1, 1), temperal_downsample=(True,))
    z = latents(vae, 2, batch=1, latent=(2, 3))
    CHANGES[change](vae)
    expected = vae.decode(z)
    with vaezoo.backend("torch" if torch.cuda.is_available() else "triton"):
        close(vae.decode(z), expected, 1e-4)


@every_family
def test_autocast_keeps_the_route_and_the_saved_arithmetic(kind):
    vae = small(kind)
    z = latents(vae, None)
    expected = vae.decode(z)
    with torch.autocast("cpu", torch.bfloat16):
        assert vae.explain("decode", z.shape).route == ("tiled" if vae.arch.tiled else "banded")
        close(vae.decode(z).float(), expected, 0.05)
        assert vae.decode(z).dtype == torch.bfloat16
        with vaezoo.backend("torch"):
            under_autocast = work(vae, z)
    with vaezoo.backend("torch"):
        assert under_autocast == work(vae, z)
