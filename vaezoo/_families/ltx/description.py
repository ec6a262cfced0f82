"""The authors' description of the network, which their files carry as JSON in the metadata's `config`."""

import contextlib
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..._errors import CheckpointError
from .config import LTX2Arch, LTXArch

_CLASS = "CausalVideoAutoencoder"
_ONLY_FORM = {
    "dims": 3,
    "norm_layer": "pixel_norm",
    "latent_log_var": "uniform",
    "use_quant_conv": False,
    "normalize_latent_channels": False,
}
_COMPRESS = {"spatial": "compress_space", "temporal": "compress_time", "spatiotemporal": "compress_all"}
_KINDS = {"res_x", "res_x_y", *_COMPRESS.values(), *(f"{kind}_res" for kind in _COMPRESS.values())}


def read(metadata: Mapping[str, str], names: Collection[str]) -> dict[str, Any] | None:
    """The settings that shapes do not show. The sizes are read from the tensors."""
    second = any(name.startswith("audio_vae.") for name in names)
    with reading():
        whole = json.loads(metadata.get("config", "{}"))
        second |= "audio_vae" in whole
        if "vae" not in whole:
            return {"_class_name": LTX2Arch.config_class} if second else None
        return _settings(whole["vae"], second)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Inside, a description of the wrong form raises a `CheckpointError`."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(f"has a damaged description of the network in its metadata ({error!r:.80})") from None


def _settings(given: dict[str, Any], second: bool) -> dict[str, Any]:
    encoder, decoder = (given.get(f"{half}_blocks", given.get("blocks", [])) for half in ("encoder", "decoder"))
    unsupported = [
        f"{key} {given[key]!r}"
        for key, value in {"_class_name": _CLASS, **_ONLY_FORM}.items()
        if given.get(key, value) != value
    ]
    unsupported += [f"the block {kind!r}" for kind, _ in (*encoder, *decoder) if kind not in _KINDS]
    if unsupported:
        raise CheckpointError(f"is an unsupported autoencoder: an LTX network with {unsupported[0]}")
    config: dict[str, Any] = {key: given[key] for key in ("patch_size", "scaling_factor") if key in given}
    config["decoder_causal"] = given.get("causal_decoder", False)
    # The list is written from the pixel side, so a stage's upsampler follows its blocks.
    residual = []
    for kind, options in decoder:
        if kind == "res_x":
            residual.append(False)
        elif kind.startswith("compress") and residual and isinstance(options, dict):
            residual[-1] = kind == "compress_all" and options.get("residual", False)
    config["upsample_residual"] = residual[:-1]
    for half in ("encoder", "decoder"):
        if mode := given.get(f"{half}_spatial_padding_mode", given.get("spatial_padding_mode")):
            config[f"{half}_spatial_padding_mode"] = mode
    if second or any(kind in ("compress_space", "compress_time") for kind, _ in decoder):
        return {"_class_name": LTX2Arch.config_class, "decoder_spatial_padding_mode": "reflect"} | config
    return config


def encoder_blocks(arch: Any) -> list[Any]:
    stages, middle, _ = arch.structure()
    blocks: list[Any] = []
    for stage in stages:
        widening = {"multiplier": stage.outputs // stage.width}
        blocks.append(["res_x", {"num_layers": stage.blocks}])
        if stage.downsampler in _COMPRESS:
            blocks.append([f"{_COMPRESS[stage.downsampler]}_res", widening])
            continue
        if stage.downsampler:
            blocks.append(["compress_all", {}])
        if stage.outputs != stage.width:
            blocks.append(["res_x_y", widening])
    return [*blocks, ["res_x", {"num_layers": middle}]]


def write(arch: Any) -> dict[str, str]:
    """ComfyUI and the authors' code build the network from this."""
    encoder_stages, _, decoder_stages = arch.structure()
    if any(stage.residual and stage.upsampler in ("spatial", "temporal") for stage in decoder_stages):
        warnings.warn(
            "The ltx layout can describe a shortcut only on an upsampler of both space and time. Programs other than "
            "vaezoo will decode this file without the other shortcuts. The diffusers layout keeps them.",
            stacklevel=2,
        )
    decoder: list[Any] = []
    for before, stage in zip([decoder_stages[0], *decoder_stages], decoder_stages):
        if before.width != stage.width * stage.factor:
            sizes = {"in_channels": before.width, "out_channels": stage.width * stage.factor}
            is_usual = isinstance(arch, LTXArch)
            decoder.append(["res_x_y", {"multiplier": before.width // stage.width} if is_usual else sizes])
        if stage.upsampler:
            decoder.append([_COMPRESS[stage.upsampler], {"multiplier": stage.factor, "residual": bool(stage.residual)}])
        decoder.append(["res_x", {"num_layers": stage.blocks, "inject_noise": bool(stage.noise)}])
    keys = ("in_channels", "out_channels", "latent_channels", "patch_size", "scaling_factor", "timestep_conditioning")
    description = {"_class_name": _CLASS, **_ONLY_FORM, **{key: getattr(arch, key) for key in keys}} | {
        "encoder_blocks": encoder_blocks(arch),
        "decoder_blocks": decoder[::-1],
        "encoder_base_channels": encoder_stages[0].width,
        "decoder_base_channels": decoder_stages[-1].width,
        "causal_decoder": arch.decoder_causal,
    }
    # The format has one mode for both halves. Without it, LTX-2's encoder pads with zeros and its decoder reflects.
    if isinstance(arch, LTXArch) or arch.border("encode") == arch.border("decode"):
        description["spatial_padding_mode"] = arch.border("decode")
    return {"config": json.dumps({"vae": description})}
