"""Small programs with autoencoders of their own, in plain torch, with the names and the calls that real hosts have."""

import torch
import torch.nn.functional as F
from torch import nn


def randomised(host):
    """No weight stays at the 0 or 1 that would hide a misplaced one."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in host.parameters():
            spread = weight[0].numel() ** -0.5 if weight[0].numel() > 1 else 0.2
            weight.copy_(torch.randn(weight.shape, generator=generator) * spread + (spread == 0.2) * 0.5)
    return host.eval()


# Wan 2.1: the host loops over chunks, and each causal layer has a slot in a list.


class Slots:
    """One call's walk through the list. Without a list, nothing has a past."""

    def __init__(self, feat_cache, feat_idx):
        self.entries, self.index = feat_cache, feat_idx

    def exchange(self, following):
        """The next slot's content, which is replaced by `following(content)`."""
        if self.entries is None:
            return None
        position = self.index[0]
        self.index[0] += 1
        past = self.entries[position]
        self.entries[position] = following(past)
        return past


class Causal(nn.Conv3d):
    def __init__(self, inputs, outputs, side=3):
        super().__init__(inputs, outputs, (3, side, side), padding=(0, side // 2, side // 2))

    def forward(self, x, slots):
        def after(past):
            return F.pad(x, (0, 0, 0, 0, 2, 0)) if past is None else torch.cat([past.to(x), x], 2)

        return super().forward(after(slots.exchange(lambda past: after(past)[:, :, -2:].clone())))


class Norm(nn.Module):
    def __init__(self, width, axes=3):
        super().__init__()
        self.gamma, self.least = nn.Parameter(torch.ones(width, *[1] * axes)), 1e-12

    def forward(self, x):
        return F.normalize(x, dim=1, eps=self.least) * x.shape[1] ** 0.5 * self.gamma


def through(layers, x, slots):
    for layer in layers:
        x = layer(x, slots) if isinstance(layer, Causal | Residual | Resample) else layer(x)
    return x


def by_frame(function, x):
    return function(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


def attention(query, key, value):
    query_rows, key_rows, value_rows = (x.flatten(2).mT[:, None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query_rows, key_rows, value_rows)[:, 0].mT.reshape(query.shape)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        first = Norm(inputs), nn.SiLU(), Causal(inputs, outputs)
        self.residual = nn.Sequential(*first, Norm(outputs), nn.SiLU(), nn.Dropout(0.0), Causal(outputs, outputs))
        self.shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, slots):
        return self.shortcut(x) + through(self.residual, x, slots)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.to_qkv, self.proj = Norm(width, 2), nn.Conv2d(width, 3 * width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x + by_frame(lambda frames: self.proj(attention(*self.to_qkv(self.norm(frames)).chunk(3, 1))), x)


class Resample(nn.Module):
    """The first call of a stream skips the resampling in time, and so does every call without a list."""

    def __init__(self, width, up):
        super().__init__()
        self.up = up
        if up:
            self.resample = nn.Sequential(nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width // 2, 3, padding=1))
            self.time_conv = Causal(width, 2 * width, side=1)
        else:
            self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, stride=2))
            self.time_conv = nn.Conv3d(width, width, (3, 1, 1), stride=(2, 1, 1))

    def forward(self, x, slots):
        if not self.up:
            x = by_frame(self.resample, x)
            past = slots.exchange(lambda _: x[:, :, -1:].clone())
            return x if past is None else self.time_conv(torch.cat([past.to(x), x], 2))
        if slots.exchange(lambda _: "begun") is None:
            slots.exchange(lambda _: None)
        else:
            x = torch.stack(self.time_conv(x, slots).chunk(2, 1), 3).flatten(2, 3)
        return by_frame(self.resample, x)


def middle(width):
    return nn.Sequential(Residual(width, width), Attention(width), Residual(width, width))


class WanEncoder(nn.Module):
    def __init__(self, width, latents):
        super().__init__()
        self.conv1 = Causal(3, width)
        self.downsamples = nn.Sequential(
            *(Residual(width, width), Resample(width, up=False)),
            *(Residual(width, 2 * width), Resample(2 * width, up=False), Residual(2 * width, 2 * width)),
        )
        self.middle = middle(2 * width)
        self.head = nn.Sequential(Norm(2 * width), nn.SiLU(), Causal(2 * width, 2 * latents))

    def forward(self, x, feat_cache=None, feat_idx=[0]):  # noqa: B006
        return through([self.conv1, *self.downsamples, *self.middle, *self.head], x, Slots(feat_cache, feat_idx))


class WanDecoder(nn.Module):
    def __init__(self, width, latents):
        super().__init__()
        self.conv1, self.middle = Causal(latents, 2 * width), middle(2 * width)
        self.upsamples = nn.Sequential(
            *(Residual(2 * width, 2 * width), Residual(2 * width, 2 * width), Resample(2 * width, up=True)),
            *(Residual(width, 2 * width), Residual(2 * width, 2 * width), Resample(2 * width, up=True)),
            *(Residual(width, width), Residual(width, width)),
        )
        self.head = nn.Sequential(Norm(width), nn.SiLU(), Causal(width, 3))

    def forward(self, x, feat_cache=None, feat_idx=[0]):  # noqa: B006
        return through([self.conv1, *self.middle, *self.upsamples, *self.head], x, Slots(feat_cache, feat_idx))


class WanModel(nn.Module):
    def __init__(self, encoder=WanEncoder, decoder=WanDecoder, width=8, latents=4):
        super().__init__()
        self.encoder, self.conv1 = encoder(width, latents), nn.Conv3d(2 * latents, 2 * latents, 1)
        self.conv2, self.decoder = nn.Conv3d(latents, latents, 1), decoder(width, latents)

    def encode(self, x):
        chunks = x[:, :, :1], *(x[:, :, start : start + 4] for start in range(1, x.shape[2] - 3, 4))
        return self.conv1(stream(self.encoder, chunks)).chunk(2, 1)[0]

    def decode(self, z):
        return stream(self.decoder, self.conv2(z).split(1, 2))


def new_slots():
    return [None] * 40


def stream(half, chunks, slots=None):
    slots, outputs = slots or new_slots(), []
    for chunk in chunks:
        result = half(chunk, feat_cache=slots, feat_idx=[0])
        if isinstance(result, tuple):
            result, slots, _ = result
        outputs.append(result)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)


class Wan:
    """The outer object is no module, and clamps in place."""

    def __init__(self, **parts):
        self.model = randomised(WanModel(**parts))

    def encode(self, x):
        return self.model.encode(x)

    def decode(self, z):
        return self.model.decode(z).clamp_(-2, 2)


# Latent diffusion's names, as in FLUX and SD3. With `inner_quant`, the quant convolutions lie as in FLUX.2.


def group_norm(width):
    return nn.GroupNorm(4, width, eps=1e-6)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = group_norm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.nin_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Middle(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.block_1, self.block_2 = Block(width, width), Block(width, width)
        self.attn_1 = nn.ModuleDict({name: nn.Conv2d(width, width, 1) for name in ("q", "k", "v", "proj_out")})
        self.attn_1["norm"] = group_norm(width)

    def forward(self, x):
        x, layers = self.block_1(x), self.attn_1
        normed = layers["norm"](x)
        return self.block_2(x + layers["proj_out"](attention(*(layers[name](normed) for name in "qkv"))))


def level(blocks, **resampler):
    resamplers = {name: nn.ModuleDict({"conv": layer}) for name, layer in resampler.items()}
    return nn.ModuleDict({"block": nn.Sequential(*blocks), **resamplers})


class Encoder(nn.Module):
    def __init__(self, inner_quant):
        super().__init__()
        self.conv_in, self.mid = nn.Conv2d(3, 8, 3, padding=1), Middle(16)
        self.down = nn.ModuleList([level([Block(8, 8)], downsample=nn.Conv2d(8, 8, 3, 2)), level([Block(8, 16)])])
        self.norm_out, self.conv_out = group_norm(16), nn.Conv2d(16, 8, 3, padding=1)
        self.quant_conv = nn.Conv2d(8, 8, 1) if inner_quant else nn.Identity()

    def forward(self, x):
        x = self.down[0].downsample.conv(F.pad(self.down[0].block(self.conv_in(x)), (0, 1, 0, 1)))
        return self.quant_conv(self.conv_out(F.silu(self.norm_out(self.mid(self.down[1].block(x))))))


class Decoder(nn.Module):
    def __init__(self, inner_quant):
        super().__init__()
        self.post_quant_conv = nn.Conv2d(4, 4, 1) if inner_quant else nn.Identity()
        self.conv_in, self.mid = nn.Conv2d(4, 16, 3, padding=1), Middle(16)
        coarse = level([Block(16, 16), Block(16, 16)], upsample=nn.Conv2d(16, 16, 3, padding=1))
        self.up = nn.ModuleList([level([Block(16, 8), Block(8, 8)]), coarse])
        self.norm_out, self.conv_out, self.tanh_out = group_norm(8), nn.Conv2d(8, 3, 3, padding=1), False

    def forward(self, z, **keywords):
        x = self.up[1].block(self.mid(self.conv_in(self.post_quant_conv(z))))
        x = self.up[0].block(self.up[1].upsample.conv(F.interpolate(x, scale_factor=2.0)))
        y = self.conv_out(F.silu(self.norm_out(x))) * keywords.get("gain", 1)
        return y.tanh() if self.tanh_out else y


class KL(nn.Module):
    def __init__(self, inner_quant=False):
        super().__init__()
        self.encoder, self.decoder = Encoder(inner_quant), Decoder(inner_quant)
        randomised(self)

    def encode(self, x):
        return self.encoder(x).chunk(2, 1)[0] * 0.5

    def decode(self, z):
        return self.decoder(z / 0.5)
