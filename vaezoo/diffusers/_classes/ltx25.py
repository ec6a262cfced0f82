"""LTX-2.5's diffusion decoder, which pipelines call `diffusion_decoder`."""

from typing import Any, ClassVar

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from ..._errors import UsageError
from ..._families.ltx25.config import LTX25Arch
from ..._families.ltx25.model import LTX25
from ..._ops import Block
from ..._ops.offloading import is_offloaded
from ..._ops.ordinary import fallback_reason
from ..._run.options import Extras, Options
from .._adapter import decoded
from .._attention import AttentionSwitches, is_a_models_own
from .._cell_tiles import decode_in_tiles
from .._deriving import constructor, their_class, theirs
from .._switches import Windowed

_AXES = ("num_frames", "height", "width")


class LTX2VideoDiffusionDecoderModel(Windowed, AttentionSwitches, LTX25, theirs("LTX2VideoDiffusionDecoderModel")):  # type: ignore[misc]
    """LTX-2.5's diffusion decoder. It needs no NATTEN, and no tiles."""

    _arch_kind = LTX25Arch
    _builds_encoder = False
    _default_tiles = (768, 704)
    _keeps_statistics_wide = False  # Pipelines expect them in the model's dtype.
    _no_split_modules: ClassVar[list[str]] = ["TransformerBlock", "DiffusionBlock"]
    __init__ = constructor(LTX25Arch)

    @apply_forward_hook
    def decode(  # type: ignore[override]
        self,
        z: Tensor,
        generator: Any = None,
        num_inference_steps: int | None = None,
        return_dict: bool = True,
        keyframe_latents: Tensor | None = None,
        keyframe_frame_indices: Any = None,
    ) -> Any:
        self._latents(z)
        if keyframe_latents is not None or keyframe_frame_indices is not None:
            keyframes = keyframe_latents, keyframe_frame_indices
            return self._in_diffusers().decode(z, generator, num_inference_steps, return_dict, *keyframes)
        factors = self.temporal_factor, self.spatial_factor, self.spatial_factor
        is_large = any(n > size // factor for n, size, factor in zip(z.shape[2:], self._tile_settings("min"), factors))
        return decoded(self._decoded(z, generator, num_inference_steps, self.use_tiling and is_large), return_dict)

    def forward(  # type: ignore[override]
        self,
        z: Tensor,
        generator: Any = None,
        num_inference_steps: int | None = None,
        return_dict: bool = True,
        keyframe_latents: Tensor | None = None,
        keyframe_frame_indices: Any = None,
    ) -> Any:
        return self.decode(z, generator, num_inference_steps, return_dict, keyframe_latents, keyframe_frame_indices)

    def tiled_decode(  # type: ignore[override]
        self,
        z: Tensor,
        generator: Any = None,
        num_inference_steps: int | None = None,
        keyframe_latents: Tensor | None = None,
        keyframe_frame_indices: Any = None,
    ) -> Tensor:
        self._latents(z)
        if keyframe_latents is not None or keyframe_frame_indices is not None:
            keyframes = keyframe_latents, keyframe_frame_indices
            return self._in_diffusers().tiled_decode(z, generator, num_inference_steps, *keyframes)
        return self._decoded(z, generator, num_inference_steps, in_tiles=True)

    def _init_switches(self) -> None:
        super()._init_switches()
        self._add_processors()
        self.tile_sample_min_num_frames, self.tile_sample_stride_num_frames = 80, 56

    def _tile_settings(self, kind: str) -> list[int]:
        return [getattr(self, f"tile_sample_{kind}_{axis}") for axis in _AXES]

    def _decoded(self, z: Tensor, generator: Any, steps: int | None, in_tiles: bool) -> Tensor:
        """Latents that are too small for the windows are padded, and never tiled."""
        extras = Extras(generator=generator, settings=self._settings_for(steps or None))
        if not in_tiles or z.ndim != 5 or self.arch.computed_latents("decode", z.shape[2:]) != z.shape[2:]:
            return self._pass("decode", z, tuple(z.shape), Options(self._max_memory), extras=extras)
        options = Options(self._max_memory, **self._as_one_of(2, {}))
        return decode_in_tiles(self, z, self._tile_settings("min"), self._tile_settings("stride"), options, extras)

    def _in_diffusers(self) -> Any:
        """diffusers' own model around our layers. Only that decodes with key frames."""
        for path, block in self.named_modules():
            if path and isinstance(block, Block) and (fallback_reason(block) or is_offloaded(block)):
                raise UsageError(
                    f"Key frames are decoded by diffusers' own code, which would not see what was done to {path}. "
                    "Use diffusers' class for this."
                )
        with torch.device("meta"):
            stock = their_class(self.arch.config_class).from_config(self.config)
        for path, module in list(stock.named_modules()):
            if isinstance(module, nn.Linear | nn.RMSNorm):
                stock.set_submodule(path, self.get_submodule(path))
                continue
            for slots in (module._parameters, module._buffers):
                slots.update({name: getattr(self.get_submodule(path), name) for name in slots})
        chosen = {name: one for name, one in self.attn_processors.items() if is_a_models_own(one)}
        stock.set_attn_processor(stock.attn_processors | chosen)
        vars(stock).update({name: value for name, value in vars(self).items() if "til" in name and name[0] != "_"})
        return stock
