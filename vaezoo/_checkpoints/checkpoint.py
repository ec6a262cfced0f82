"""From a container to a model: recognise, settle the architecture, check every name and shape, and only then read."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arch import Arch
from .._autoencoder import Autoencoder
from .._errors import CheckpointError
from .._families.family import Family, arch_of
from .._registry import RECORDS, Record
from .._run.model import HALVES
from . import mapping, metadata, quantised, recognize
from .files import Container
from .settings import Claims, named_by_file, settle, with_statistics_of

_SAME_ENCODER = 0.1
"""A relative distance that float8 rounding stays within. Stable Diffusion's and SDXL's samples are 0.9 apart."""
_READS = 24
"""A mapped file is read in this many parts, so that the pages in memory stay a small share of the weights."""


class Checkpoint:
    """A checked checkpoint, and its `model` on the meta device. Errors are predicates, for `files.blaming`.

    `names` gives each of the model's tensors in the container its name without any prefix, and `renaming` leads from
    those to our names, by which `tensors` has them.
    """

    def __init__(self, container: Container, claims: Claims, ema: bool = False) -> None:
        container = quantised.dequantising(container)
        family, self.names, others = recognize.select(container.tensors)
        if ema:
            self.names = recognize.averaged(self.names, container.tensors)
        self._container = container = self._absorbing(family, container)
        theirs = mapping.unique((own, container.tensors[name]) for name, own in self.names.items())
        self.renaming = family.reading(theirs) if family.reading else next(iter(family.layouts.values()))(theirs, None)
        self.tensors = mapping.to_ours(theirs, self.renaming)
        written_as = container.metadata.get("vaezoo.layout")  # Two layouts may have the same names for some models.
        self.layout = written_as if written_as in family.layouts else family.layout_of(theirs)
        stored = metadata.decode(container.metadata)
        described = claims.described or family.config_in_metadata(container.metadata, container.tensors)
        if not (claims.like or claims.published):
            described = (described or {}) | self._statistics_in_file(family, container) or None
        stated_for_comfyui = {} if claims.like else _tensors_named(container, family.comfyui_settings)
        is_bare = not (claims.like or claims.published or claims.config or stored or "_class_name" in claims.overrides)
        if is_bare:
            claims = claims._replace(like=named_by_file(family, self.tensors, claims.label))
        arch = settle(family, self.tensors, claims, stored, described)
        if arch.statistics() is None and (relative := self._published_with_this_encoder(arch)):
            arch = with_statistics_of(arch_of(relative.config), arch, claims.overrides)
        self.model = skeleton(arch, self.tensors)
        if claims.is_half:
            _drop_absent_quant_convs(self.model, self.tensors)
        expected = self.model.state_dict()
        self._passed_on = self._set_aside([name for name in family.passed_on if name not in expected])
        optional = (name for name in expected if _is_counter(name) or name in family.zeros_if_absent)
        self._zeros = {name: expected[name] for name in optional if name not in self.tensors}
        check(self.tensors | self._zeros, expected)
        self.candidates = _candidates(self.model, exact=True)
        named = claims.like or claims.published
        if is_bare and not named:
            _refuse_guessing(arch, {**claims.overrides, **(described or {})})
        self.model._candidates = (named.name,) if named else self.candidates or _candidates(self.model, exact=False)
        self.model._comfyui_settings = stated_for_comfyui
        if others:
            listed = ", ".join(name[:60] for name in others[:20]) + ", and more" * (len(others) > 20)
            warnings.warn(
                f"{claims.label}: these lie beside the autoencoder, and are not loaded: {listed}.", stacklevel=2
            )

    def load(self, device: torch.device, dtype: torch.dtype | None) -> Autoencoder:
        """Fill the model. A `dtype` of None keeps each tensor's own."""
        expected = self.model.state_dict()
        state = {name: torch.zeros_like(tensor, device=device) for name, tensor in self._zeros.items()}
        for names in self._parts():
            read = {self.names[name]: tensor for name, tensor in self._container.read(names).items()}
            for name, tensor in mapping.to_ours(read, self.renaming).items():
                state[name] = self._placed(name, tensor.detach(), expected[name], device, dtype)
            del read, tensor
        self.model.load_state_dict(state, assign=True)
        for name, tensor in self._container.read(list(self._passed_on)).items():
            self.model._passed_on[self._passed_on[name]] = tensor.detach().to("cpu", copy=True)
        return self.model.eval()

    def _absorbing(self, family: Family, container: Container) -> Container:
        """`container` with the family's `absorbed` tensors multiplied in. They leave `names`."""
        in_file = {own: name for name, own in self.names.items()}
        scales: dict[str, str] = {}
        for absorbed, scaled in family.absorbed(in_file).items():
            del self.names[in_file[absorbed]]
            scales |= {in_file[name]: in_file[absorbed] for name in scaled}
        return quantised.with_scaled_rows(container, scales)

    def _set_aside(self, ours: list[str]) -> dict[str, str]:
        """Takes those tensors out of `names` and `tensors`, and gives their part of `names`."""
        aside = {name: own for name, own in self.names.items() if own in ours}
        self.names = {name: own for name, own in self.names.items() if name not in aside}
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if name not in ours}
        return aside

    @staticmethod
    def _statistics_in_file(family: Family, container: Container) -> dict[str, Any]:
        """Some files have as tensors what belongs in the config."""
        found = _tensors_named(container, family.statistics_as_tensors)
        return {name: values.flatten().tolist() for name, values in found.items()}

    def _published_with_this_encoder(self, arch: Arch) -> Record | None:
        """Fine-tunes mostly keep the encoder, so a few of its values tell whose latents these are."""
        for record in RECORDS.values():
            if record.encoder_sample is None:
                continue
            model, (name, sample) = arch_of(record.config), record.encoder_sample
            if (type(model), model.spatial_factor) != (type(arch), arch.spatial_factor):
                continue
            published = torch.tensor(sample, device="cpu")
            in_file = [
                theirs for theirs, own in self.names.items() if own == name and theirs in self._container.readers
            ]
            if in_file and self.tensors[name].shape == published.shape:
                values = self._container.read(in_file)[in_file[0]].detach().to("cpu", torch.float32)
                if (values - published).norm() < _SAME_ENCODER * published.norm():
                    return record
        return None

    def _parts(self) -> Iterator[list[str]]:
        sizes = {name: self._container.tensors[name].nbytes for name in self.names}
        limit, part, held = max(sum(sizes.values()) // _READS, 4 << 20), list[str](), 0
        # The largest first, while little else is in memory.
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            if part and held + sizes[name] > limit:
                yield part
                part, held = [], 0
            part.append(name)
            held += sizes[name]
        yield part

    def _stored_dtype(self, name: str) -> torch.dtype:
        """A product with scales is read in float32, but stands for a tensor of the dtype that the container names."""
        return dtype_for(self.model.arch, name, self.tensors[name], None)

    def _placed(
        self, name: str, tensor: Tensor, expected: Tensor, device: torch.device, dtype: torch.dtype | None
    ) -> Tensor:
        target = dtype_for(self.model.arch, name, tensor, dtype) if dtype else self._stored_dtype(name)
        # A copy, so that the model does not change with the file or with the caller's tensors.
        copy = not self._container.disposable or tensor.nbytes != tensor.untyped_storage().nbytes()
        return tensor.reshape(expected.shape).to(device, target, copy=copy, memory_format=torch.contiguous_format)


def _tensors_named(container: Container, last_parts: tuple[str, ...]) -> dict[str, Tensor]:
    """Copies of the tensors whose names end in one of `last_parts`, by that part."""
    names = [name for name in container.readers if name.rpartition(".")[2] in last_parts]
    found = container.read(names) if names else {}
    return {name.rpartition(".")[2]: values.detach().to("cpu", copy=True) for name, values in found.items()}


def dtype_for(arch: Arch, name: str, tensor: Tensor, wanted: torch.dtype | None) -> torch.dtype:
    """What one tensor becomes when a model is cast to `wanted`. None keeps its own dtype."""
    if _is_counter(name):
        return torch.int64
    if wanted is None:
        return tensor.dtype
    if name.partition(".")[0] in arch.stored_statistics and wanted.itemsize < 4:
        return torch.float32
    if torch.finfo(wanted).max < torch.finfo(tensor.dtype).max:
        largest = max(abs(float(v)) for v in torch.aminmax(tensor if tensor.itemsize > 1 else tensor.float()))
        if torch.finfo(wanted).max < largest < float("inf"):
            raise CheckpointError(f"{name} holds the value {largest:.3g}, which would overflow {wanted}")
    return wanted


def skeleton(arch: Arch, names: Mapping[str, Any]) -> Autoencoder:
    """The model on the meta device, without a half of which `names` has nothing."""
    with torch.device("meta"):
        model = arch.build()
    roots = {name.partition(".")[0] for name in names}
    statistics = () if roots & set(arch.stored_statistics) else arch.stored_statistics
    for half, quant in HALVES.values():
        for part in (half, quant, *statistics) if half not in roots else ():
            if part not in roots and hasattr(model, part):
                setattr(model, part, None)
    return model


def _drop_absent_quant_convs(model: Autoencoder, names: Mapping[str, Any]) -> None:
    for _, quant in HALVES.values():
        if f"{quant}.weight" not in names and hasattr(model, quant):
            setattr(model, quant, None)


def check(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    def line(names: list[str], problem: str) -> str:
        return problem.format(names[0][:120]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")

    missing = [name for name in expected if name not in found]
    surplus = [name for name in found if name not in expected]
    if missing or surplus:
        problems = [(missing, "is missing the tensor {}"), (surplus, "has the surplus tensor {}")]
        raise CheckpointError(" and ".join(line(*problem) for problem in problems if problem[0]))
    if wrong := [name for name in found if _squeezed(found[name]) != _squeezed(expected[name])]:
        shapes = f"its shape is {tuple(found[wrong[0]].shape)} where {tuple(expected[wrong[0]].shape)} is needed"
        raise CheckpointError(line(wrong, "has the misshapen tensor {}: " + shapes))
    if wrong := [name for name in found if not (found[name].is_floating_point() or _is_counter(name))]:
        raise CheckpointError(
            line(wrong, f"has the tensor {{}} quantised as {found[wrong[0]].dtype}, and no scale for it")
        )


def _squeezed(tensor: Tensor) -> list[int]:
    """Files differ on whether a linear layer is a 1×1 convolution, and on whether a 2-D kernel is one frame deep."""
    shape = list(tensor.shape)
    if len(shape) == 5 and shape[2] == 1 and shape[3] > 1:
        del shape[2]
    while shape and shape[-1] == 1:
        shape.pop()
    return shape


def _refuse_guessing(arch: Arch, given: Mapping[str, Any]) -> None:
    alike = {name: arch_of(record.config) for name, record in RECORDS.items()}
    alike = {
        n: a for n, a in alike.items() if type(a) is type(arch) and set(arch.differences(a)) <= set(a.decisive_keys)
    }
    if open_keys := [
        k for k in arch.decisive_keys if k not in given and len({getattr(a, k) for a in alike.values()}) > 1
    ]:
        raise CheckpointError(
            f"could be any of {', '.join(alike)}, which differ in {' and '.join(open_keys)}. Neither its tensors nor "
            "its name tell which. Pass like="
        )


def _is_counter(name: str) -> bool:
    return name.endswith(".num_batches_tracked")


def _candidates(model: Autoencoder, exact: bool) -> tuple[str, ...]:
    """The published models with this latent space and, if `exact`, with these sizes and statistics."""

    def traits(arch: Arch) -> list[Any]:
        sizes = [arch.traits(direction) for direction, (half, _) in HALVES.items() if getattr(model, half)]
        statistics = model.arch.statistics() and arch.statistics()
        return [arch.family, arch.channels[1], *([arch.channels, sizes, statistics] if exact else [])]

    return tuple(name for name, record in RECORDS.items() if traits(arch_of(record.config)) == traits(model.arch))
