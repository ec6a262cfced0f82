"""Four stages enlarge the latents to a context, and a fifth turns noise and that context into pixels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..._kernels.tensors import at_least_fp32, to_channels_last, wide_dtype
from ..._ops import Block, Cell, FeatureMap, constant, entry_point, fold, linear, mapped, norm, run, section, unfold
from ..._ops.calling import invoke
from ..._ops.maps import is_dry, once_finished, with_history, with_whole_map
from ..._ops.narrowing import cut
from ..._ops.ordinary import is_ordinary
from ..._ops.window_attention import is_banded
from ..ltx.blocks import Embedder
from .blocks import EPSILON, DiffusionBlock, SharedModulation, TransformerBlock, Upsample, stage
from .config import FACTOR, STRIDES, LTX25Arch


class CellTile(NamedTuple):
    """Cells are the tokens of the fourth stage. Each becomes two frames of 2×2 tokens of the fifth."""

    frames: int
    """Those that give pixels. The cells may have more, which the windows then see."""
    starts_clip: bool = True


class Decoder(Block):
    def __init__(self, arch: LTX25Arch) -> None:
        super().__init__()
        self.arch = arch
        self.patch = Cell(space=arch.patch_size, order="c t w h")
        widths, head = arch.decoder_stage_channels, arch.decoder_head_dim
        *first_four, fifth = zip(arch.decoder_stage_depths, widths, arch.windows)
        self.conv_in = nn.Linear(arch.latent_channels, widths[0])
        self.det_stages = nn.ModuleList(stage(TransformerBlock, *sizes, head) for sizes in first_four)
        self.upsamples = nn.ModuleList(map(Upsample, widths, widths[1:], STRIDES))
        self.t_embedder = Embedder(arch.decoder_t_emb_dim)
        self.conv_in_x_t = nn.Linear(arch.out_channels * self.patch.size, widths[-1])
        self.shared_adaln = SharedModulation(arch.decoder_t_emb_dim, widths[-1])
        self.diff_blocks = stage(DiffusionBlock, *fifth, head)
        self.norm_out = nn.RMSNorm(widths[-1], EPSILON)
        self.conv_out = nn.Linear(widths[-1], arch.out_channels * self.patch.size)
        has_type = arch.decoder_keyframe_type_embedding
        self.register_buffer("type_emb", torch.zeros(arch.latent_channels) if has_type else None)

    @entry_point
    def forward(
        self,
        z: FeatureMap,
        noise: Tensor | None = None,
        steps: int | None = None,
        *,
        gives_cells: bool = False,
        tile: CellTile | None = None,
    ) -> FeatureMap:
        """The pixels of the latents `z`. `noise` has the arch's `noise_shape`, and is drawn here if it is None.

        For diffusers' tiles, it stops at the cells if it `gives_cells`, and takes `z` for cells if it gets a `tile`.
        """
        if gives_cells:
            return self._cells(z)
        if tile is not None:
            return self._pixels(z, tile, noise, steps)
        frames, height, width = z.shape[2:]
        sizes = self.arch.computed_latents("decode", z.shape[2:])
        margins = [(padded - side) // 2 for padded, side in zip(sizes[1:], (height, width))]
        whole = CellTile(frames=FACTOR // 2 * (sizes[0] - 1) + 1)
        y = self._pixels(self._cells(_padded(z, sizes, margins)), whole, noise, steps)
        y = section(y, 2, 0, self.arch.timing.total("decode", frames))
        if sizes[1:] == (height, width):
            return y
        factor = self.arch.spatial_factor
        return cut(y, [margin * factor for margin in margins], [height * factor, width * factor])

    def _cells(self, z: FeatureMap) -> FeatureMap:
        """The fourth stage's input. Its last frames are those of the repeated latent frames."""
        x = linear(self.conv_in, with_history(z, "copies", 0, self.arch.repeated_frames))
        for blocks, upsample in zip(list(self.det_stages)[:-1], self.upsamples):
            for block in cast(nn.ModuleList, blocks):
                x = run(block, x)
            x = run(upsample, x)
        return x

    def _pixels(self, x: FeatureMap, tile: CellTile, noise: Tensor | None, steps: int | None) -> FeatureMap:
        frames, starts_clip = tile
        blocks = cast(nn.ModuleList, self.det_stages[-1])
        window = self.arch.windows[-2][0]
        frames_that_matter = max(frames, window) + len(blocks) * (window // 2)
        x = section(x, 2, 0, min(x.shape[2], frames_that_matter))
        for block in blocks:
            x = run(block, x)
        x = section(x, 2, 0, frames)

        if noise is None:
            sides = [2 * self.patch.space * side for side in x.shape[-2:]]
            shape = x.shape[0], self.arch.out_channels, 2 * frames - starts_clip, *sides
            noise = torch.randn(shape, dtype=x.dtype, device="meta" if is_dry(x) else x.device)
        sample = fold(mapped(to_channels_last, constant(noise, x)), self.patch)
        upsample = functools.partial(run, self.upsamples[-1], starts_clip=starts_clip)
        # In bands the blocks lag behind each other. If each makes its own context, only the smaller cells wait.
        remakes_context = is_banded(x) and is_ordinary(cast(Upsample, self.upsamples[-1]).proj, nn.Linear)
        if not remakes_context:
            x = upsample(x)
        steps = steps or self.arch.decoder_num_inference_steps
        for step in range(steps):
            if step:  # Otherwise the bands of all steps would advance together, and each hold its halos.
                sample, x = once_finished(sample, x)
            contexts = [upsample(x) if remakes_context else x for _ in self.diff_blocks]
            prediction = self._predicted(sample, contexts, noise_level=1 - step / steps)
            sample = self._updated(sample, prediction, step, steps)
        return unfold(sample, self.patch)

    def _predicted(self, sample: FeatureMap, contexts: Sequence[FeatureMap], noise_level: float) -> FeatureMap:
        embedding = None
        if not is_dry(sample):
            timestep = self.arch.decoder_timestep_scale_multiplier * noise_level
            timesteps = torch.full(sample.shape[:1], timestep, dtype=wide_dtype(sample.dtype), device=sample.device)
            embedding = invoke(self.shared_adaln, invoke(self.t_embedder, timesteps))
        x = linear(self.conv_in_x_t, sample)
        for block, context in zip(self.diff_blocks, contexts):
            x = run(block, x, context, embedding)
        return linear(self.conv_out, norm(self.norm_out, x))

    def _updated(self, sample: FeatureMap, prediction: FeatureMap, step: int, steps: int) -> FeatureMap:
        predicts_pixels = self.arch.decoder_model_output_type == "x0"
        if predicts_pixels and step == steps - 1:
            return prediction

        def update(predicted: Tensor, old: Tensor) -> Tensor:
            if predicts_pixels:
                return torch.lerp(at_least_fp32(old), at_least_fp32(predicted), 1 / (steps - step)).to(predicted.dtype)
            return torch.sub(at_least_fp32(old), predicted, alpha=1 / steps).to(predicted.dtype)

        return mapped(update, prediction, sample, copies=6 * (prediction.dtype.itemsize < 4))


def _padded(z: FeatureMap, sizes: Sequence[int], margins: Sequence[int]) -> FeatureMap:
    """Small latents at `sizes`. The last frame is repeated, and the first row and column `margins` times."""
    z = with_history(z, "copies", 0, sizes[0] - z.shape[2])
    if tuple(z.shape[-2:]) == tuple(sizes[1:]):
        return z

    def with_repeated_edges(whole: Tensor) -> Tensor:
        for axis, size, margin in zip((3, 4), sizes[1:], margins):
            first, last = whole.narrow(axis, 0, 1), whole.narrow(axis, -1, 1)
            whole = torch.cat([*[first] * margin, whole, *[last] * (size - margin - whole.shape[axis])], axis)
        return to_channels_last(whole)

    return with_whole_map(with_repeated_edges, z, shape=(*z.shape[:2], *sizes), copies=2)
