"""A call on the meta device, without other people's code, on which memory can be counted."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._kernels.tensors import autocast_dtype
from .call import NOISE, Call
from .request import Request
from .snapshot import snapshot_of

Module = TypeVar("Module", bound=nn.Module)
_PATCHES = ("forward", "_hf_hook", "_diffusers_hook")


def stand_in(call: Call, stock: bool) -> Call:
    """The call on a twin of its model that has no hooks, or with `stock` on the model that its config describes."""
    request = call.request
    if stock:
        with torch.device("meta"):
            model = request.arch.build().to(request.dtype).train(call.model.training)
        model.requires_grad_(any(tensor.requires_grad for tensor in call.layers.tensors))
    else:
        model = _twin(call.model, request.dtype if autocast_dtype(request.device) else None)
    conditions = {
        name: blank(value.shape, request).to(value.dtype)[: request.batch] for name, value in call.conditions.items()
    }
    if not conditions and request.direction == "decode":
        conditions = model._conditions("decode", blank(request.shape, request), {})
        if noise_shape := request.arch.noise_shape("decode", request.shape):
            conditions[NOISE] = blank(noise_shape, request)
    return Call(model, request, conditions, snapshot_of(model._roots(request.direction)))


def blank(shape: Sequence[int], request: Request) -> Tensor:
    return torch.empty(shape, dtype=request.dtype, device="meta")


def _twin(module: Module, dtype: torch.dtype | None) -> Module:
    """A copy on the meta device, without hooks and patches. With `dtype`, its weights are cast."""
    twin = object.__new__(type(module))
    own = vars(twin)
    for name, value in vars(module).items():
        if name not in _PATCHES:
            own[name] = _twin_tensor(value, dtype) if isinstance(value, Tensor) else value
    own |= {name: copy.copy(value) for name, value in vars(nn.Module()).items() if "hook" in name}
    for slots in ("_parameters", "_buffers"):
        own[slots] = {name: None if t is None else _twin_tensor(t, dtype) for name, t in own[slots].items()}
    own["_modules"] = {name: None if child is None else _twin(child, dtype) for name, child in module._modules.items()}
    return twin


def _twin_tensor(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    return twin.requires_grad_(tensor.requires_grad)
