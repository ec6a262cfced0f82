"""A backward pass that runs the model again must see what the forward pass saw. Whatever differs raises an error."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from .._errors import cannot_rerun
from .._kernels.tensors import is_eager, without_autocast
from .._kernels.torch_private import NormWithStatistics, version_of
from .._ops.witness import Witness
from .call import Call
from .request import Plan
from .snapshot import ModuleSnapshot, snapshot_of
from .survey import Survey, assigned_weights

SAMPLED_SIDE = 4
"""Of each frame of the output, a grid of about this many rows and columns is kept to check the rerun."""
SAMPLED_CHANNELS = 4
SAMPLED_WEIGHTS = 4
"""The values that are kept of each weight. They show an edit through `.data`, of which torch keeps no record."""
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
"""How far rounding may move a rerun's output, as a share of its norm. The two passes take different kernels."""


class ModelAsItWas:
    """The modules and the weights in the forward pass."""

    def __init__(self, layers: ModuleSnapshot) -> None:
        self._layers = layers
        weights = named_weights(layers)
        self._versions = {name: (id(weight), version_of(weight)) for name, weight in weights.items()}
        self._samples = _weight_samples(layers, weights)

    def check(self) -> None:
        now = snapshot_of(self._layers.roots)
        weights = named_weights(now)
        for name, was in self._versions.items():
            if name in weights and (id(weights[name]), version_of(weights[name])) != was:
                raise cannot_rerun(f"{name} was changed after the forward pass")
        if path := changed_module(self._layers.survey, now.survey):
            raise cannot_rerun(
                f"the layers, hooks, adapters or training mode of {path} were changed after the forward pass"
            )
        if edited := _edited_weight(self._samples, _weight_samples(now, weights)):
            raise cannot_rerun(f"{edited} has other values than in the forward pass")


def changed_module(before: Survey, after: Survey) -> str | None:
    """The path of the first module whose state differs."""
    if before is after:
        return None
    old, new = before.module_states, after.module_states
    return next((path for path in {**old, **new} if old.get(path) != new.get(path)), None)


def named_weights(layers: ModuleSnapshot) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path, module in layers.modules():
        for name, weight in (module._parameters | assigned_weights(module)).items():
            if weight is not None:
                weights[f"{path}.{name}"] = weight
    return weights


_WeightSamples = tuple[list[str], Tensor] | None
"""The names of some weights, and a row of values for each."""


@torch.no_grad()
def _weight_samples(layers: ModuleSnapshot, weights: Mapping[str, Tensor]) -> _WeightSamples:
    if layers.survey.has_offloading:  # The weights are then not where they were.
        return None
    device = next((weight.device for weight in weights.values()), torch.device("meta"))
    rows = {
        name: weight.as_strided([SAMPLED_WEIGHTS], [weight.numel() // SAMPLED_WEIGHTS])
        for name, weight in weights.items()
        if _can_sample(weight, device)
    }
    if not rows:
        return None
    with without_autocast(device):
        return list(rows), torch.stack(list(rows.values()))


def _can_sample(weight: Tensor, device: torch.device) -> bool:
    if not is_eager(weight) or weight.is_meta or weight.device != device:
        return False
    is_expanded = 0 in weight.stride()
    return weight.is_floating_point() and weight.itemsize > 1 and weight.numel() > 0 and not is_expanded


def _edited_weight(before: _WeightSamples, after: _WeightSamples) -> str | None:
    if before is None or after is None or before[0] != after[0]:
        return None
    is_same = (before[1].nan_to_num() == after[1].nan_to_num()).all(1)
    return next((name for name, same in zip(before[0], is_same.tolist()) if not same), None)


def output_sample(y: Tensor) -> Tensor:
    rows, columns = (max(1, side // SAMPLED_SIDE) for side in y.shape[-2:])
    grid = y.detach()[:, :SAMPLED_CHANNELS, ..., rows // 2 :: rows, columns // 2 :: columns]
    return grid.clone(memory_format=torch.contiguous_format)


def check_output(y: Tensor, sample: Tensor, least_scale: float = 0) -> None:
    """Raises if the rerun's output `y` differs by more than rounding from the forward pass's `output_sample`.

    Rounding is judged by the root mean square of the values, or by `least_scale` if that is more.
    """
    if y.is_meta or sample.is_meta:
        return
    tolerance = max(_TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16]) for dtype in (y.dtype, sample.dtype))
    if y.dtype == torch.float32 and not y.is_cpu:  # A GPU may multiply in TF32, which has float16's precision.
        tolerance = max(tolerance, _TOLERANCES[torch.float16])
    wide = torch.float64 if sample.dtype == torch.float64 else torch.float32
    expected = sample.to(wide)
    difference = output_sample(y).to(expected) - expected
    if difference.norm() > tolerance * expected.norm().clamp_min(least_scale * expected.numel() ** 0.5):
        raise cannot_rerun("it now gives other values than in the forward pass")


@contextlib.contextmanager
def with_stand_ins(layers: ModuleSnapshot, weights: Mapping[int, Tensor]) -> Iterator[None]:
    """Inside, each weight whose id is in `weights` is replaced by the tensor there, and running statistics by copies.

    A batch norm in training mode has already updated its statistics in the forward pass.
    """
    replaced: list[tuple[dict[str, Tensor], str, Tensor]] = []
    for _, module in layers.modules():
        for slots, name, stand_in in _stand_ins_of(module, weights):
            replaced.append((slots, name, slots[name]))
            slots[name] = stand_in
    try:
        yield
    finally:
        for slots, name, original in replaced:
            slots[name] = original


def _stand_ins_of(module: nn.Module, weights: Mapping[int, Tensor]) -> list[tuple[dict[str, Tensor], str, Tensor]]:
    own = module.__dict__
    updates_statistics = isinstance(module, NormWithStatistics) and module.training
    found = []
    for slots in (own, own["_parameters"], own["_buffers"]):
        for name, value in slots.items():
            if id(value) in weights:
                found.append((slots, name, weights[id(value)]))
            elif updates_statistics and slots is own["_buffers"] and value is not None:
                found.append((slots, name, value.clone()))
    return found


def watched_modules(layers: ModuleSnapshot) -> dict[nn.Module, str]:
    return {module: path for path, module in layers.modules() if path in layers.survey.slow_layers}


def witness_of_checkpoints(call: Call, plan: Plan) -> Witness | None:
    """The witness for a recorded pass that recomputes unknown code."""
    if call.is_traced or not plan.checkpoints_blocks or not call.survey.unknown_layers:
        return None
    return Witness(watched_modules(call.layers))


def guard_checkpoints(call: Call, plan: Plan, y: Tensor | None) -> None:
    """If the plan checkpoints without the user's asking, a later change of the model must not go unseen."""
    if plan.checkpoints_blocks and not call.request.checkpointing and y is not None and y.requires_grad:
        model = ModelAsItWas(call.layers)
        y.register_hook(lambda grad: model.check())
