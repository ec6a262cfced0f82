"""Shapes do not show how the decoder pads, whether it is causal, and whether its upsamplers have a shortcut."""

from typing import Any

from ..._errors import CheckpointError
from ..family import arch_of
from ..shapes import Config
from .config import LTXArch
from .records import RECORDS

_UNREGISTERED = (
    LTXArch(),
    LTXArch(
        decoder_block_out_channels=(256, 512, 1024),
        decoder_layers_per_block=(5, 6, 7, 8),
        decoder_spatio_temporal_scaling=(True,) * 3,
        decoder_inject_noise=(True, True, True, False),
        upsample_residual=(True,) * 3,
        upsample_factor=(2,) * 3,
        timestep_conditioning=True,
    ),
)
"""LTX-Video 0.9.0 and 0.9.1, which are published too."""


def published() -> list[Any]:
    return [*_UNREGISTERED, *(arch_of(record.config) for record in RECORDS)]


def refuse_guessing(arch: Any, known: Config) -> None:
    """Raises unless each such setting of `arch` is `known`, or is that of every published decoder of its shapes."""
    alike = [other for other in published() if _decoder_shapes(other) == _decoder_shapes(arch)]
    given = set(known)
    if "_class_name" in known:  # Each class has a padding of its own, unless a config names another.
        given.add("decoder_spatial_padding_mode")
    open_keys = [
        key
        for key, value in _hidden_settings(arch).items()
        if key not in given and {_hidden_settings(other)[key] for other in alike} != {value}
    ]
    if open_keys:
        raise CheckpointError(
            f"has no config, and neither its shapes nor a published model with such shapes tell its "
            f"{', '.join(open_keys)}. Pass like=, or give them in config="
        )


def _decoder_shapes(arch: Any) -> object:
    stages = [stage._replace(residual=False) for stage in arch.structure().decoder]
    return stages, arch.timestep_conditioning, arch.latent_channels


def _hidden_settings(arch: Any) -> dict[str, object]:
    return {
        "decoder_spatial_padding_mode": arch.border("decode"),
        "decoder_causal": arch.decoder_causal,
        "upsample_residual": tuple(bool(stage.residual) for stage in arch.structure().decoder),
    }
