"""Picks the autoencoder out of a checkpoint's names, or says what the checkpoint is instead."""

import re
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from .._errors import CheckpointError

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARTS = r"(?:conv_in|conv_out|conv1|project_in|mid_block|mid|middle|up_blocks|down_blocks|upsamples|downsamples)"
_ANCHOR = re.compile(rf"((?:.*\.)?)(?:en|de)coder\.{_PARTS}\.")
_BARE_DECODER = re.compile(r"((?:.*?\.)??)(?:up_blocks|up|upsamples|stages)\.\d+\.")
_OUTSIDE_HALVES = ("quant_conv.", "post_quant_conv.", "bn.", "conv2.")
_NEIGHBOURS = re.compile(
    r"(loss|lpips|perceptual|disc|(model_)?ema|optim|model\.|unet|transformer|cond_stage|conditioner|text_encoder"
    r"|denoiser|logvar$|global_step$|step$|epoch$|rng|callbacks|lr_sched|scheduler|scaler|hyper_param|loops)"
)
_ADAPTER = r"lora[._]|\.(lokr|hada)_|\.dora_"
_DENOISER = (
    r"time_embed|diffusion_model|transformer_blocks|(double|single|joint|input)_blocks|t_embedder|time_in\.|cross_attn"
)
_UNSUPPORTED = {
    r"(^|\.)quantize\.": "a VQ autoencoder",
    r"time_mixer|time_stack|time_conv_out": "Stable Video Diffusion's temporal decoder",
    r"per_channel_statistics|\.res_blocks\.|^latents_mean$": "an LTX-Video autoencoder",
    r"condition_encoder": "an asymmetric autoencoder",
    r"decoder_unet": "a consistency decoder",
    r"^(decoder\.(layers\.)?|taesd_decoder\.)?\d+\.conv\.0\.weight$": "a tiny autoencoder (TAESD, TAEHV)",
    r"(en|de)coder\.block_in\.|decoder\.blocks\.0\.1\.stack": "a Mochi autoencoder",
    r"\.(weight_[gv]|snake1\.alpha)$": "an audio autoencoder",
}


def unwrapped(name: str) -> str:
    """Without the parts that DDP, FSDP, checkpointing and `torch.compile` add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def select(names: Collection[str]) -> dict[str, str]:
    """The autoencoder's tensors: from their names in the file to their names within it."""
    plain = {name: unwrapped(name) for name in names}
    prefixes = {match[1] for name in plain.values() if (match := _ANCHOR.match(name))}
    bare = not prefixes and not _mentions(plain.values(), rf"{_DENOISER}|(^|\.)down(_blocks|samples)?\.")
    if bare:
        prefixes = {match[1] for name in plain.values() if (match := _BARE_DECODER.match(name))}
        prefixes = {p for p in prefixes if _mentions(plain.values(), rf"^{re.escape(p)}(conv_in|conv1|project_in)\.")}
    if not prefixes:
        raise CheckpointError(_what_else(plain.values()))
    prefix = _main(prefixes)
    inside = {name: own.removeprefix(prefix) for name, own in plain.items() if own.startswith(prefix)}
    others = tuple(other.removeprefix(prefix) for other in prefixes if other != prefix and other.startswith(prefix))
    inside = {name: own for name, own in inside.items() if not (_NEIGHBOURS.match(own) or own.startswith(others))}
    if _mentions(inside.values(), rf"{_ADAPTER}|{'|'.join(_UNSUPPORTED)}"):
        raise CheckpointError(_what_else(inside.values()))
    if bare:
        return {name: own if own.startswith(_OUTSIDE_HALVES) else f"decoder.{own}" for name, own in inside.items()}
    return inside


def family_of(tensors: Mapping[str, Tensor]) -> str:
    if _mentions(tensors, r"\.op_list\.|_blocks\.\d+\.\d+\."):
        return "dc"
    ranks = {tensor.ndim for tensor in tensors.values()}
    if _mentions(tensors, r"\.gamma$") and not _mentions(tensors, r"conv_in\.conv\."):
        return "wan"
    if 5 in ranks and _mentions(tensors, r"conv1\.conv\.") and not _mentions(tensors, r"\.att(n_1|entions)\.|\.gamma$"):
        return "cogvideox"
    if _mentions((name for name, tensor in tensors.items() if tensor.ndim == 4), r"\.(resnets|block)\.\d+\.conv[12]\."):
        return "kl"
    raise CheckpointError("is an unsupported autoencoder: none of the KL, Wan, CogVideoX and DC-AE families")


def _main(prefixes: set[str]) -> str:
    """Training runs keep averaged and frozen copies beside the model."""
    chosen = {p for p in prefixes if not re.search(r"(^|[._])(ema|loss|teacher)([._]|$)", p)} or prefixes
    chosen = {p for p in chosen if p.endswith(("first_stage_model.", "vae."))} or chosen
    if len(chosen) > 1:
        first, second = sorted(chosen)[:2]
        raise CheckpointError(
            f"holds several autoencoders, under {first!r} and {second!r}. Load a dict with one of them"
        )
    return chosen.pop()


def _what_else(names: Collection[str]) -> str:
    if not names:
        return "holds no tensors, and so no autoencoder. If it is a pickled module, save its state_dict() instead"
    if _mentions(names, _ADAPTER):
        return "is or holds a LoRA adapter, not a plain autoencoder. Merge it into its base model first"
    for pattern, kind in _UNSUPPORTED.items():
        if _mentions(names, pattern):
            return f"is an unsupported autoencoder: {kind}"
    if _mentions(names, _DENOISER):
        return "is a denoiser (a diffusion model), with no autoencoder in it"
    return f"holds no supported autoencoder: its {len(names)} tensors begin with {next(iter(names))[:80]!r}"


def _mentions(names: Iterable[str], pattern: str) -> bool:
    search = re.compile(pattern).search
    return any(search(name) for name in names)
