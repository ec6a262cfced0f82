"""The authors' layouts, as data. Ours is "diffusers". Each is generated from names in either layout."""

from collections.abc import Callable, Collection

from ..._arch import Arch
from ..mapping import Layout
from . import efficientvit, ldm, wan

LAYOUTS: dict[str, dict[str, Callable[[Collection[str], Arch | None], Layout]]] = {
    "kl": {"ldm": ldm.ldm, "bfl": ldm.bfl},
    "wan": {"wan": wan.wan},
    "cogvideox": {"sat": ldm.sat},
    "dc": {"efficientvit": efficientvit.efficientvit},
}


def for_reading(family: str, names: Collection[str]) -> Layout:
    """Every renaming that a file of this family may need."""
    *_, widest = LAYOUTS[family].values()
    return [*widest(names, None), ldm.OLD_ATTENTION] if family == "kl" else widest(names, None)


def name_of(family: str, names: Collection[str]) -> str:
    if not any(part in name for name in names for part in (".mid.", ".middle.", ".op_list.")):
        return "diffusers"
    nested = any(name.startswith(("encoder.quant_conv.", "decoder.post_quant_conv.")) for name in names)
    return "bfl" if family == "kl" and nested else next(iter(LAYOUTS[family]))
