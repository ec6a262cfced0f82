"""Gives torch's operators their values: each runs its real CUDA host code, and then the CPU's kernel."""

import atexit
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import formulas, graphs, host

WITHOUT_VALUES = (
    *("empty", "resize", "set_", "is_", "record_stream", "_local_scalar_dense"),
    *("_pin_memory", "_reshape_alias", "_assert"),
)
"""How the names of the operators begin that launch no kernel."""
_library = None


def install():
    global _library
    # All the original kernels are looked up before any is replaced.
    kernels = {name: SimulatedOperator(name, operator) for name, operator in _computing_operators()}
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)


@atexit.register  # Otherwise torch keeps these kernels, and through them other libraries' objects, beyond Python's end.
def uninstall():
    global _library
    if _library is not None:
        _library._destroy()
    _library = None


def is_installed():
    return _library is not None


def _computing_operators():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, name = qualified.split("::")
        if namespace != "aten" or name.startswith(WITHOUT_VALUES):
            continue
        has_cuda_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA")
        if has_cuda_kernel or name in formulas.FORMULAS or name == "copy_":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not operator.is_view:
                yield name, operator


class SimulatedOperator:
    """Takes the place of one operator's CUDA kernel."""

    def __init__(self, name, operator):
        self._name, self._operator = name, operator
        self._cuda_kernel = torch.library.get_kernel(operator, "CUDA")
        self._cpu_kernel = formulas.on_cpu(name, operator)
        self._takes_tensor = [str(argument.type) == "Tensor" for argument in operator._schema.arguments]
        tags = set(operator.tags)
        self._may_read_values = bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
        self._is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name

    def __call__(self, keys, *args, **kwargs):
        if host.is_simulating():  # Another operator's host code calls this one, and gives the values itself.
            return self._launch(keys, args, kwargs)
        with host.simulating():
            if self._result_depends_on_values(args, kwargs):
                return self._compute_on_cpu_alone(args, kwargs)
            seed = _seed(kwargs.get("generator")) if self._is_random else None
            result = self._launch(keys, args, kwargs)
            if not host.skips_values((args, kwargs, result), written=result):
                aliases = host.aliases((args, kwargs, result))
                graphs.perform(lambda: self._write_values(*aliases, seed))
            return result

    def _launch(self, keys, args, kwargs):
        """Runs torch's CUDA host code, which checks the arguments, allocates the result and launches kernels."""
        if self._name == "pow.Scalar":  # As in `2 ** x`. torch would wrap the number on the device, out of our reach.
            return torch.full((), args[0], dtype=torch.result_type(*args), device=args[1].device) ** args[1]
        # In `x * 2`, Python is handed the number that torch had wrapped as a tensor.
        unwrapped = [takes and isinstance(x, int | float) for takes, x in zip(self._takes_tensor, args)]
        if any(unwrapped):
            dtype = torch.result_type(*args[:2])
            args = [torch.tensor(x, device="cpu").to(dtype) if wrap else x for wrap, x in zip(unwrapped, args)]
        return self._cuda_kernel.call_boxed(keys, *args, **kwargs)

    def _result_depends_on_values(self, args, kwargs):
        if self._name == "index.Tensor":
            return any(index.dtype == torch.bool for index in host.tensors_in(args[1:]))
        return self._may_read_values

    def _compute_on_cpu_alone(self, args, kwargs):
        """For an operator such as `nonzero`, whose host code reads what its kernels have written."""
        torch.cuda.current_stream().synchronize()
        device = next(x.device for x in host.tensors_in((args, kwargs)) if x.is_cuda)
        result = self._operator(*host.aliases(args), **kwargs)
        return tree_map_only(torch.Tensor, lambda x: _copied(x, device), result)

    def _write_values(self, args, kwargs, result, seed):
        kwargs = {key: "cpu" if key == "device" else value for key, value in kwargs.items() if key != "generator"}
        with torch.random.fork_rng([], enabled=self._is_random):
            if self._is_random:
                torch.default_generator.manual_seed(seed)
            values = self._cpu_kernel(*args, **kwargs)
        for place, value in zip(tree_leaves(result), tree_leaves(values)):
            if isinstance(place, torch.Tensor) and value is not None and place is not value and value.numel():
                place.copy_(value.reshape(place.shape))


def _seed(generator):
    """For the CPU's kernel, from the state of the device's generator. Equal states then draw equal numbers."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    # torch's host code goes on to refuse a generator of another device, and tells no offset during a capture.
    if generator.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return 0
    return hash((generator.initial_seed(), generator.get_offset()))


def _copied(x, device):
    place = torch.empty_like(x, device=device)
    host.alias(place).copy_(x)
    return place
