"""Other people's code, in the ways that users put it into a model."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.zoo import noise
from vaezoo._ops import Block

LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass
class Intrusion:
    """Where the code sits, and what it adds to the loss and to the tensors whose gradients count."""

    half: nn.Module
    name: str
    draw: random.Random
    paths: list = field(default_factory=list)
    trainables: list = field(default_factory=list)
    features: list = field(default_factory=list)
    between_passes: object = lambda self: None

    def pick(self, *kinds):
        """A module of one of those kinds. By default it is one of `LAYERS`."""
        kinds = kinds or LAYERS
        found = [pair for pair in self.half.named_modules(prefix=self.name) if isinstance(pair[1], kinds)]
        path, module = self.draw.choice([pair for pair in found if pair[0] not in self.paths])
        self.paths.append(path)
        return module

    def trainable(self, *shape):
        self.trainables.append((0.1 * noise(*shape, seed=5)).double().requires_grad_())
        return self.trainables[-1]


def on_tensor(change):
    """A forward hook for a layer or a block, which may give a cache too."""
    return lambda module, args, y: (change(y[0]), y[1]) if isinstance(y, tuple) else change(y)


def feature_loss(it):
    it.pick().register_forward_hook(lambda module, args, y: it.features.append(y.clone()))


def feature_loss_on_an_input(it):
    it.pick().register_forward_pre_hook(lambda module, args: it.features.append(args[0].clone()))


def feature_loss_on_a_block(it):
    it.pick(Block).register_forward_hook(on_tensor(lambda y: it.features.append(y.clone()) or y))


def feature_loss_whose_hook_is_removed(it):
    handle = it.pick().register_forward_hook(lambda module, args, y: it.features.append(y.clone()))
    it.between_passes = lambda _: handle.remove()


def watcher(it):
    seen = []
    it.pick().register_forward_hook(lambda module, args, y: seen.append(y.detach().sum().item() * len(seen)))


def gain(it):
    factor = it.trainable(1)
    it.pick().register_forward_hook(lambda module, args, y: torch.tanh(y * (1 + factor)))


def gain_on_a_block(it):
    factor = it.trainable(1)
    it.pick(Block).register_forward_hook(on_tensor(lambda y: y * (1 + factor)))


def gain_with_a_graph(it):
    factor = it.trainable(3).sum().exp()
    it.pick().register_forward_hook(lambda module, args, y: y * factor)


def mixing(it):
    it.pick().register_forward_hook(lambda module, args, y: y - 0.5 * y.mean())


def torch_noise(it):
    it.pick().register_forward_hook(lambda module, args, y: y * (0.5 + torch.rand(y.shape, dtype=y.dtype)))


def python_noise(it):
    it.pick().register_forward_hook(lambda module, args, y: torch.tanh(y * (0.5 + it.draw.random())))


def strength_that_changes(it):
    state = {"strength": 1.0}
    it.pick().register_forward_hook(lambda module, args, y: torch.tanh(y * state["strength"]))
    it.between_passes = lambda _: state.update(strength=1.0001)


def hook_that_is_removed(it):
    handle = it.pick().register_forward_hook(lambda module, args, y: y + 0.1)
    it.between_passes = lambda _: handle.remove()


def memory_of_the_last_chunk(it):
    earlier = []

    def hook(module, args, y):
        earlier.append(y.mean())
        return y + earlier[max(0, len(earlier) - 2)]

    it.pick().register_forward_hook(hook)


def skip_connection(it):
    layers, last = [module for module in it.half.modules() if isinstance(module, LAYERS)], []
    it.paths += [path for path, m in it.half.named_modules(prefix=it.name) if m in (layers[0], layers[1])]
    layers[0].register_forward_hook(lambda module, args, y: last.append(y.mean()))
    layers[1].register_forward_hook(lambda module, args, y: y + last[-1] if last else y)


def backward_hook(it):
    it.pick().register_full_backward_hook(lambda module, grads, _: tuple(g if g is None else 2 * g for g in grads))


def gradient_hook_on_a_weight(it):
    it.pick().weight.requires_grad_().register_hook(lambda grad: grad.clamp(-1e-4, 1e-4))


def patch(it):
    layer, shift = it.pick(), it.trainable(1)
    layer.forward = lambda x: type(layer).forward(layer, x) + shift


class Switchable(nn.Module):
    """A LoRA as people write it for `parametrize`."""

    enabled = True

    def __init__(self, weight):
        super().__init__()
        self.delta, self.settings = nn.Parameter(0.1 * noise(*weight.shape, seed=6).to(weight)), {"enabled": True}

    def forward(self, weight):
        return weight + self.delta if self.enabled and self.settings["enabled"] else weight


def parametrization(it):
    layer = it.pick()
    parametrize.register_parametrization(layer, "weight", adapter := Switchable(layer.weight))
    return adapter


def parametrization_that_is_switched_off(it):
    adapter = parametrization(it)
    it.between_passes = lambda _: adapter.settings.update(enabled=False)


def weight_norm(it):
    parametrizations.weight_norm(it.pick())


def spectral_norm(it):
    parametrizations.spectral_norm(it.pick().train())


def pruning(it):
    prune.l1_unstructured(it.pick(), "weight", 0.3)


def computed_weight(it):
    layer = it.pick()
    weight = layer.weight.detach()
    del layer.weight
    layer.weight = weight + it.trainable(*weight.shape)


def computed_weight_of_registered_parts(it):
    layer = it.pick()
    layer.original, layer.delta = layer.weight, nn.Parameter(torch.zeros_like(layer.weight))
    del layer.weight
    layer.weight = layer.original * (1 + layer.delta)


def computed_vector(it):
    """A bias, a norm's scale, or a weight of a block itself."""
    vectors = [pair for pair in it.half.named_parameters(prefix=it.name) if not pair[0].endswith(".weight")]
    name, vector = it.draw.choice(vectors)
    path, _, own_name = name.rpartition(".")
    owner = it.half.get_submodule(path.removeprefix(it.name).lstrip("."))
    delattr(owner, own_name)
    setattr(owner, own_name, vector.detach() + it.trainable(1)[0])
    it.paths.append(path)


ALL = (
    *(feature_loss, feature_loss_on_an_input, feature_loss_on_a_block, feature_loss_whose_hook_is_removed, watcher),
    *(gain, gain_on_a_block, gain_with_a_graph, mixing, torch_noise, python_noise, strength_that_changes),
    *(hook_that_is_removed, memory_of_the_last_chunk, skip_connection, backward_hook, gradient_hook_on_a_weight, patch),
    *(parametrization, parametrization_that_is_switched_off, weight_norm, spectral_norm, pruning),
    *(computed_weight, computed_weight_of_registered_parts, computed_vector),
)
NEVER_REFUSED_BY_A_RERUN = (
    *(watcher, gain, gain_with_a_graph, backward_hook, patch, parametrization, weight_norm, pruning),
    *(computed_weight, computed_weight_of_registered_parts, computed_vector),
)
