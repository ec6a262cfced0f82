"""Settles a checkpoint's architecture from all that is known of it, and guesses only where published models agree."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._arch import Arch
from .._errors import CheckpointError, UsageError
from .._families.family import Family, arch_of, in_our_terms
from .._families.shapes import Config, Shapes
from .._registry import RECORDS, Record
from .._run.model import HALVES


class Claims(NamedTuple):
    """What is known about a checkpoint from outside its weights file."""

    config: Config | None = None
    """Of the config.json beside it."""
    overrides: Mapping[str, Any] = {}
    """The caller's."""
    like: Record | None = None
    published: Record | None = None
    """The record that it was downloaded as."""
    label: str = "The checkpoint"
    described: Config | None = None
    """Settings that shapes do not show, as another program has chosen them."""
    is_half: bool = False
    """The tensors are those of another program's encoder or decoder, which may leave its quant convolution outside."""


def settle(
    family: Family, tensors: Mapping[str, Tensor], claims: Claims, stored: Config | None, described: Config | None
) -> Arch:
    """`stored` is the config in the metadata of our own files, and `described` what the authors' metadata says."""
    overrides, config = in_our_terms(claims.overrides), claims.config and in_our_terms(claims.config)
    like = claims.like or (None if config else claims.published)
    model = arch_of(like.config) if like else None
    if like and model and model.family != family.name:
        raise CheckpointError(f"is of the {family.name} family, but {like.name} is of the {model.family} family")
    if stored and (not config or config.get("_class_name", stored["_class_name"]) == stored["_class_name"]):
        config = stored | (config or {})
    config = overrides if "_class_name" in overrides else config
    if config and "_class_name" in config:
        arch = arch_of(config | overrides)
        keys = arch.keys()
        if arch.family != family.name:
            raise CheckpointError(f"is of the {family.name} family, but its config is of the {arch.family} family")
        if not like:
            arch = _with_missing_statistics(arch, config | overrides, claims, stored)
    else:
        known = (model.to_config() if model else {}) | (described or {}) | (config or {}) | overrides
        arch = inferred(family, tensors, family.archs[0].unknown_statistics | known)
        # What the caller typed comes before the shapes, so that it has an effect or fails their check.
        arch = arch_of(arch.to_config() | {key: value for key, value in overrides.items() if value is not None})
        keys = [key for kind in family.archs for key in kind.keys()]  # noqa: SIM118
        if Shapes(tensors).has("decoder"):
            family.refuse_guessing(arch, known)
    if like and model:
        _check_likeness(arch, model, like.name, tensors)
        arch = with_statistics_of(model, arch, overrides)
    is_typed = overrides == claims.overrides and "_diffusers_version" not in overrides  # And not written by a program.
    if is_typed and (unknown := [key for key in overrides if key not in keys and not str(key).startswith("_")]):
        raise CheckpointError(f"has no config key {unknown[0]!r:.60}. Its keys are: {', '.join(arch.keys())}")
    return arch


def named_by_file(family: Family, tensors: Mapping[str, Tensor], label: str) -> Record | None:
    """The published model of these shapes whose name the file has. Of several, the one with the longest name."""

    def letters(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    name = letters(os.path.splitext(os.path.basename(label))[0])
    named = [record for record in RECORDS.values() if record.stem and letters(record.stem) in name]
    for record in sorted(named, key=lambda record: -len(letters(record.stem or ""))):
        with contextlib.suppress(CheckpointError):
            model = arch_of(record.config)
            if model.family == family.name and not model.differences(inferred(family, tensors, model.to_config())):
                return record
    return None


def with_statistics_of(model: Arch, arch: Arch, overrides: Mapping[str, Any]) -> Arch:
    published = {key: getattr(model, key) for key in model.keys()}  # noqa: SIM118
    return arch_of(arch.to_config() | _statistics(published, arch) | _statistics(overrides, arch))


def inferred(family: Family, tensors: Mapping[str, Tensor], base: Config) -> Arch:
    """`base`, with all that the shapes show written over it."""
    try:
        return arch_of(base | family.infer(Shapes(tensors), base))
    except (UsageError, TypeError, ZeroDivisionError, IndexError) as error:
        raise CheckpointError(
            f"has misshapen tensors, or settings that shapes do not show and that config= can give. {error}"
        ) from None


def _statistics(config: Mapping[str, Any], arch: Arch) -> Config:
    return {key: value for key, value in config.items() if key in arch.statistics_keys}


def _with_missing_statistics(arch: Arch, config: Config, claims: Claims, stored: Config | None) -> Arch:
    """Old configs have no scale. diffusers then uses its class's default, which only fits Stable Diffusion."""
    missing = [key for key in arch.unknown_statistics if key not in (*config, *arch.extensions) and key in arch.keys()]  # noqa: SIM118
    if not missing:
        return arch
    known = stored or (claims.published and arch_of(claims.published.config).to_config())
    known = known or _agreed_statistics(arch, config)
    if known is None:
        return arch_of(arch.to_config() | arch.unknown_statistics)
    return arch_of(arch.to_config() | _statistics(known, arch) | _statistics(config, arch))


def _agreed_statistics(arch: Arch, config: Config) -> Config | None:
    """The statistics that all published models with these shapes have, if `config` has no others."""
    published = (arch_of(record.config) for record in RECORDS.values())
    alike = [model for model in published if type(model) is type(arch) and not model.differences(arch)]
    if len({repr(model.statistics()) for model in alike}) != 1:
        return None
    agreed = _statistics(alike[0].to_config(), arch)
    with_own = arch_of(arch.to_config() | agreed | _statistics(config, arch))
    return agreed if repr(with_own.statistics()) == repr(alike[0].statistics()) else None


def _check_likeness(arch: Arch, model: Arch, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Widths and depths may differ from the published model's. The latent space and what leads to it may not."""
    if arch.channels[1] != model.channels[1]:
        raise CheckpointError(f"has {arch.channels[1]} latent channels, but {name} has {model.channels[1]}")
    for half, quant in HALVES.values():
        needed = getattr(model, f"use_{quant}", False) and any(key.startswith(half) for key in tensors)
        if needed and not getattr(arch, f"use_{quant}"):
            raise CheckpointError(f"is missing the tensor {quant}.weight, which {name} has")
