"""2-D convolutions on each frame, with blocks that also see the frame before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from ..._arch import Arch, require, require_each, require_widths, scaled
from ..._autoencoder import Autoencoder
from ..._cache import Cache
from ..._chunking import Direction, Timing
from ..._latents import Statistics
from ..._ops import (
    Block,
    Carried,
    Carry,
    Cell,
    FeatureMap,
    LayerSequence,
    activate,
    checkpointed,
    concat,
    conv,
    entry_point,
    fold,
    repeats_pixels,
    run,
    run_layer,
    run_with_cache,
    section,
    unfold,
    with_history,
)
from ..h3.timing import require_usual_clips
from ..taesd.model import branch, conv3x3, from_unit_range, limited, to_unit_range
from .timing import ClipsInOnePass, Grouped, Paired

ENCODER_WIDTH = 64
DECODER_WIDTHS = {None: (256, 128, 64, 64), "super": (512, 256, 128, 64), "wide": (1024, 512, 256, 64)}
"""By `arch_variant`."""
GROUP_WIDTH = 64
"""Of the grouped convolutions in the wide decoder."""


@dataclass(frozen=True)
class TAEHVArch(Arch):
    """The author publishes no config. These keys are the arguments of his class, and ours for the variants."""

    family = "taehv"
    config_class = "TAEHV"
    variational = False
    takes_clips = has_frame_axis = clamps = True
    extensions = (
        *("encoder_width", "decoder_widths", "negative_slope", "pixel_range", "trim_if_even", "clip_length"),
        *("token_drop", "latents_mean", "latents_std", "scaling_factor"),
    )
    decisive_keys = ("negative_slope", "pixel_range")
    unknown_statistics: ClassVar[dict[str, Any]] = {"scaling_factor": None}

    latent_channels: int = 16
    patch_size: int = 1
    encoder_time_downscale: tuple[bool, ...] = (True, True, False)
    decoder_time_upscale: tuple[bool, ...] = (False, True, True)
    decoder_space_upscale: tuple[bool, ...] = (True, True, True)
    arch_variant: str | None = None
    encoder_width: int | None = None
    decoder_widths: tuple[int, ...] | None = None
    negative_slope: float = 0
    pixel_range: tuple[float, ...] = (0, 1)
    """Inside the network."""
    trim_if_even: bool = True
    """If False, an even number of latent frames keeps the first frames, which are otherwise dropped."""
    clip_length: int | None = None
    token_drop: int | None = None
    """These two select MiniMax H3's lengths."""
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    scaling_factor: float | None = 1
    """These three are the large model's, if this one takes its raw latents."""

    def check(self) -> None:
        require_each("arch_variant", [self.arch_variant], 1, list(DECODER_WIDTHS))
        require_widths(latent_channels=self.latent_channels, patch_size=self.patch_size)
        require_widths(encoder_width=self.stage_widths("encode"), decoder_widths=self.stage_widths("decode"))
        require_each("decoder_widths", self.stage_widths("decode"), 4)
        for name in ("encoder_time_downscale", "decoder_time_upscale", "decoder_space_upscale"):
            require_each(name, getattr(self, name), 3)
        if self.arch_variant == "wide":
            fits = not any(width % GROUP_WIDTH for width in self.stage_widths("decode")[1:])
            require(fits, f"the first three decoder_widths of a wide decoder must be multiples of {GROUP_WIDTH}")
        require_each("pixel_range", [self.pixel_range], 1, [(0, 1), (-1, 1)])
        require(0 <= self.negative_slope < 1, f"negative_slope must lie in [0, 1), not {self.negative_slope}")
        if self.clip_length or self.token_drop:
            require(self.pixel_range == (0, 1), "clip_length needs the pixel_range [0, 1]")
            require_usual_clips(self.clip_length, self.token_drop, 2 ** sum(self.encoder_time_downscale))
        restores = all(self.decoder_space_upscale) and sum(self.encoder_time_downscale) == sum(
            self.decoder_time_upscale
        )
        require(restores, "the decoder must restore the sides and the frame rate that the encoder takes")

    def build(self) -> "TAEHV":
        return TAEHV(self)

    @property
    def channels(self) -> tuple[int, int, int]:
        return 3, self.latent_channels, 3

    @property
    def stem_factor(self) -> int:
        return self.patch_size

    @property
    def spatial_factor(self) -> int:
        return 8 * self.patch_size

    @property
    def timing(self) -> Timing:
        kind = ClipsInOnePass if self.clip_length else Grouped if self.trim_if_even else Paired
        return kind(2 ** sum(self.encoder_time_downscale))

    def stage_widths(self, direction: Direction) -> Sequence[int]:
        if direction == "encode":
            return [self.encoder_width or ENCODER_WIDTH] * 4
        return (self.decoder_widths or DECODER_WIDTHS[self.arch_variant])[::-1]

    def statistics(self) -> Statistics | None:
        return scaled(self.scaling_factor, None, self.latents_mean, self.latents_std)

    def activation(self) -> nn.Module:
        return nn.LeakyReLU(self.negative_slope) if self.negative_slope else nn.ReLU()


def _super_branch(inputs: int, width: int, activation: Callable[[], nn.Module]) -> LayerSequence:
    depthwise = nn.Conv2d(inputs, inputs, 7, padding=3, groups=inputs, bias=False)
    narrowing = nn.Conv2d(4 * width, width, 1, bias=False)
    return LayerSequence(depthwise, nn.Conv2d(inputs, 4 * width, 1), activation(), narrowing)


def _wide_branch(inputs: int, width: int, activation: Callable[[], nn.Module]) -> LayerSequence:
    first, second = (nn.Conv2d(width, width, 3, padding=1, groups=width // GROUP_WIDTH) for _ in range(2))
    mixing = nn.Conv2d(width, width, 1)
    return LayerSequence(nn.Conv2d(inputs, width, 1), activation(), first, activation(), mixing, activation(), second)


_BRANCHES = {None: branch, "super": _super_branch, "wide": _wide_branch}


class Memory(Block):
    """A residual block that sees each frame beside the one before it. Before a clip that is zeros."""

    def __init__(self, arch: TAEHVArch, width: int, variant: str | None = None) -> None:
        super().__init__()
        self.conv = _BRANCHES[variant](2 * width, width, arch.activation)
        self.skip = nn.Identity()
        self.act = nn.Identity() if variant == "super" else arch.activation()

    @checkpointed
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        past = carry.past(self.conv, x)
        clip = with_history(x, "zeros", 1) if past is None else concat([past, x], 2)
        y = run(self.conv, concat([section(clip, 2, 1, clip.shape[2]), section(clip, 2, 0, x.shape[2])], 1))
        carry.keep(self.conv, clip, 1)
        return activate(self.act, conv(self.skip, x) + y), carry.cache


class Pool(Block):
    """Each `frames` frames become one."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        self.cell, self.conv = Cell(time=frames, order="t h w c"), nn.Conv2d(frames * width, width, 1, bias=False)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return conv(self.conv, fold(x, self.cell))


class Grow(Block):
    """Each frame becomes `frames`."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        self.cell, self.conv = Cell(time=frames, order="t h w c"), nn.Conv2d(width, frames * width, 1, bias=False)

    def forward(self, x: FeatureMap) -> FeatureMap:
        return unfold(conv(self.conv, x), self.cell)


class Encoder(Block, nn.Sequential):
    def __init__(self, arch: TAEHVArch) -> None:
        width = arch.stage_widths("encode")[0]
        layers = [conv3x3(3 * arch.patch_size**2, width), arch.activation()]
        for halves in arch.encoder_time_downscale:
            layers += [
                Pool(width, 1 + halves),
                conv3x3(width, width, 2, bias=False),
                *(Memory(arch, width) for _ in range(3)),
            ]
        super().__init__(*layers, conv3x3(width, arch.latent_channels))

    @entry_point
    def forward(self, x: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        for k, layer in enumerate(self):
            x = carry.block(layer, x) if k > 2 and (k - 2) % 5 >= 2 else run_layer(layer, x)
        return x, carry.cache


class Decoder(Block, nn.Sequential):
    """Each stage is three memory blocks, the repetition of pixels, a grow and a convolution."""

    def __init__(self, arch: TAEHVArch) -> None:
        widths = arch.stage_widths("decode")[::-1]
        # The first layer stands for the tanh.
        layers = [nn.Identity(), conv3x3(arch.latent_channels, widths[0]), arch.activation()]
        for width, narrower, doubles in zip(widths, widths[1:], arch.decoder_time_upscale):
            layers += [*(Memory(arch, width, arch.arch_variant) for _ in range(3)), nn.Upsample(scale_factor=2)]
            layers += [Grow(width, 1 + doubles), conv3x3(width, narrower, bias=False)]
        super().__init__(*layers, arch.activation(), conv3x3(widths[-1], 3 * arch.patch_size**2))
        self.timing = arch.timing

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = run_layer(self[2], conv(self[1], run_layer(self[0], limited(z))))
        for stage in (3, 9, 15):
            for k in range(stage, stage + 3):
                x = carry.block(self[k], x)
            # A grow acts on each pixel alone, so it runs on the small map, and the repetition merges into the
            # convolution.
            merges = repeats_pixels(self[stage + 3])
            x = run(self[stage + 4], x if merges else run_layer(self[stage + 3], x))
            if stage == 15:  # No memory block follows, so the frames before a clip are dropped here.
                x = _last_frames(x, self.timing.output("decode", z.shape[2], carry.first))
            x = conv(self[stage + 5], x, upsample=merges)
        return conv(self[22], run_layer(self[21], x)), carry.cache


class Shuffle(Block):
    """The channels of each pixel become 2×2 pixels."""

    def forward(self, x: FeatureMap) -> FeatureMap:
        return unfold(x, Cell(space=2))


class SuperDecoder(Block, nn.Sequential):
    """Each stage is three memory blocks, a convolution with its activation, a shuffle and a grow."""

    def __init__(self, arch: TAEHVArch) -> None:
        widths = arch.stage_widths("decode")[::-1]
        layers: list[nn.Module] = [nn.Conv2d(arch.latent_channels, widths[0], 1, bias=False)]
        for width, narrower, doubles in zip(widths, widths[1:], arch.decoder_time_upscale):
            layers += [Memory(arch, width, "super") for _ in range(3)]
            layers += [conv3x3(width, 4 * narrower), arch.activation(), Shuffle(), Grow(narrower, 1 + doubles)]
        super().__init__(*layers, conv3x3(widths[-1], 3 * arch.patch_size**2))
        self.timing = arch.timing

    @entry_point
    def forward(self, z: FeatureMap, cache: Cache | None = None) -> Carried:
        carry = Carry(self, cache)
        x = conv(self[0], z)
        for stage in (1, 8, 15):
            for k in range(stage, stage + 3):
                x = carry.block(self[k], x)
            for k in range(stage + 3, stage + 7):
                x = run_layer(self[k], x)
        x = _last_frames(x, self.timing.output("decode", z.shape[2], carry.first))
        return conv(self[22], x), carry.cache


def _last_frames(x: FeatureMap, count: int) -> FeatureMap:
    return section(x, 2, x.shape[2] - count, x.shape[2])


class TAEHV(Autoencoder):
    arch: TAEHVArch

    def __init__(self, arch: TAEHVArch) -> None:
        super().__init__(arch)
        self.encoder = Encoder(arch)
        self.decoder = SuperDecoder(arch) if arch.arch_variant == "super" else Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        x = to_unit_range(x) if self.arch.pixel_range == (0, 1) else x
        patch = Cell(space=self.arch.patch_size)
        if not self.arch.clip_length:
            return run_with_cache(self.encoder, fold(x, patch), cache=cache)
        # Three black frames make each clip whole groups, and no clip sees the one before it.
        z, carry = (
            run_with_cache(self.encoder, fold(with_history(x, "zeros", 3), patch), cache=None)[0],
            Carry(self, cache),
        )
        carry.keep("latents", z, 1)  # It only tells that the stream has begun.
        return z, carry.cache

    def _decode_chunk(self, z: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        y, cache = run_with_cache(self.decoder, z, cache=cache)
        y = unfold(y, Cell(space=self.arch.patch_size))
        return from_unit_range(y) if self.arch.pixel_range == (0, 1) else y, cache

    def _first_entry(self, direction: Direction) -> tuple[str, int]:
        if direction == "decode":
            return "1.conv" if self.arch.arch_variant == "super" else "3.conv", 1
        return ("latents", self.arch.spatial_factor) if self.arch.clip_length else ("4.conv", 2 * self.arch.patch_size)

    def _end_layers(self, direction: Direction) -> tuple[nn.Module | None, nn.Module | None]:
        half = self.encoder if direction == "encode" else self.decoder
        first = 1 if isinstance(half, Decoder) else 0
        return (half[first], half[-1]) if isinstance(half, nn.Sequential) else (None, None)
