"""How ComfyUI's model of a family differs from ours in what it takes and gives. This imports nothing of ComfyUI."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from .shapes import Config


class InComfyUI:
    """By default the latents are raw, and shapes show all settings."""

    knows_its_compression: ClassVar[bool] = True
    """False if the factor that ComfyUI states cannot be trusted to tell models apart."""
    clamps: ClassVar[bool] = False
    """True if ComfyUI's model clamps its pixels, although the authors' does not."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        """ComfyUI's model."""

    def config(self) -> Config:
        """The settings that shapes do not show, as ComfyUI has chosen them."""
        return {}

    def left_to_comfyui(self, direction: str, shape: Sequence[int]) -> str | None:
        """Why ComfyUI has to do the call on an input of that shape itself, if it has to."""
        return None

    def to_ours(self, vae: Any, z: Tensor) -> Tensor:
        """ComfyUI's latents as `vae.decode` takes them."""
        return z

    def to_theirs(self, vae: Any, z: Tensor) -> Tensor:
        """Our latents as ComfyUI's inner model gives them."""
        return z

    def decoding(self, vae: Any, z: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """What to do to ComfyUI's latents first, and more keywords for `decode`."""
        return z, {}

    def frames(self, vae: Any, count: int) -> int:
        """How many of a clip's frames are encoded. A count that is not valid is padded."""
        return vae.arch.timing.previous_safe(count)

    def latent_frames(self, vae: Any, count: int) -> int | None:
        """How many latent frames ComfyUI gives for `count` frames, if that can be fewer than padding gives."""
        return None


class Normalised(InComfyUI):
    def to_ours(self, vae: Any, z: Tensor) -> Tensor:
        return vae.denormalize(z)

    def to_theirs(self, vae: Any, z: Tensor) -> Tensor:
        return vae.normalize(z)
