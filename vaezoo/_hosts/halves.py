"""Finds the encoder and the decoder in a host's object, and gives our `forward` to both, or to neither."""

from typing import Any

from torch import nn

from .._autoencoder import Autoencoder
from .._checkpoints import recognize
from .._checkpoints.settings import Claims
from .._chunking import Direction
from .._errors import CheckpointError, UsageError
from .._run.model import HALVES
from . import probe
from .binding import Binding
from .half import Forward, StreamingForward, signature_of

_HOLDERS = ("vae", "model", "first_stage_model", "module")
"""The attributes in which programs keep an autoencoder, or the object around it."""
_DEEPEST = 3
_FURTHER_ARGUMENTS = {
    "kl": {"latent_embeds"},
    "wan": {"feat_cache", "feat_idx", "first_chunk"},
    "hunyuan15": set[str](),
}
"""By each family that is served, what its halves are known to take after their input."""


def owner_in(obj: object) -> Any:
    """The outermost object in `obj` that has an encoder or a decoder."""
    candidates = [obj]
    for _ in range(_DEEPEST + 1):
        for candidate in candidates:
            if _halves_of(candidate):
                return candidate
        inner = (getattr(candidate, name, None) for candidate in candidates for name in _HOLDERS)
        candidates = [candidate for candidate in inner if candidate is not None]
    raise UsageError(
        f"This {type(obj).__name__} has no module called encoder or decoder, neither itself nor in its "
        f"{', '.join(_HOLDERS)}. Pass the object that has them."
    )


def swap_halves(owner: Any, max_memory: int | None) -> None:
    halves = _halves_of(owner)
    forwards: dict[Direction, Forward] = {}
    for direction, half in halves.items():
        try:
            forwards[direction] = _forward_for(half, direction)
        except CheckpointError as error:
            problem = str(error).rstrip(".")
            name = f"The {HALVES[direction][0]} of this {type(owner).__name__}"
            raise UsageError(f"{name} {problem}. Nothing was changed.") from error.__cause__
    for direction, half in halves.items():
        forwards[direction].max_memory = max_memory
        setattr(half, _place_of_forward(half), forwards[direction])


def _halves_of(owner: object) -> dict[Direction, nn.Module]:
    found = {direction: getattr(owner, name, None) for direction, (name, _) in HALVES.items()}
    uncompiled = {direction: getattr(half, "_orig_mod", half) for direction, half in found.items()}
    return {direction: half for direction, half in uncompiled.items() if isinstance(half, nn.Module)}


def _place_of_forward(half: nn.Module) -> str:
    """If accelerate has hooked the half, its wrapper has to stay around us."""
    return "_old_forward" if "_hf_hook" in vars(half) else "forward"


def _forward_for(half: nn.Module, direction: Direction) -> Forward:
    present = getattr(half, _place_of_forward(half))
    if isinstance(present, Forward):
        return present
    if getattr(present, "__func__", None) is not type(half).forward:
        raise CheckpointError("has a forward that was replaced or wrapped. Call swap before the line that does so")
    network = _network_on(half, direction)
    streams = network.arch.family == "wan"
    _refuse_unknown_arguments(half, network.arch.family)
    with probe.undisturbed():
        twin = probe.RandomCopies().of(half)
        findings = probe.compare(twin, direction, _network_on(twin, direction), streams)
    if not streams:
        return Forward(half, direction, network)
    forward = StreamingForward(half, direction, network)
    forward.returns_lists, forward.takes_lone_frames = findings
    return forward


def _network_on(half: nn.Module, direction: Direction) -> Autoencoder:
    name = HALVES[direction][0]
    weights = dict(half.named_parameters(name, remove_duplicate=False))
    if wrapped := next((key for key in weights if recognize.unwrapped(key) != key), None):
        raise CheckpointError(f"has wrapped layers, such as {wrapped}. Call swap before the line that wraps them")
    family = recognize.select(weights)[0].name
    if family not in _FURTHER_ARGUMENTS:
        raise CheckpointError(
            f"is of the {family} family. swap serves the halves of {', '.join(_FURTHER_ARGUMENTS)}; for the others, "
            "use vaezoo.diffusers.swap or vaezoo.load"
        )
    binding = Binding(weights, Claims(described=_settings_of(half), is_half=True))
    binding.share(dict(half.named_modules(prefix=name, remove_duplicate=False)))
    # After an overflow of float16, a pass with gradients then only warns, so that a gradient scaler can skip the step.
    getattr(binding.network, name).training = True
    return binding.network


def _settings_of(half: nn.Module) -> dict[str, Any]:
    """What shapes do not show. Wan 2.2 folds its patches outside the halves."""
    groups = next((layer.num_groups for layer in half.modules() if isinstance(layer, nn.GroupNorm)), None)
    return {"patch_size": 1} if groups is None else {"norm_num_groups": groups}


def _refuse_unknown_arguments(half: nn.Module, family: str) -> None:
    """A probe cannot tell what they would do."""
    _, *further = signature_of(half).parameters.values()
    names = {parameter.name for parameter in further if parameter.kind is not parameter.VAR_KEYWORD}
    if unknown := sorted(names - _FURTHER_ARGUMENTS[family]):
        raise CheckpointError(f"takes the argument {unknown[0]}, which vaezoo does not know")
    if family == "wan" and not {"feat_cache", "feat_idx"} <= names:
        raise CheckpointError("does not take the arguments feat_cache and feat_idx, as Wan's halves do")
