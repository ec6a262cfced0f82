"""The authors' description of the network, which their files carry as JSON in the metadata's `config`."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ..._errors import CheckpointError
from ..ltx.description import encoder_blocks, reading
from ..shapes import Config
from .config import STAGES, LTX25Arch

_CLASS = "CausalDiffusionVAE"
_DECODER_KEYS = {
    "stage5_kernel": "decoder_stage5_kernel",
    "timestep_scale_multiplier": "decoder_timestep_scale_multiplier",
    "default_num_inference_steps": "decoder_num_inference_steps",
}
"""Ours by the authors', for the settings that shapes do not show."""
_DISPUTED = ("decoder_model_output_type", "decoder_timestep_scale_multiplier", "decoder_num_inference_steps")
"""Where a description lacks one of these, the authors' code and ComfyUI assume different values."""
_IS_DESCRIBED = "_is_described"


def read(metadata: Mapping[str, str], names: Collection[str]) -> Config | None:
    """The settings that shapes do not show. The sizes are read from the tensors."""
    with reading():
        given = json.loads(metadata.get("config", "{}")).get("vae")
        return None if given is None else _settings(given) | {_IS_DESCRIBED: True}


def as_comfyui_reads(given: dict[str, Any]) -> Config:
    """ComfyUI takes the published value for whatever a description lacks."""
    with reading():
        return _settings(given)


def refuse_guessing(arch: LTX25Arch, known: Config) -> None:
    """A file with no description at all gets the published settings."""
    if known.get(_IS_DESCRIBED) and (absent := [key for key in _DISPUTED if key not in known]):
        raise CheckpointError(
            f"has a description without {', '.join(absent)}, for which the authors' code and ComfyUI assume "
            "different values. Pass like='ltx-2.5-vae' for the published ones, or give them in config="
        )


def _settings(given: dict[str, Any]) -> Config:
    encoder, decoder = given.get("encoder", {}), given.get("decoder", {})
    _require("_class_name", given, [_CLASS])
    _require("resampler_kind", decoder, ["linear"])
    _require("stage5_channels", decoder, [None, *decoder.get("stage_channels", [decoder.get("stage5_channels")])[-1:]])
    _require("norm_layer", encoder, ["pixel_norm"])
    _require("latent_log_var", encoder, ["constant", "uniform"])
    config: Config = {ours: decoder[theirs] for theirs, ours in _DECODER_KEYS.items() if theirs in decoder}
    if "model_output_type" in given:
        config["decoder_model_output_type"] = given["model_output_type"]
    if "stage_kernels" in decoder:
        config["decoder_stage_kernels"] = decoder["stage_kernels"][: STAGES - 1]
    if "upsamples" in decoder:
        config["decoder_upsample_strides"] = [stride for stride, _ in decoder["upsamples"]]
    if "spatial_padding_mode" in encoder:
        config["encoder_spatial_padding_mode"] = encoder["spatial_padding_mode"]
    if encoder.get("latent_log_var") == "uniform":
        config["encoder_logvar"] = None
    elif "latent_log_var_value" in encoder:
        config["encoder_logvar"] = encoder["latent_log_var_value"]
    return config


def _require(key: str, given: Mapping[str, Any], allowed: list[Any]) -> None:
    if key in given and given[key] not in allowed:
        raise CheckpointError(f"is an unsupported autoencoder: an LTX diffusion decoder with {key} {given[key]!r:.60}")


def write(arch: LTX25Arch) -> dict[str, str]:
    """ComfyUI and the authors' code build the network from this."""
    logvar = arch.encoder_logvar
    encoder = {
        "in_channels": arch.out_channels,
        "out_channels": arch.latent_channels,
        "blocks": encoder_blocks(arch.of_encoder()),
        "base_channels": arch.latent_channels,
        "patch_size": arch.patch_size,
        "spatial_padding_mode": arch.encoder_spatial_padding_mode,
        "norm_layer": "pixel_norm",
        "latent_log_var": "uniform" if logvar is None else "constant",
        **({} if logvar is None else {"latent_log_var_value": logvar}),
    }
    decoder = {
        "in_channels": arch.latent_channels,
        "out_channels": arch.out_channels,
        "patch_size": arch.patch_size,
        "head_dim": arch.decoder_head_dim,
        "stage_channels": arch.decoder_stage_channels,
        "stage_depths": arch.decoder_stage_depths,
        "stage_kernels": arch.windows,
        "upsamples": list(zip(arch.decoder_upsample_strides, arch.decoder_upsample_channel_reductions)),
        "t_emb_dim": arch.decoder_t_emb_dim,
        "resampler_kind": "linear",
        **{theirs: getattr(arch, ours) for theirs, ours in _DECODER_KEYS.items()},
    }
    whole = {"_class_name": _CLASS, "model_output_type": arch.decoder_model_output_type}
    return {"config": json.dumps({"vae": whole | {"encoder": encoder, "decoder": decoder}})}
