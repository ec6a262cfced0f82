"""MiniMax H3's three classes. As in diffusers, they take and give the network's own pixels, and not [-1, 1]."""

import warnings
from typing import Any, ClassVar

from torch import Tensor

from ..._chunking import Direction
from ..._errors import UsageError
from ..._families.h3 import model as h3
from ..._families.h3 import timing
from ..._families.h3.config import H3Arch, H3ImageArch, PH3ImageArch
from ..._families.h3.tiles import Tiles
from .._adapter import DIRECT, Adapter
from .._attention import AttentionSwitches
from .._deriving import constructor, theirs
from .._switches import SIDES

_WHOLE_FRAME = 1 << 20


class Encoder(h3.Encoder):
    def forward(self, hidden_states: Any, *, cache: Any = DIRECT) -> Any:  # type: ignore[override]
        return super().forward(hidden_states)[0] if cache is DIRECT else super().forward(hidden_states, cache=cache)


class _H3(Adapter, AttentionSwitches, h3.H3):  # type: ignore[misc]
    _encoder_kind = Encoder
    _no_split_modules: ClassVar[list[str]] = ["Residual", "TransformerBlock"]
    _repeated_blocks: ClassVar[list[str]] = ["TransformerBlock"]

    def forward(  # type: ignore[override]
        self, sample: Tensor, sample_posterior: bool = False, generator: Any = None, return_dict: bool = True
    ) -> Any:
        return super().forward(sample, sample_posterior, return_dict, generator)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_sample_min_overlap_height: int | None = None,
        tile_sample_min_overlap_width: int | None = None,
    ) -> None:
        old = self._tiles()
        size = (tile_sample_min_height or old.size[0], tile_sample_min_width or old.size[1])
        overlap = (tile_sample_min_overlap_height or old.overlap[0], tile_sample_min_overlap_width or old.overlap[1])
        self._set_tiles(Tiles(size, overlap).checked(self.spatial_factor))

    def _decode(self, z: Tensor) -> Tensor:  # type: ignore[override]
        return self._run("decode", z)

    def _init_switches(self) -> None:
        self._add_processors()
        self._set_tiles(Tiles())
        self.spatial_compression_ratio = self.spatial_factor

    def _set_tiles(self, tiles: Tiles) -> None:
        self.use_tiling = True
        self.tile_sample_min_height, self.tile_sample_min_width = tiles.size
        self.tile_sample_min_overlap_height, self.tile_sample_min_overlap_width = tiles.overlap

    def _tiles(self) -> Tiles:
        size, overlap = (
            tuple(getattr(self, f"tile_sample_min_{kind}{side}") for side in SIDES) for kind in ("", "overlap_")
        )
        return Tiles(size, overlap)

    def _step_settings(self) -> h3.Settings:
        whole = Tiles((_WHOLE_FRAME,) * 2)
        return h3.Settings(self._tiles().checked(self.spatial_factor) if self.use_tiling else whole)

    def _side_multiple(self) -> int:
        return self.spatial_factor

    def _run(self, direction: Direction, x: Tensor, **how: Any) -> Tensor:
        if direction == "encode" and x.ndim == 5:
            frames = self._padded_shape(direction, x)[2]
            if frames < x.shape[2]:
                message = f"Only the first {frames} of {x.shape[2]} frames are encoded. Give 17n + 5."
                warnings.warn(message, stacklevel=2)
            x = x[:, :, :frames]
        return self._whole(direction, x, settings=self._step_settings()._replace(maps_pixels=False), **how)

    def _padded_shape(self, direction: Direction, x: Tensor) -> tuple[int, ...]:
        if direction == "encode" and self.causal and x.ndim == 5:
            return *x.shape[:2], self.arch.timing.as_in_the_reference(x.shape[2]), *x.shape[3:]
        return tuple(x.shape)

    def _tiled(self, direction: Direction, x: Tensor, clamp: bool = True, **how: Any) -> Tensor:
        return self._run(direction, x)


class AutoencoderKLMiniMaxH3(_H3, theirs("AutoencoderKLMiniMaxH3")):  # type: ignore[misc]
    """MiniMax H3's video model."""

    _arch_kind = H3Arch
    __init__ = constructor(H3Arch)

    def _init_switches(self) -> None:
        super()._init_switches()
        self.temporal_compression_ratio, self.frame_pre_padding = self.temporal_factor, self.temporal_factor - 1
        self.tokens_chunk_size, self.token_overlap = timing.CLIP_LATENTS, timing.TAIL_LATENTS
        self.frame_overlap = timing.TAIL


class AutoencoderKLMiniMaxH3Image(_H3, theirs("AutoencoderKLMiniMaxH3Image")):  # type: ignore[misc]
    """MiniMax H3's model for pictures."""

    _arch_kind = H3ImageArch
    __init__ = constructor(H3ImageArch)

    def enable_tiling(
        self,
        tile_sample_min_height: int | None = None,
        tile_sample_min_width: int | None = None,
        tile_sample_min_overlap_height: int | None = None,
        tile_sample_min_overlap_width: int | None = None,
        tile_decode_batch_size: int | None = None,
    ) -> None:
        """`tile_decode_batch_size` changes no value. It is only stored, since the free memory sizes each batch."""
        if tile_decode_batch_size is not None and tile_decode_batch_size < 1:
            raise UsageError(f"tile_decode_batch_size must be at least 1, not {tile_decode_batch_size}.")
        super().enable_tiling(
            tile_sample_min_height, tile_sample_min_width, tile_sample_min_overlap_height, tile_sample_min_overlap_width
        )
        if tile_decode_batch_size is not None:
            self.tile_decode_batch_size = tile_decode_batch_size

    def _init_switches(self) -> None:
        super()._init_switches()
        self.tile_decode_batch_size = 1


class AutoencoderKLPImageOSS(_H3, theirs("AutoencoderKLPImageOSS")):  # type: ignore[misc]
    """Pruna's model for pictures."""

    _arch_kind = PH3ImageArch
    __init__ = constructor(PH3ImageArch)


class AutoencoderKLPH3Image(_H3, theirs("AutoencoderKLPH3Image")):  # type: ignore[misc]
    """Pruna's model for pictures, under its name in diffusers 0.43 and in the pipelines that were saved with that."""

    _arch_kind = PH3ImageArch
    __init__ = constructor(PH3ImageArch)
