"""The two forms of diffusers' config, and the one structure that both describe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._arch import Arch, require, require_each, require_layers, require_widths
from ..._chunking import Direction, Timing
from ..._latents import Statistics
from ..._ops import Cell
from .timing import Lookahead

CELLS = {"spatial": Cell(1, 2), "temporal": Cell(2, 1), "spatiotemporal": Cell(2, 2)}
STRIDED_BLOCK, FOLDING_BLOCK, SECOND_BLOCK = "LTXVideoDownBlock3D", "LTXVideo095DownBlock3D", "LTX2VideoDownBlock3D"
_FOLDING = ("spatial", "temporal", "spatiotemporal", "spatiotemporal")


class EncoderStage(NamedTuple):
    width: int
    blocks: int
    downsampler: str | None
    """One of `CELLS`, "conv" for a strided convolution, or None."""
    outputs: int

    @property
    def cell(self) -> Cell:
        return Cell() if self.downsampler is None else CELLS.get(self.downsampler, Cell(2, 2))


class DecoderStage(NamedTuple):
    """Its upsampler comes before its blocks."""

    width: int
    blocks: int
    upsampler: str | None
    factor: int = 1
    """The upsampler's input has this many times `width`."""
    residual: bool = False
    noise: bool = False

    @property
    def cell(self) -> Cell:
        return Cell() if self.upsampler is None else CELLS[self.upsampler]


class Structure(NamedTuple):
    """In running order. The decoder's first stage is its middle block."""

    encoder: list[EncoderStage]
    encoder_middle_blocks: int
    decoder: list[DecoderStage]

    @classmethod
    def completed(
        cls, encoder: list[EncoderStage] | None, middle: int, decoder: list[DecoderStage] | None
    ) -> "Structure":
        """An absent half is made up to undo the other. It has no weights, so only its factors matter."""
        if encoder is None:
            assert decoder is not None
            kinds = [stage.upsampler for stage in decoder[:0:-1]]
            return cls([EncoderStage(128, 1, kind, 128) for kind in kinds], 1, decoder)
        halvings = sum(stage.cell.space > 1 for stage in encoder)
        usual = [DecoderStage(128, 1, None), *[DecoderStage(128, 1, "spatiotemporal")] * halvings]
        return cls(encoder, middle, decoder or usual)

    def delay(self) -> int:
        """The frames that a centred decoder holds back: each convolution, one at its own frame rate."""
        rate = math.prod(stage.cell.time for stage in self.decoder)
        total, inputs = rate, self.decoder[0].width
        for stage in self.decoder:
            total += rate * (2 * (inputs != stage.width * stage.factor) + (stage.upsampler is not None))
            rate, inputs = rate // stage.cell.time, stage.width
            total += rate * 2 * stage.blocks
        return total + 1


@dataclass(frozen=True)
class _Common(Arch):
    family = "ltx"
    takes_clips = has_frame_axis = True
    stored_statistics = ("latents_mean", "latents_std")
    statistics_keys = ("scaling_factor",)

    in_channels: int = 3
    out_channels: int = 3
    latent_channels: int = 128
    block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    down_block_types: tuple[str, ...] = (STRIDED_BLOCK,) * 4
    decoder_block_out_channels: tuple[int, ...] = (128, 256, 512, 512)
    layers_per_block: tuple[int, ...] = (4, 3, 3, 3, 4)
    decoder_layers_per_block: tuple[int, ...] = (4, 3, 3, 3, 4)
    spatio_temporal_scaling: tuple[bool, ...] | bool = (True, True, True, False)
    decoder_spatio_temporal_scaling: tuple[bool, ...] | bool = (True, True, True, False)
    decoder_inject_noise: tuple[bool, ...] | bool = (False,) * 5
    downsample_type: tuple[str, ...] = ("conv",) * 4
    upsample_residual: tuple[bool, ...] | bool = (False,) * 4
    upsample_factor: tuple[int, ...] = (1,) * 4
    timestep_conditioning: bool = False
    patch_size: int = 4
    patch_size_t: int = 1
    resnet_norm_eps: float = 1e-6
    scaling_factor: float = 1.0
    encoder_causal: bool = True
    decoder_causal: bool = False
    spatial_compression_ratio: int | None = None
    temporal_compression_ratio: int | None = None

    def _listed(self, name: str, count: int, reverse: bool = False) -> Sequence[Any]:
        """A list of the config in running order.

        As in diffusers, a longer one is cut, and one boolean stands for all.
        """
        value = getattr(self, name)
        values = (value[::-1] if reverse else value)[:count] if isinstance(value, tuple) else (value,) * count
        require_each(name, values, count)
        return values

    def encoder_widths(self) -> tuple[int, ...]:
        """Before each stage, and after the last."""
        raise NotImplementedError

    def upsamplers(self, count: int) -> Sequence[str]:
        return ("spatiotemporal",) * count

    def border(self, direction: Direction) -> str:
        return "zeros"

    def structure(self) -> Structure:
        widths = self.encoder_widths()
        count = len(widths) - 1
        columns = (
            self._listed(name, count)
            for name in ("layers_per_block", "spatio_temporal_scaling", "downsample_type", "down_block_types")
        )
        encoder = [
            EncoderStage(
                widths[i], blocks, ("conv" if block == STRIDED_BLOCK else kind) if scales else None, widths[i + 1]
            )
            for i, (blocks, scales, kind, block) in enumerate(zip(*columns))
        ]
        count = len(self.decoder_block_out_channels)
        blocks, noise = (
            self._listed(name, count + 1, True) for name in ("decoder_layers_per_block", "decoder_inject_noise")
        )
        names = (
            "decoder_block_out_channels",
            "decoder_spatio_temporal_scaling",
            "upsample_factor",
            "upsample_residual",
        )
        rows = zip(*(self._listed(name, count, True) for name in names), self.upsamplers(count), blocks[1:], noise[1:])
        decoder = [DecoderStage(self.decoder_block_out_channels[-1], blocks[0], None, noise=noise[0])]
        decoder += [
            DecoderStage(width // max(factor, 1), n, kind if scales else None, factor, residual, noisy)
            for width, scales, factor, residual, kind, n, noisy in rows
        ]
        return Structure(encoder, self.layers_per_block[-1], decoder)

    def check(self) -> None:
        require_widths(
            in_channels=self.in_channels, out_channels=self.out_channels, latent_channels=self.latent_channels
        )
        require_widths(
            block_out_channels=self.block_out_channels, decoder_block_out_channels=self.decoder_block_out_channels
        )
        require_widths(patch_size=self.patch_size, upsample_factor=self.upsample_factor)
        require_layers(
            "layers_per_block and decoder_layers_per_block", *self.layers_per_block, *self.decoder_layers_per_block
        )
        require(self.patch_size_t == 1, "patch_size_t must be 1")
        require(
            bool(self.down_block_types and self.layers_per_block),
            "down_block_types and layers_per_block must not be empty",
        )
        require_each("downsample_type", self.downsample_type, len(self.downsample_type), ["conv", *CELLS])
        encoder, _, decoder = self.structure()
        for stage, block in zip(encoder, self.down_block_types):
            folds, size = stage.downsampler in CELLS, stage.cell.size
            fits = (
                stage.outputs % size == 0 and stage.width * size % stage.outputs == 0
                if folds
                else stage.width == stage.outputs
            )
            require(
                fits or block == STRIDED_BLOCK,
                f"an encoder stage cannot go from {stage.width} channels to {stage.outputs}",
            )
        for before, after in zip(decoder, decoder[1:]):  # noqa: RUF007
            inputs = after.width * after.factor
            require(
                after.upsampler or after.factor == 1,
                "a decoder stage without an upsampler needs an upsample_factor of 1",
            )
            narrows_first = (after.factor == 1 or isinstance(self, LTX2Arch)) and not self.timestep_conditioning
            require(
                before.width == inputs or narrows_first,
                f"a decoder stage cannot go from {before.width} channels to {inputs}",
            )
            tiles = inputs % after.cell.size == 0 and after.cell.size % after.factor == 0
            require(
                not (after.upsampler and after.residual) or tiles,
                f"an upsampler of {inputs} channels cannot have a shortcut",
            )
        down, up = ([math.prod(s.cell[axis] for s in stages) for axis in (0, 1)] for stages in (encoder, decoder))
        require(down == up, f"the encoder compresses time and space by {down}, but the decoder restores {up}")

    def build(self) -> Any:
        from .model import LTX

        return LTX(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return self.in_channels, self.latent_channels, self.out_channels

    @property
    def stem_factor(self) -> int:
        return self.patch_size

    def __post_init__(self) -> None:
        super().__post_init__()
        # Every call asks for these, so they are worked out once.
        found = self.structure()
        time, space = (math.prod(int(stage.cell[axis]) for stage in found.decoder) for axis in (0, 1))
        widths = {"encode": self.encoder_widths(), "decode": tuple(stage.width for stage in reversed(found.decoder))}
        timing = Lookahead(time, 0 if self.decoder_causal else found.delay(), not self.encoder_causal)
        object.__setattr__(self, "_derived", (space * self.patch_size, timing, widths))

    @property
    def spatial_factor(self) -> int:
        return self._derived[0]  # type: ignore[attr-defined]

    @property
    def timing(self) -> Timing:
        return self._derived[1]  # type: ignore[attr-defined]

    def in_diffusers(self, direction: Direction, call: Callable[..., Any], shape: Sequence[int]) -> Any:
        needs_timestep = direction == "decode" and self.timestep_conditioning
        return (lambda z: call(z, z.new_zeros(len(z)))) if needs_timestep else call

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        return self._derived[2][direction]  # type: ignore[attr-defined]

    def traits(self, direction: Direction) -> tuple[Any, ...]:
        return *super().traits(direction), self.config_class

    def statistics(self) -> Statistics | None:
        return None  # They are among the weights.


@dataclass(frozen=True)
class LTXArch(_Common):
    """LTX-Video. The defaults are version 0.9.0."""

    config_class = "AutoencoderKLLTXVideo"

    def check(self) -> None:
        require_each(
            "down_block_types", self.down_block_types, len(self.down_block_types), [STRIDED_BLOCK, FOLDING_BLOCK]
        )
        super().check()

    def encoder_widths(self) -> tuple[int, ...]:
        folds = self.down_block_types[-1] == FOLDING_BLOCK
        return self.block_out_channels if folds else (*self.block_out_channels, self.block_out_channels[-1])


@dataclass(frozen=True)
class LTX2Arch(_Common):
    """LTX-2. As in diffusers, the default decoder is causal, which the published one is not."""

    config_class = "AutoencoderKLLTX2Video"

    block_out_channels: tuple[int, ...] = (256, 512, 1024, 2048)
    down_block_types: tuple[str, ...] = (SECOND_BLOCK,) * 4
    decoder_block_out_channels: tuple[int, ...] = (256, 512, 1024)
    layers_per_block: tuple[int, ...] = (4, 6, 6, 2, 2)
    decoder_layers_per_block: tuple[int, ...] = (5,) * 4
    spatio_temporal_scaling: tuple[bool, ...] | bool = (True,) * 4
    decoder_spatio_temporal_scaling: tuple[bool, ...] | bool = (True,) * 3
    decoder_inject_noise: tuple[bool, ...] | bool = (False,) * 4
    downsample_type: tuple[str, ...] = _FOLDING
    upsample_residual: tuple[bool, ...] | bool = (True,) * 3
    upsample_factor: tuple[int, ...] = (2,) * 3
    decoder_causal: bool = True
    upsample_type: tuple[str, ...] = ("spatiotemporal",) * 3
    encoder_spatial_padding_mode: str = "zeros"
    decoder_spatial_padding_mode: str = "reflect"

    def check(self) -> None:
        require_each("down_block_types", self.down_block_types, len(self.down_block_types), [SECOND_BLOCK])
        require_each("upsample_type", self.upsample_type, len(self.upsample_type), list(CELLS))
        require_each(
            "the spatial padding modes", [self.border("encode"), self.border("decode")], 2, ["zeros", "reflect"]
        )
        super().check()

    def encoder_widths(self) -> tuple[int, ...]:
        return self.latent_channels, *self.block_out_channels

    def upsamplers(self, count: int) -> Sequence[str]:
        return self._listed("upsample_type", count)

    def border(self, direction: Direction) -> str:
        return self.encoder_spatial_padding_mode if direction == "encode" else self.decoder_spatial_padding_mode


def config_of(structure: Structure, config_class: str, patch: int) -> dict[str, Any]:
    """The keys of that class's config that say `structure`. The inverse of `_Common.structure`."""
    encoder, middle, (first, *decoder) = structure
    second, strided = config_class == LTX2Arch.config_class, not any(stage.downsampler in CELLS for stage in encoder)
    block = SECOND_BLOCK if second else STRIDED_BLOCK if strided else FOLDING_BLOCK
    widths = [encoder[0].width, *(stage.outputs for stage in encoder)]
    time, space = (math.prod(stage.cell[axis] for stage in decoder) for axis in (0, 1))
    return {
        "_class_name": config_class,
        "block_out_channels": widths[1:] if second else widths[:-1] if strided else widths,
        "down_block_types": [block] * len(encoder),
        "layers_per_block": [*(stage.blocks for stage in encoder), middle],
        "spatio_temporal_scaling": [stage.downsampler is not None for stage in encoder],
        "downsample_type": [stage.downsampler or "conv" for stage in encoder],
        "decoder_block_out_channels": [stage.width * stage.factor for stage in reversed(decoder)],
        "decoder_layers_per_block": [stage.blocks for stage in reversed([first, *decoder])],
        "decoder_spatio_temporal_scaling": [stage.upsampler is not None for stage in reversed(decoder)],
        "decoder_inject_noise": [stage.noise for stage in reversed([first, *decoder])],
        "upsample_residual": [stage.residual for stage in reversed(decoder)],
        "upsample_factor": [stage.factor for stage in reversed(decoder)],
        "upsample_type": [stage.upsampler or "spatiotemporal" for stage in decoder],
        "patch_size": patch,
        "spatial_compression_ratio": space * patch,
        "temporal_compression_ratio": time,
    }
