"""From a container to a model: recognise, settle the architecture, check every name and shape, and only then read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arch import Arch
from .._autoencoder import Autoencoder
from .._errors import CheckpointError, UsageError
from .._families import MODELS, arch_of, build
from .._registry import RECORDS, Record
from .._run.network import HALVES
from . import layouts, mapping, metadata, recognize
from .files import Container
from .infer import Config, infer

STATISTICS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std", "invert_scale_latents")
_READS = 24
"""A mapped file is read in this many parts, so that the pages in memory stay a small share of the weights."""


class Checkpoint:
    """A checked checkpoint, and its `model` on the meta device. Errors are predicates, for `files.blaming`."""

    def __init__(self, container: Container, config: Config | None, overrides: Config, like: Record | None) -> None:
        self._container = container
        self._names = recognize.select(container.tensors)
        theirs = mapping.unique((own, container.tensors[name]) for name, own in self._names.items())
        family = recognize.family_of(theirs)
        self._layout = layouts.for_reading(family, theirs)
        self.tensors = mapping.to_ours(theirs, self._layout)
        stored = metadata.decode(container.metadata)
        self.layout = layouts.name_of(family, theirs)
        if self.layout == "ldm" and container.metadata.get("vaezoo.layout") == "bfl":
            self.layout = "bfl"
        self.model = skeleton(self._settle(family, config or stored, overrides, like), self.tensors)
        check(self.tensors, self.model.state_dict())
        self.candidates = _candidates(self.model, exact=True)
        self.model._candidates = self.candidates or _candidates(self.model, exact=False)

    def load(self, device: torch.device, dtype: torch.dtype | None) -> Autoencoder:
        """Fill the model. A `dtype` of None keeps each tensor's own."""
        expected, state = self.model.state_dict(), {}
        for names in self._parts():
            read = {self._names[name]: tensor for name, tensor in self._container.read(names).items()}
            for name, tensor in mapping.to_ours(read, self._layout).items():
                state[name] = self._placed(name, tensor.detach(), expected[name], device, dtype)
            del read, tensor
        counters = {name: torch.zeros((), dtype=torch.int64, device=device) for name in expected if _is_counter(name)}
        self.model.load_state_dict(counters | state, assign=True)
        return self.model.eval()

    def _settle(self, family: str, config: Config | None, overrides: Config, like: Record | None) -> Arch:
        model = arch_of(like.config) if like else None
        if like and model and model.family != family:
            raise CheckpointError(f"is of the {family} family, but {like.name} is of the {model.family} family")
        if "_class_name" in overrides:
            config = overrides
        if config is not None and "_class_name" in config:
            arch = arch_of(config | overrides)
            if arch.family != family:
                raise CheckpointError(f"is of the {family} family, but its config is of the {arch.family} family")
        else:
            unknown = next(kind for kind in MODELS if kind.family == family).unknown_statistics
            base = (model.to_config() if model else unknown) | (config or {}) | overrides
            try:
                arch = arch_of(infer(family, self.tensors, base))
            except (UsageError, TypeError) as error:
                raise CheckpointError(
                    f"has misshapen tensors, or settings that shapes do not show and that config= can give. {error}"
                ) from None
        if like and model:
            _check_likeness(arch, model, like.name, self.tensors)
            statistics = {key: value for key, value in model.to_config().items() if key in STATISTICS}
            arch = arch_of(arch.to_config() | statistics | {k: v for k, v in overrides.items() if k in STATISTICS})
        return arch

    def _parts(self) -> Iterator[list[str]]:
        sizes = {name: self._container.tensors[name].nbytes for name in self._names}
        limit, part, held = max(sum(sizes.values()) // _READS, 4 << 20), list[str](), 0
        # The largest first, while little else is in memory.
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            if part and held + sizes[name] > limit:
                yield part
                part, held = [], 0
            part.append(name)
            held += sizes[name]
        yield part

    def _placed(
        self, name: str, tensor: Tensor, expected: Tensor, device: torch.device, dtype: torch.dtype | None
    ) -> Tensor:
        target = dtype or tensor.dtype
        if _is_counter(name):
            target = torch.int64
        elif name.startswith("bn.") and dtype is not None and dtype.itemsize < 4:
            target = torch.float32  # Latent statistics.
        elif torch.finfo(target).max < torch.finfo(tensor.dtype).max:
            largest = max(abs(float(v)) for v in torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float()))
            if torch.finfo(target).max < largest < float("inf"):
                raise CheckpointError(f"{name} holds the value {largest:.3g}, which would overflow {target}")
        # A copy, so that the model does not change with the file or with the caller's tensors.
        copy = not self._container.disposable or tensor.nbytes != tensor.untyped_storage().nbytes()
        return tensor.reshape(expected.shape).to(device, target, copy=copy, memory_format=torch.contiguous_format)


def skeleton(arch: Arch, names: Mapping[str, Any]) -> Autoencoder:
    """The model on the meta device, without a half of which `names` has nothing."""
    with torch.device("meta"):
        model = build(arch)
    roots = {name.partition(".")[0] for name in names}
    for half, quant in HALVES.values():
        for part in (half, quant, "bn") if half not in roots else ():
            if part not in roots and hasattr(model, part):
                setattr(model, part, None)
    return model


def check(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    def line(names: list[str], problem: str) -> str:
        return problem.format(names[0][:120]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")

    missing = [name for name in expected if name not in found and not _is_counter(name)]
    surplus = [name for name in found if name not in expected]
    if missing or surplus:
        problems = [(missing, "is missing the tensor {}"), (surplus, "has the surplus tensor {}")]
        raise CheckpointError(" and ".join(line(*problem) for problem in problems if problem[0]))
    if wrong := [name for name in found if _squeezed(found[name]) != _squeezed(expected[name])]:
        shapes = f"its shape is {tuple(found[wrong[0]].shape)} where {tuple(expected[wrong[0]].shape)} is needed"
        raise CheckpointError(line(wrong, "has the misshapen tensor {}: " + shapes))
    if wrong := [name for name in found if not (found[name].is_floating_point() or _is_counter(name))]:
        raise CheckpointError(
            line(wrong, f"has the tensor {{}} as {found[wrong[0]].dtype}; quantised weights do not load")
        )


def _squeezed(tensor: Tensor) -> list[int]:
    """Files differ on whether a linear layer is a 1×1 convolution."""
    shape = list(tensor.shape)
    while shape and shape[-1] == 1:
        shape.pop()
    return shape


def _is_counter(name: str) -> bool:
    return name.endswith(".num_batches_tracked")


def _check_likeness(arch: Arch, model: Arch, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Widths and depths may differ from the published model's. The latent space and what leads to it may not."""
    if arch.channels[1] != model.channels[1]:
        raise CheckpointError(f"has {arch.channels[1]} latent channels, but {name} has {model.channels[1]}")
    for half, quant in HALVES.values():
        needed = getattr(model, f"use_{quant}", False) and any(key.startswith(half) for key in tensors)
        if needed and not getattr(arch, f"use_{quant}"):
            raise CheckpointError(f"is missing the tensor {quant}.weight, which {name} has")


def _candidates(model: Autoencoder, exact: bool) -> tuple[str, ...]:
    """The published models with this latent space and, if `exact`, with these sizes and statistics."""

    def traits(arch: Arch) -> list[Any]:
        sizes = [list(arch.stage_widths(way))[1:] for way, (half, _) in HALVES.items() if getattr(model, half)]
        extra = [getattr(arch, "upsample_block_type", None), model.arch.statistics() and arch.statistics()]
        return [arch.family, arch.channels[1], *([arch.channels, sizes, *extra] if exact else [])]

    return tuple(name for name, record in RECORDS.items() if traits(arch_of(record.config)) == traits(model.arch))
