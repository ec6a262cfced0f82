"""diffusers' attention switches. We have one attention, so only requests that would change no value are taken."""

from typing import Any

from diffusers.models import attention_processor
from torch import nn

from .._errors import UsageError
from .._families.kl.model import Attention

_EQUIVALENT = (
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "XFormersAttnProcessor",
    "SlicedAttnProcessor",
)


class AttentionSwitches(nn.Module):
    @property
    def attn_processors(self) -> dict[str, Any]:
        """What was last asked for. None of them is ever called."""
        chosen = self.__dict__.get("_processors", {})
        names = [f"{name}.processor" for name, module in self.named_modules() if isinstance(module, Attention)]
        return {name: chosen.get(name) or attention_processor.AttnProcessor2_0() for name in names}

    def set_attn_processor(self, processor: Any) -> None:
        names = self.attn_processors.keys()
        chosen = dict(processor) if isinstance(processor, dict) else dict.fromkeys(names, processor)
        if chosen.keys() != names:
            raise UsageError(f"The dict of processors must have the keys {list(names)}.")
        for one in chosen.values():
            if type(one) not in [getattr(attention_processor, name, None) for name in _EQUIVALENT]:
                raise UsageError(
                    f"The attention processor {type(one).__name__} is not supported: vaezoo has one attention, and "
                    "would ignore it. Use diffusers' class for this."
                )
        self.__dict__["_processors"] = chosen

    def set_default_attn_processor(self) -> None:
        self.set_attn_processor(attention_processor.AttnProcessor())

    def fuse_qkv_projections(self) -> None:
        """Fusing would change no value, so the layers stay as they are."""
        self.__dict__["original_attn_processors"] = self.attn_processors
        self.set_attn_processor(attention_processor.FusedAttnProcessor2_0())

    def unfuse_qkv_projections(self) -> None:
        self.set_attn_processor(self.__dict__.get("original_attn_processors", self.attn_processors))
