"""A published checkpoint.

Licences and gating are as we know them: each record links to its model card, which decides.
"""

from dataclasses import dataclass
from typing import Any

APACHE = "Apache-2.0"


@dataclass(frozen=True)
class Record:
    name: str
    config: dict[str, Any]
    """A diffusers config, without the keys that have their default."""
    summary: tuple[str, str, int]
    """Family, compression and latent channels, for listing."""
    licence: str
    repo: str | None = None
    """On the hub, in the diffusers layout."""
    subfolder: str | None = "vae"
    gated: bool = False
    original: tuple[str, str] | None = None
    """The repo and the file of the authors' own layout."""
    url: str | None = None
    """Of a file that is not on the hub. Without this, `repo` and `home`, the model ships with vaezoo."""
    file: str | None = None
    """Its file in `repo`, if that holds it in no diffusers folder."""
    home: str | None = None
    """Where people get a file that vaezoo does not download."""
    stem: str | None = None
    """What its file's name contains, for a model that tensors cannot tell from another."""
    previews: tuple[str, ...] = ()
    """The models whose latents this one decodes."""
    lies_beside_a_vae: bool = False
    """True if `repo` has another model in `vae/`, and that is the one that the repo's name stands for."""
    absent_halves: tuple[str, ...] = ()
    """Those of its family that its file lacks."""
    advice_if_gated: str = ""
    encoder_sample: tuple[str, tuple[float, ...]] | None = None
    """One small tensor of the trained encoder, by which a file without a config is known to have these latents."""

    @property
    def card(self) -> str | None:
        address = self.url or self.home
        return f"https://huggingface.co/{self.repo}" if self.repo else address and address.partition("/raw/")[0]
