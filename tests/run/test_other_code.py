"""With other people's code in a model, a gradient is plain autograd's, or the call raises and names the layer."""

import copy
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import vaezoo
from tests.run import intrusions
from tests.zoo import (
    FAMILIES,
    call,
    close,
    every_model,
    gradients,
    input_for,
    latents,
    least,
    loss_of,
    on,
    pixels,
    same_gradients,
    smallest,
)
from vaezoo._kernels import devices
from vaezoo._measure import peak_memory
from vaezoo._ops import Block, scope
from vaezoo._ops.witness import Witness

pytestmark = pytest.mark.filterwarnings("ignore:max_memory is", "ignore:Full backward hook")


def streamed(vae, z, **options):
    return torch.cat(list(vae.decode_stream(z, **options)), 2 * (z.ndim == 5))


def with_little_free_memory(vae, direction, x):
    with mock.patch.object(devices, "free_memory", return_value=1 << 16):
        return call(vae, direction, x)


def within_the_least_budget(vae, direction, x):
    return call(vae, direction, x, max_memory=smallest(vae, direction, x.shape, backward=True))


def within_the_budget_of_the_forward_pass(vae, direction, x):
    return call(vae, direction, x, max_memory=smallest(vae, direction, x.shape))


def within_a_generous_budget(vae, direction, x):
    return call(vae, direction, x, max_memory="1GiB")


def checkpointed(vae, direction, x):
    return call(vae.set_checkpointing(True), direction, x)


def as_a_stream(vae, direction, x):
    return streamed(vae, x) if direction == "decode" else within_a_generous_budget(vae, direction, x)


WAYS = (
    *(with_little_free_memory, within_the_least_budget, within_the_budget_of_the_forward_pass),
    *(within_a_generous_budget, checkpointed, as_a_stream),
)


def run_with(intrude, way, kind, seed):
    """The output and all gradients, or else the error; and the paths of the layers with the code."""
    draw = random.Random(seed)
    direction = draw.choice(["decode", "decode", "encode"])
    vae = least(kind).double().requires_grad_(draw.random() < 0.5)
    x = input_for(vae, direction, 3, batch=2, latent=(2, 3)).double().requires_grad_(draw.random() < 0.7)
    it = intrusions.Intrusion(getattr(vae, f"{direction}r"), f"{direction}r", draw)
    intrude(it)
    torch.manual_seed(seed)
    try:
        y = way(vae, direction, x)
        loss = loss_of(y) + sum(feature.square().sum() for feature in it.features) / 100
        it.between_passes(it)
        if loss.requires_grad:
            loss.backward()
    except vaezoo.UsageError as error:
        return error, it.paths
    others = {f"tensor {n}": t.grad for n, t in enumerate([x, *it.trainables]) if t.grad is not None}
    return (y.detach(), {name: grad for name, grad in (gradients(vae) | others).items() if grad.any()}), it.paths


def assert_right_or_named(intrude, ways, kind, seed):
    (expected, expected_grads), _ = run_with(intrude, call, kind, seed)
    for way in ways:
        result, paths = run_with(intrude, way, kind, seed)
        if isinstance(result, Exception):
            assert way is not with_little_free_memory, result
            assert any(path in str(result) for path in paths), (way.__name__, result)
            is_rerun = isinstance(result, RuntimeError)
            assert not (is_rerun and intrude in intrusions.NEVER_REFUSED_BY_A_RERUN), (way.__name__, result)
            continue
        y, grads = result
        close(y, expected, 1e-10)
        largest = max((grad.abs().max() for grad in expected_grads.values()), default=0)
        for name in grads.keys() | expected_grads.keys():
            difference = grads.get(name, 0) - expected_grads.get(name, 0)
            assert difference.abs().max() <= 1e-9 * largest, (way.__name__, name)


@pytest.mark.parametrize("intrude", intrusions.ALL)
def test_a_gradient_is_right_or_the_call_names_the_layer(intrude):
    """A stream always runs the model again, and needs no search for a budget."""
    assert_right_or_named(intrude, [with_little_free_memory, as_a_stream], "kl", seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("intrude", intrusions.ALL)
def test_that_holds_for_clips_and_for_every_option(intrude):
    assert_right_or_named(intrude, WAYS, "wan", seed=intrusions.ALL.index(intrude))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "wan"])
def test_that_holds_in_every_family(kind):
    draw = random.Random(kind)
    for intrude in (intrusions.mixing, *draw.sample(intrusions.ALL, 2)):
        assert_right_or_named(intrude, [with_little_free_memory, *draw.sample(WAYS[1:], 2)], kind, draw.randrange(99))


@every_model
def test_the_witness_sees_every_module_that_is_called_and_knows_the_weights_of_blocks(kind, monkeypatch):
    vae, fired, witnessed, first_run = least(kind), set(), set(), Witness.first_run
    monkeypatch.setattr(Witness, "first_run", lambda self, m, *rest: witnessed.add(m) or first_run(self, m, *rest))
    for module in vae.modules():
        if module is not vae:
            module.register_forward_hook(lambda module, *_: fired.add(module))
        if isinstance(module, Block):
            assert module._parameters.keys() <= set(module.own_weights)
    vae.set_checkpointing(True)(pixels(vae, 5, batch=1, latent=(2, 2)))
    names = {module: name for name, module in vae.named_modules()}
    assert fired and [names[module] for module in fired - witnessed] == []
    assert scope.current().witness is None


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("way", [call, as_a_stream, within_the_least_budget])
def test_a_computed_weight_has_the_gradient_of_a_parameter(name, way):
    vae = least("kl").requires_grad_(False)
    z, layer = latents(vae, latent=(16, 16)), vae.decoder.conv_in
    weight = getattr(layer, name).requires_grad_()
    (expected,) = torch.autograd.grad(loss_of(vae.decode(z)), weight)
    delta = torch.zeros_like(weight, requires_grad=True)
    delattr(layer, name)
    setattr(layer, name, weight.detach() + delta)
    same_gradients({"": torch.autograd.grad(loss_of(way(vae, "decode", z)), delta)[0]}, {"": expected})


def test_functional_call_is_never_refused_for_lack_of_memory(monkeypatch):
    vae = least("kl").double()
    z, weights = latents(vae).double(), {name: 0.9 * weight for name, weight in vae.named_parameters()}
    found = []
    for free in (None, 1 << 16):
        monkeypatch.setattr(devices, "free_memory", lambda device, free=free: free)
        y, _ = torch.func.functional_call(vae, weights, (), {"latents": z})
        found.append(torch.autograd.grad(loss_of(y), vae.decoder.conv_in.weight, retain_graph=True)[0])
    close(*found, 1e-10)


def test_the_gradient_of_a_tensor_between_a_hook_and_its_leaves_is_refused():
    vae = least("kl")
    z = latents(vae).requires_grad_() * 2
    style = z.mean()
    vae.decoder.conv_in.register_forward_hook(lambda module, args, y: y * style)
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.conv_in uses a computed tensor"):
        torch.autograd.grad(streamed(vae, z).sum(), z)


def test_a_loss_on_features_alone_is_refused_in_a_stream_of_chunks():
    vae, features = least("wan").requires_grad_(False), []
    vae.decoder.conv_out.register_forward_hook(lambda module, args, y: features.append(y))
    first, second = latents(vae, 2, latent=(2, 2)).split(1, 2)
    list(vae.decode_stream(iter([first.requires_grad_(), second])))
    with pytest.raises(vaezoo.UsageError, match=r"activation that the code on decoder\.conv_out took"):
        torch.autograd.grad(features[-1].sum(), first)


@pytest.mark.slow
def test_a_compiled_model_with_a_hook_keeps_its_gradient_in_a_stream():
    vae, gain = least("kl").requires_grad_(False), torch.ones((), requires_grad=True)
    vae.decoder.conv_in.register_forward_hook(lambda module, args, y: y * gain)
    (expected,) = torch.autograd.grad(loss_of(vae.decode(latents(vae))), gain)
    close(torch.autograd.grad(loss_of(streamed(vae.compile(backend="eager"), latents(vae))), gain)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_slightly_changed_strength_is_noticed_in_half_precision(dtype, as_tensor):
    vae, strength = least("kl").to(dtype), [torch.ones(()) if as_tensor else 1.0]
    vae.decoder.conv_in.register_forward_hook(lambda module, args, y: y + 0.01 * strength[0] * y.tanh())
    z = latents(vae, latent=(2, 2)).requires_grad_()
    streamed(vae, z).sum().backward()
    y = streamed(vae, z)
    strength[0] *= 1.01
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.conv_in now computes something else"):
        y.sum().backward()


def test_a_hook_that_changes_its_input_in_place_is_witnessed():
    vae, strength = least("kl"), [1.0]
    vae.decoder.conv_out.register_forward_hook(lambda module, args, y: (y[:, :1].mul_(strength[0]), None)[1])
    y = streamed(vae, latents(vae))
    strength[0] = 1.00001
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.conv_out now computes something else"):
        y.sum().backward()


def test_checkpointing_notices_a_change_in_a_blocks_last_operation():
    vae, strength = least("kl").set_checkpointing(True), [1.0]
    layer = vae.decoder.mid_block.resnets[0].conv2
    layer.register_forward_hook(lambda module, args, y: torch.tanh(y * strength[0]))
    y = vae.decode(latents(vae))
    strength[0] = 1.01
    with pytest.raises(vaezoo.UsageError, match=r"resnets\.0\.conv2 now computes something else"):
        y.sum().backward()


def test_checkpointing_gives_a_feature_loss_its_gradient_after_the_hook_is_removed():
    found = []
    for checkpoints in (False, True):
        vae, features = least("kl").double().set_checkpointing(checkpoints), []
        layer = vae.decoder.mid_block.resnets[0].norm1
        with layer.register_forward_hook(lambda module, args, y, features=features: features.append(y)):
            y = vae.decode(latents(vae))
        (loss_of(y) + loss_of(features[0])).backward()
        found.append(gradients(vae))
    same_gradients(*found, 1e-10)


def test_a_hook_that_keeps_the_first_chunks_activation_is_refused():
    vae, kept = least("wan").requires_grad_(False), {}
    vae.decoder.conv_out.register_forward_hook(lambda module, args, y: y + 0 * kept.setdefault("first", y.mean()))
    y = streamed(vae, latents(vae, 2, latent=(2, 2)).requires_grad_())
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.conv_out uses an activation of another layer, or of an"):
        y.sum().backward()


def with_parametrization(layer):
    parametrize.register_parametrization(layer, "weight", adapter := intrusions.Switchable(layer.weight))
    return lambda: setattr(intrusions.Switchable, "enabled", False) or adapter


def with_property(layer):
    scales = [2.0]
    stored = property(lambda self: self._parameters["weight"] * scales[0])
    layer.__class__ = type("Scaled", (type(layer),), {"weight": stored})
    return lambda: scales.insert(0, 1.0)


def with_own_call(layer):
    scales = [2.0]
    layer.__class__ = type("Scaled", (type(layer),), {"__call__": lambda self, x: self.forward(x) * scales[0]})
    return lambda: scales.insert(0, 1.0)


@pytest.mark.parametrize("change", [with_parametrization, with_property, with_own_call])
def test_code_that_is_switched_off_stops_acting(change, monkeypatch, no_grad):
    monkeypatch.setattr(intrusions.Switchable, "enabled", True)
    vae = least("kl")
    z = latents(vae)
    with vaezoo.backend("torch"):
        expected, switch_off = vae.decode(z), change(vae.decoder.conv_out)
        assert all((vae.decode(z) - expected).abs().max() > 0.01 for _ in range(3))
        switch_off()
        close(vae.decode(z), expected)
    assert list(vae.explain("decode", z.shape).slow_layers) == ["decoder.conv_out"]


def test_a_subclass_of_a_block_is_not_replayed(no_grad):
    vae, calls = least("ltx"), []
    block = vae.decoder.mid_block.resnets[0]
    shortcut = lambda self, x, channels: calls.append(1) or x  # noqa: E731
    block.__class__ = type("Mine", (type(block),), {"_shortcut": shortcut, "__module__": __name__})
    with vaezoo.backend("torch"):
        for _ in range(4):
            vae.decode(latents(vae, 1, latent=(2, 2)))
    assert len(calls) == 4


@on("wan", "kl", "h3")
def test_what_a_hook_sees_does_not_depend_on_the_free_memory(kind, monkeypatch, no_grad):
    vae, seen = least(kind), {}
    layer = [m for m in vae.decoder.modules() if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear)][-1]
    z = latents(vae, 4, latent=(20, 8) if kind == "h3" else (16, 4))
    layer.register_forward_hook(lambda module, args, y: seen[free].append(y.shape))
    for free in (None, 1 << 16):
        seen[free] = []
        monkeypatch.setattr(devices, "free_memory", lambda device, free=free: free)
        with vaezoo.backend("torch"):
            vae.decode(z)
    assert seen[None] == seen[1 << 16]


def test_a_random_parametrization_is_not_drawn_for_each_band(no_grad):
    vae = least("wan")
    z = latents(vae, None, batch=1, latent=(64, 16))
    parametrize.register_parametrization(vae.decoder.up_blocks[-1].resnets[0].conv1, "weight", nn.Dropout(0.1).train())
    vae.decoder.up_blocks[-1].resnets[0].conv1.train()
    with pytest.raises(vaezoo.UsageError, match=r"resnets\.0\.conv1 computes other weights"):
        vae.decode(z, max_memory=smallest(vae, "decode", z.shape))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"lora_dropout": 0.2}, {"use_dora": True}], ids=str)
def test_pefts_other_loras_are_a_known_kind_and_work_within_a_budget(settings, monkeypatch):
    import peft

    vae = least("kl").double()
    peft.get_peft_model(vae, peft.LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False, **settings))
    z, found = latents(vae.train(), batch=1, latent=(8, 8)).double(), []
    for way in (call, within_the_least_budget, as_a_stream, with_little_free_memory):
        vae.zero_grad()
        torch.manual_seed(0)
        loss_of(way(vae, "decode", z)).backward()
        found.append(gradients(vae))
    for other in found[1:]:
        same_gradients(other, found[0], 1e-10)
    monkeypatch.setattr(devices, "free_memory", lambda device: 1 << 16)
    assert vae.explain("decode", z.shape, backward=True).extra_work > 0


@pytest.mark.slow
@pytest.mark.parametrize("intrude", [intrusions.gain, intrusions.gain_with_a_graph, intrusions.parametrization])
def test_both_passes_keep_to_a_budget(intrude):
    vae = least("wan").double().requires_grad_(False)
    intrude(intrusions.Intrusion(vae.decoder, "decoder", random.Random(0)))
    z = latents(vae, 4, batch=1, latent=(12, 12)).double().requires_grad_()
    budget = smallest(vae, "decode", z.shape, backward=True)
    grad = torch.ones(vae.pixel_shape(z.shape), dtype=z.dtype)
    peak, _ = peak_memory(lambda: vae.decode(z, max_memory=budget).backward(grad))
    assert peak - grad.nbytes - z.nbytes <= budget


def test_dropout_is_never_refused_for_lack_of_memory(monkeypatch):
    vae = least("wan").train()
    for module in vae.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    z, plain = latents(vae, 1, batch=1, latent=(8, 8)), copy.deepcopy(vae)
    torch.manual_seed(0)
    loss_of(plain.decode(z)).backward()
    monkeypatch.setattr(devices, "free_memory", lambda device: 1 << 16)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loss_of(vae.decode(z)).backward()
    same_gradients(gradients(vae), gradients(plain))
