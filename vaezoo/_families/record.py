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
    """Of a file that is not on the hub. With neither this nor `repo`, the model ships with vaezoo."""
    previews: tuple[str, ...] = ()
    """The models whose normalised latents this one decodes."""
    advice_if_gated: str = ""
    encoder_sample: tuple[str, tuple[float, ...]] | None = None
    """One small tensor of the trained encoder, by which a file without a config is known to have these latents."""

    @property
    def card(self) -> str | None:
        return f"https://huggingface.co/{self.repo}" if self.repo else self.url and self.url.partition("/raw/")[0]
