"""diffusers' attention switches. We have one attention, so only requests that would change no value are taken."""

from typing import Any

from diffusers.models import attention_processor
from torch import nn

from .._errors import UsageError
from .._families.h3 import transformer as h3
from .._families.kl import model as kl
from .._families.ltx25 import blocks as ltx25

_EQUIVALENT = (
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "XFormersAttnProcessor",
    "SlicedAttnProcessor",
)


def is_a_models_own(processor: Any) -> bool:
    return type(processor).__module__.startswith("diffusers.models.autoencoders.")


def require_equivalent(processor: Any) -> None:
    general_ones = [getattr(attention_processor, name, None) for name in _EQUIVALENT]
    if not is_a_models_own(processor) and type(processor) not in general_ones:
        raise UsageError(
            f"The attention processor {type(processor).__name__} is not supported: vaezoo has one attention, and "
            "would ignore it. Use diffusers' class for this."
        )


class _WithProcessor(nn.Module):
    """`processor` is what was last asked for. It is never called."""

    processor: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "processor":
            require_equivalent(value)
        super().__setattr__(name, value)

    def set_processor(self, processor: Any) -> None:
        self.processor = processor

    def get_processor(self, return_deprecated_lora: bool = False) -> Any:
        return self.processor


class Attention(_WithProcessor, kl.Attention):  # type: ignore[misc]
    pass


class H3Attention(_WithProcessor, h3.Attention):  # type: ignore[misc]
    pass


class LTX25Attention(_WithProcessor, ltx25.Attention):  # type: ignore[misc]
    pass


_WITH_PROCESSOR: dict[type, type] = {
    kl.Attention: Attention,
    h3.Attention: H3Attention,
    ltx25.Attention: LTX25Attention,
}


class AttentionSwitches(nn.Module):
    @property
    def attn_processors(self) -> dict[str, Any]:
        return {f"{name}.processor": m.processor for name, m in self.named_modules() if isinstance(m, _WithProcessor)}

    def set_attn_processor(self, processor: Any) -> None:
        names = self.attn_processors.keys()
        chosen = dict(processor) if isinstance(processor, dict) else dict.fromkeys(names, processor)
        if chosen.keys() != names:
            raise UsageError(f"The dict of processors must have the keys {list(names)}.")
        for one in chosen.values():
            require_equivalent(one)
        for name, one in chosen.items():
            self.get_submodule(name.removesuffix(".processor")).processor = one

    def set_default_attn_processor(self) -> None:
        self.set_attn_processor(attention_processor.AttnProcessor())

    def fuse_qkv_projections(self) -> None:
        """Fusing would change no value, so the layers stay as they are."""
        self.__dict__["original_attn_processors"] = self.attn_processors
        self.set_attn_processor(attention_processor.FusedAttnProcessor2_0())

    def unfuse_qkv_projections(self) -> None:
        self.set_attn_processor(self.__dict__.get("original_attn_processors", self.attn_processors))

    def _add_processors(self) -> None:
        for module in self.modules():
            if type(module) in _WITH_PROCESSOR:
                module.__class__ = _WITH_PROCESSOR[type(module)]
                module.processor = attention_processor.AttnProcessor2_0()
