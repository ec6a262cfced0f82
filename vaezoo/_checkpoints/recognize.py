"""Picks the autoencoder out of a checkpoint's names, or says what the checkpoint is instead."""

import functools
import itertools
import re
import warnings
from collections.abc import Collection, Mapping

from torch import Tensor

from .._errors import CheckpointError
from .._families.family import Family, families
from .._families.names import mentions

_HALVES = ("encoder", "decoder")
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARTS = r"(?:conv_in|conv_out|conv1|project_in|mid_block|mid|middle|up_blocks|down_blocks|upsamples|downsamples)"
_ANCHOR = re.compile(rf"((?:.*\.)?)(?:en|de)coder\.(?:{_PARTS}|transformer_blocks|(?:layers\.)?\d+\.conv\.0)\.")
_BARE_DECODER = re.compile(r"((?:.*?\.)??)(?:up_blocks|up|upsamples|stages)\.\d+\.")
_USUAL_NEIGHBOURS = re.compile(
    r"(loss|lpips|perceptual|disc|(model_)?ema|optim|model\.|unet|transformer|cond_stage|conditioner|text_encoder"
    r"|denoiser|logvar$|global_step$|step$|epoch$|rng|callbacks|lr_sched|scheduler|scaler|hyper_param|loops"
    r"|audio_vae|vocoder|text_embedding_projection|betas$|.*alphas_cumprod|posterior_|scale_factor$|v_pred$|ztsnr$)"
)
_AVERAGED = r"(^|[._])ema([._]|$)"
_ADAPTER = r"lora[._]|\.(lokr|hada)_|\.dora_"
_DENOISER = (
    r"time_embed\.|diffusion_model|transformer_blocks|(double|single|joint|input)_blocks|t_embedder|time_in\.|cross_attn"
    r"|time_embedding"
)
_UNSUPPORTED = {
    r"(^|\.)quantize\.": "a VQ autoencoder",
    r"time_mixer|time_stack|time_conv_out": "Stable Video Diffusion's temporal decoder",
    r"condition_encoder": "an asymmetric autoencoder",
    r"decoder_unet": "a consistency decoder",
    r"(^|decoder\.)blocks\.0\.scale1$": "Sol-H3's decoder",
    r"(en|de)coder\.block_in\.|decoder\.blocks\.0\.1\.stack": "a Mochi autoencoder",
    r"\.(weight_[gv]|snake1\.alpha)$": "an audio autoencoder",
}


def unwrapped(name: str) -> str:
    """Without the parts that DDP, FSDP, checkpointing and `torch.compile` add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def select(tensors: Mapping[str, Tensor]) -> tuple[Family, dict[str, str], list[str]]:
    """The family, the autoencoder's names in the file and within itself, and the unknown networks beside it."""
    plain = {name: unwrapped(name) for name in tensors}
    inside = _inside(plain)
    beside = _unknown_parts_beside(plain, inside)
    if beside and mentions(plain.values(), r"(^|\.)tiny_vae\."):
        parts = ", ".join(beside)[:200]
        raise CheckpointError(f"is an unsupported autoencoder: a tiny one inside further layers ({parts}), like fal's")
    if mentions(inside.values(), rf"{_ADAPTER}|{'|'.join(_UNSUPPORTED)}"):
        raise CheckpointError(_what_else(inside.values()))
    family = family_of({own: tensors[name] for name, own in inside.items() if _root(own) in _HALVES})
    inside = {name: own for name, own in inside.items() if own not in family.unread}
    others = sorted({_root(own) for own in inside.values()} - {*_HALVES, *family.outside_halves})
    return family, {name: own for name, own in inside.items() if _root(own) not in others}, others + beside


def names_in_autoencoder(names: Collection[str]) -> set[str]:
    """Those of the autoencoder's own layers, whatever their shapes and its family are."""
    roots = {*_HALVES, *(root for family in families().values() for root in family.outside_halves)}
    return {name for name, own in _inside({name: unwrapped(name) for name in names}).items() if _root(own) in roots}


def family_of(tensors: Mapping[str, Tensor]) -> Family:
    claiming = [family for family in families().values() if family.claims(tensors)]
    if len(claiming) == 1:
        return claiming[0]
    if claiming:
        raise CheckpointError(f"mixes the tensors of several families: {', '.join(f.name for f in claiming)}")
    raise CheckpointError(f"is an unsupported autoencoder: it is of none of the families {', '.join(families())}")


def averaged(selected: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """`selected`, with the averaged copy of each tensor in its place. LDM names those without the dots."""
    if all(re.search(_AVERAGED, name) for name in selected):
        return dict(selected)
    dotless = {unwrapped(name).replace(".", ""): name for name in names if re.search(_AVERAGED, name)}
    endings = {name: own.replace(".", "") for name, own in selected.items()}
    longest = sorted(endings.values(), key=len, reverse=True)
    found = (key.removesuffix(end) for end in longest for key in dotless if key.endswith(end))
    if (prefix := next(found, None)) is None:
        raise CheckpointError("holds no averaged weights of its autoencoder. Leave out ema=True")
    copies = {name: dotless.get(prefix + end) for name, end in endings.items()}
    if plain := [own for name, own in selected.items() if copies[name] is None and own.endswith(".weight")]:
        warnings.warn(
            f"{len(plain)} layers have no averaged weights and keep their own, such as {plain[0]}.", stacklevel=2
        )
    return {copies[name] or name: own for name, own in selected.items()}


def _inside(plain: Mapping[str, str]) -> dict[str, str]:
    """The tensors under the autoencoder's prefix, without that and without the networks that usually lie beside it."""
    for family in families().values():
        if (located := family.locate(set(plain.values()))) is not None:
            return {name: located[own] for name, own in plain.items()}
    prefixes = {match[1] for name in plain.values() if (match := _ANCHOR.match(name))}
    bare = not prefixes and not mentions(plain.values(), rf"{_DENOISER}|(^|\.)down(_blocks|samples)?\.")
    if bare:
        prefixes = {match[1] for name in plain.values() if (match := _BARE_DECODER.match(name))}
        prefixes = {p for p in prefixes if mentions(plain.values(), rf"^{re.escape(p)}(conv_in|conv1|project_in)\.")}
    if not prefixes:
        raise CheckpointError(_what_else(plain.values()))
    prefix = _main(prefixes)
    inside = {name: own.removeprefix(prefix) for name, own in plain.items() if own.startswith(prefix)}
    copies = tuple(other.removeprefix(prefix) for other in prefixes if other != prefix and other.startswith(prefix))
    inside = {name: own for name, own in inside.items() if not (_USUAL_NEIGHBOURS.match(own) or own.startswith(copies))}
    if not bare:
        return inside
    outside = {
        root for family in families().values() for root in family.outside_halves if not re.fullmatch(_PARTS, root)
    }
    return {name: own if _root(own) in outside else f"decoder.{own}" for name, own in inside.items()}


def _unknown_parts_beside(plain: Mapping[str, str], inside: Mapping[str, str]) -> list[str]:
    """The networks outside the autoencoder's prefix, except those that usually lie there and its own copies."""
    prefix = functools.reduce(_shared_start, (plain[name].split(".")[:-1] for name in inside))
    outer_names = [own for name, own in plain.items() if name not in inside]
    copies = tuple({match[1] for own in outer_names if (match := _ANCHOR.match(own)) and match[1]})
    names_by_part = dict[str, list[str]]()
    for own in outer_names:
        path = own.split(".")
        shared = len(_shared_start(path[:-1], prefix))
        if not (own.startswith(copies) or _USUAL_NEIGHBOURS.match(".".join(path[shared:]))):
            names_by_part.setdefault(".".join(path[: shared + 1]), []).append(own)
    return sorted(part for part, names in names_by_part.items() if not mentions(names, f"{_DENOISER}|{_AVERAGED}"))


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    return [part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))]


def _root(name: str) -> str:
    return name.partition(".")[0]


def _main(prefixes: set[str]) -> str:
    """Training runs keep averaged and frozen copies beside the model, and full checkpoints one for sound."""
    chosen = {p for p in prefixes if not re.search(r"(^|[._])(ema|loss|teacher|audio)([._]|$)", p)} or prefixes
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
    if mentions(names, _ADAPTER):
        return "is or holds a LoRA adapter, not a plain autoencoder. Merge it into its base model first"
    for pattern, kind in _UNSUPPORTED.items():
        if mentions(names, pattern):
            return f"is an unsupported autoencoder: {kind}"
    if mentions(names, _DENOISER):
        return "is a denoiser (a diffusion model), with no autoencoder in it"
    return f"holds no supported autoencoder: its {len(names)} tensors begin with {next(iter(names))[:80]!r}"
