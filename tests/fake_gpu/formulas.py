"""The values of the operators that a CPU lacks, or that it computes in other dtypes than a GPU."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def on_cpu(name, operator):
    """What computes `operator` on CPU tensors. A GPU sums half-precision products in float32, and so do these."""
    if name not in FORMULAS:
        return operator
    return lambda *args, **kwargs: FORMULAS[name](*tree_map_only(torch.Tensor, _widened, args), **kwargs)


def _widened(x):
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _attention(query, key, value, bias, dropout, causal, scale):
    if dropout:
        raise NotImplementedError("The simulated GPU has no dropout in attention.")
    is_grouped = query.shape[1] != key.shape[1]
    formula = aten._scaled_dot_product_attention_math
    return formula(query, key, value, bias, 0.0, causal, scale=scale, enable_gqa=is_grouped)[0]


def _flash_attention(query, key, value, dropout=0.0, causal=False, debug_mask=False, scale=None):
    return _attention(query, key, value, None, dropout, causal, scale)


def _efficient_attention(query, key, value, bias, log_sum_exp, dropout=0.0, causal=False, scale=None):
    return _attention(query, key, value, bias, dropout, causal, scale)


def _flash_attention_backward(grad, query, key, value, *saved, scale=None):
    dropout, causal = saved[6:8]
    return _gradients(lambda *inputs: _attention(*inputs, None, dropout, causal, scale), grad, query, key, value)


def _efficient_attention_backward(grad, query, key, value, bias, *saved, scale=None):
    dropout = saved[4]
    causal = len(saved) > 6 and saved[6]
    return _gradients(lambda *inputs: _attention(*inputs, dropout, causal, scale), grad, query, key, value, bias)


def _gradients(function, grad, *inputs):
    """They are taken in a new thread. In the device's, autograd would run the program's other nodes without values."""

    def differentiate():
        leaves = [None if x is None else x.clone().requires_grad_() for x in inputs]
        found = iter(torch.autograd.grad(function(*leaves), [x for x in leaves if x is not None], grad))
        return [None if x is None else next(found) for x in leaves]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(differentiate).result()


def _rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse_rms = (x.square().mean(_last_axes(shape), keepdim=True) + eps).rsqrt()
    normalised = x * inverse_rms
    return (normalised if weight is None else normalised * weight), inverse_rms


def _rms_norm_backward(grad, x, shape, inverse_rms, weight, wanted):
    normalised = x * inverse_rms
    scaled = grad if weight is None else grad * weight
    projection = (scaled * normalised).mean(_last_axes(shape), keepdim=True)
    return (scaled - normalised * projection) * inverse_rms, (grad * normalised).sum_to_size(shape)


def _last_axes(shape):
    return list(range(-len(shape), 0))


def _batch_norm_backward(x, grad, weight, running_mean, running_var, mean, inverse_std, eps, reserve):
    statistics = running_mean, running_var, mean, inverse_std
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


FORMULAS = {
    "convolution": aten.convolution,
    "convolution_backward": aten.convolution_backward,
    "mm": aten.mm,
    "bmm": aten.bmm,
    "addmm": aten.addmm,
    "_softmax": lambda x, axis, half_to_float: x.softmax(axis),
    "native_layer_norm": aten.native_layer_norm,
    "native_layer_norm_backward": aten.native_layer_norm_backward,
    "native_group_norm": aten.native_group_norm,
    "native_group_norm_backward": aten.native_group_norm_backward,
    "native_batch_norm_backward": aten.native_batch_norm_backward,
    "cudnn_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_flash_attention_backward": _flash_attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
}
