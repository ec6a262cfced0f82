"""H3's decoder. Its tokens are held as a feature map of one row, (B, width, 1, tokens)."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ..._kernels.tensors import split_axis, wide_dtype
from ..._kernels.torch.attention import attend
from ..._ops import Block, FeatureMap, RMSNorm, checkpointed, gate, linear, linear_joined, mapped, norm, run
from ..._ops.maps import backend_of, computed, is_dry

Rotation = tuple[Tensor, Tensor]
"""For each token: the cosines of all channels of a head, which are 1 for those that stay, and the sines of one half."""


def rotation_of(arch: Any, grid: tuple[int, ...], extra: int, device: torch.device, dtype: torch.dtype) -> Rotation:
    """For the tokens of a tile of `grid` latents, and the `extra` ones after them, which do not turn."""
    wide, count = wide_dtype(dtype), arch.rotated_channels // (2 * arch.rotary_axes)
    lines = [(2 * torch.arange(n, device=device, dtype=wide) + 1) / n - 1 for n in grid]
    if arch.picture_time is not None:
        lines[0] = lines[0] + arch.picture_time
    places = torch.stack(torch.meshgrid(*lines, indexing="ij"), -1).flatten(0, -2)[:, -arch.rotary_axes :]
    frequencies = 2 * math.pi * arch.decoder_rope_theta ** (torch.arange(count, device=device, dtype=wide) / -count)
    angles = torch.zeros(len(places) + extra, arch.rotated_channels // 2, device=device, dtype=wide)
    angles[: len(places)] = (places[..., None] * frequencies).flatten(1)
    cosines = angles.new_ones(len(angles), arch.decoder_attention_head_dim)
    cosines[:, : arch.rotated_channels] = angles.cos().repeat(1, 2)
    return cosines[:, None].to(dtype), angles.sin()[:, None].to(dtype)


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """`heads` is (B, tokens, heads, size). Channel k turns with channel k + half."""
    (cosines, sines), half = (table.to(heads.dtype) for table in rotation), rotation[1].shape[-1]
    y = heads * cosines
    y[..., :half].addcmul_(heads[..., half : 2 * half], sines, value=-1)
    y[..., half : 2 * half].addcmul_(heads[..., :half], sines)
    return y


class Attention(Block):
    def __init__(self, arch: Any) -> None:
        super().__init__()
        self.heads, self.eps = arch.decoder_num_attention_heads, arch.decoder_norm_eps
        self.to_q, self.to_k, self.to_v = (nn.Linear(arch.width, arch.width) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(arch.width, arch.width), nn.Dropout(0.0)])

    def forward(self, x: FeatureMap, rotation: Rotation, wanted: int) -> FeatureMap:
        """Only the first `wanted` tokens ask, and all answer."""
        count, pixel_norm = self.heads, backend_of(x).pixel_norm.run

        def attended(joined: Tensor) -> Tensor:
            heads = split_axis(joined[:, :, 0].transpose(1, 2), 2, (3 * count, -1))
            normed = pixel_norm(
                heads[:, :, : 2 * count].movedim(3, 1), weight=None, shift=None, eps=self.eps, activation=None
            )
            queries, keys = _rotated(normed.movedim(1, 3), rotation).transpose(1, 2).chunk(2, 1)
            del normed
            y = attend(queries[:, :, :wanted], keys, heads[:, :, 2 * count :].transpose(1, 2))
            return y.transpose(1, 2).flatten(2).transpose(1, 2)[:, :, None]

        joined = linear_joined([self.to_q, self.to_k, self.to_v], x)
        scores = 4 * min(x.shape[-1], 256) * (min(x.shape[-1], 512) + x.shape[1] // count + 2)  # Bytes for each thread.
        copies = 1.5 if x.dtype.itemsize > 2 or backend_of(x).fuses else 3.5
        y = mapped(
            attended,
            joined,
            shape=(*x.shape[:-1], wanted),
            copies=copies,
            extra=lambda rows: scores * torch.get_num_threads(),
        )
        del joined
        return linear(self.to_out[0], y)


class Gated(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj, self.activation = nn.Linear(inputs, 2 * outputs), nn.SiLU()

    def forward(self, x: FeatureMap) -> FeatureMap:
        return gate(self.activation, linear(self.proj, x))


class FeedForward(Block):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.net = nn.ModuleList([Gated(width, inner), nn.Dropout(0.0), nn.Linear(inner, width)])

    def forward(self, x: FeatureMap) -> FeatureMap:
        return linear(self.net[2], run(self.net[0], x))


class TransformerBlock(Block):
    own_weights = ("scale1", "scale2")

    def __init__(self, arch: Any) -> None:
        super().__init__()
        self.norm1, self.norm2 = (RMSNorm(arch.width, arch.decoder_norm_eps, bias=False) for _ in range(2))
        self.attn, self.ff = Attention(arch), FeedForward(arch.width, arch.decoder_ffn_mult * arch.width)
        self.scale1, self.scale2 = (nn.Parameter(torch.full((arch.width,), 0.1)) for _ in range(2))

    @checkpointed
    def forward(self, x: FeatureMap, rotation: Rotation, wanted: int) -> FeatureMap:
        x = _added(x, run(self.attn, norm(self.norm1, x), rotation=rotation, wanted=wanted), self.scale1)
        return _added(x, run(self.ff, norm(self.norm2, x)), self.scale2)


def _added(x: FeatureMap, y: FeatureMap, scale: Tensor) -> FeatureMap:
    """x + scale · y, for the tokens that `y` has. Scales that are kept in float32 make the sum float32 too."""
    dtype = torch.promote_types(x.dtype, scale.dtype) if scale.itemsize > 1 else x.dtype

    def add(branch: Tensor, stream: Tensor) -> Tensor:
        return torch.addcmul(stream[..., : branch.shape[-1]], branch, scale.to(branch.device, dtype).view(-1, 1, 1))

    return mapped(add, y, x, dtype=dtype)


class Decoder(Block):
    own_weights = ("register_tokens",)

    def __init__(self, arch: Any) -> None:
        super().__init__()
        self.arch, width = arch, arch.width
        self.proj_in = nn.Linear(arch.latent_channels, width)
        self.register_tokens = nn.Parameter(torch.randn(1, arch.decoder_num_register_tokens, width) * 0.02)
        self.transformer_blocks = nn.ModuleList(TransformerBlock(arch) for _ in range(arch.decoder_num_layers))
        self.norm_out = nn.LayerNorm(width, arch.decoder_norm_eps)
        self.proj_out = nn.Linear(width, arch.out_channels * arch.timing.factor * arch.spatial_factor**2)

    def forward(self, z: FeatureMap, latent_frames: int | None = None) -> FeatureMap:
        """The pixels of one tile: of all its frames, or of the first `latent_frames`."""
        arch, batch, is_clip = self.arch, z.shape[0], z.ndim == 5
        grid, extra = tuple(z.shape[2:]) if is_clip else (1, *z.shape[2:]), self.register_tokens.shape[1] + 1
        frames, tokens = latent_frames or grid[0], math.prod(grid)

        def with_extra_tokens(x: Tensor) -> Tensor:
            more = self.register_tokens.to(x).expand(batch, -1, -1), x.new_zeros(batch, 1, arch.width)
            return torch.cat([x.flatten(2).transpose(1, 2), *more], 1).transpose(1, 2)[:, :, None]

        def unpatched(x: Tensor) -> Tensor:
            sizes = {"c": arch.out_channels, "T": frames, "H": grid[1], "h": side, "w": side}
            y = rearrange(x, "b (c t h w) 1 (T H W) -> b c (T t) (H h) (W w)", **sizes)
            return y if is_clip else y[:, :, 0]

        x = mapped(lambda band: band.flatten(2)[:, :, None], computed(z), shape=(*z.shape[:2], 1, tokens))
        x = mapped(with_extra_tokens, linear(self.proj_in, x), shape=(batch, arch.width, 1, tokens + extra))
        rotation = rotation_of(arch, grid, extra, torch.device("meta") if is_dry(z) else z.device, x.dtype)
        for number, block in enumerate(self.transformer_blocks, 1):
            wanted = frames * grid[1] * grid[2] if number == len(self.transformer_blocks) else tokens + extra
            x = run(block, x, rotation=rotation, wanted=wanted)
        side, time = arch.spatial_factor, [frames * arch.timing.factor] if is_clip else []
        shape = (batch, arch.out_channels, *time, grid[1] * side, grid[2] * side)
        return mapped(unpatched, linear(self.proj_out, norm(self.norm_out, x)), shape=shape)
