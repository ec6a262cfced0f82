"""Finds what a user has done to a model that affects how it can run."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .._ops import Block, PixelNorm, RMSNorm
from .._ops.activations import is_dropping
from .._ops.conv_call import has_known_geometry
from .._ops.offloading import is_offloaded
from .._ops.ordinary import adapters_of, base_of, is_lora, why_called
from .._ops.sequences import doubles_sides, repeats_pixels

_KEEP_THEIR_SHAPE = (nn.GroupNorm, nn.BatchNorm2d, nn.LayerNorm, nn.Identity, PixelNorm, RMSNorm)
_FUSED = (*_KEEP_THEIR_SHAPE, nn.Linear, nn.Dropout, nn.SiLU, nn.ReLU, nn.GELU, nn.Mish)


class Survey(NamedTuple):
    slow_layers: dict[str, str]
    """By path, why each module is called as it is."""
    opaque: str | None
    """The path of one whose result cannot be foreseen, so that no graph can be recorded through it."""
    modules: dict[str, nn.Module]

    @property
    def mixes_samples(self) -> bool:
        """True if a sample's result depends on the others in its batch, or may."""
        batch_norms = (m for m in self.modules.values() if isinstance(m, nn.modules.batchnorm._BatchNorm))
        return bool(self.slow_layers) or any(m.training or m.running_mean is None for m in batch_norms)

    @property
    def random_layer(self) -> str | None:
        return next((path for path, module in self.modules.items() if is_dropping(module)), None)

    def signature(self) -> Hashable:
        """Changes with anything about the modules that changes the work of a pass, apart from the weights' values."""
        return tuple(self.slow_layers.items()), tuple(
            (
                id(module),
                module.training,
                is_offloaded(module),
                *((p.shape, p.dtype) for p in module._parameters.values() if p is not None),
                *(module.__dict__.get(name) for name in ("padding_mode", "padding", "stride", "eps")),
                *((id(adapter.down), adapter.scale) for adapter in adapters_of(module) or ()),
            )
            for module in self.modules.values()
        )


def survey(roots: Mapping[str, nn.Module]) -> Survey:
    modules = {path: m for name, root in roots.items() for path, m in root.named_modules(prefix=name)}
    findings = [finding for name, root in roots.items() for finding in _findings(name, root)]
    opaque = next((path for path, _, foreseeable in findings if not foreseeable), None)
    return Survey({path: why for path, why, _ in findings}, opaque, modules)


def _findings(path: str, module: nn.Module) -> Iterator[tuple[str, str, bool]]:
    """For each module that is called as it is: its path, why, and whether the shape of its result is known."""
    if isinstance(module, Block | nn.ModuleList | nn.ModuleDict):
        if isinstance(module, Block) and (why := why_called(module)):
            yield path, why, False
        for name, child in module._modules.items():
            yield from _findings(f"{path}.{name}", child) if child is not None else ()
        return
    base = base_of(module)
    convolves = isinstance(base, nn.Conv2d | nn.Conv3d)
    by_pixel = type(base).__module__ in ("torch.nn.modules.activation", "torch.nn.modules.dropout")
    foreseeable = has_known_geometry(base) if convolves else by_pixel or doubles_sides(base) or isinstance(base, _FUSED)
    if is_lora(module) and adapters_of(module) is None:
        yield path, "its adapter has a hook, dropout or a variant such as DoRA", foreseeable
    elif why := why_called(base if is_lora(module) else module):
        yield path, why, foreseeable
    elif not (has_known_geometry(base) or repeats_pixels(base) or isinstance(base, _FUSED)):
        yield path, f"there is no kernel for this {type(base).__name__}", foreseeable
