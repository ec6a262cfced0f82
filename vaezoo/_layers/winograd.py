"""3×3 convolution by Winograd's F(4×4, 3×3): 36 multiplications per tile instead of 144. For float32 on x86.

The transforms into and out of the tiles are sparse sums over channels-last pixels. `embedding_bag` computes exactly
that in one pass, several times faster than dense products or chains of additions. Pixels repeated 2×2 before the
convolution make 11 of the 36 products zero, and those are left out.
"""

import functools
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight, conv3d_weight

from .._rows.graph import laid_out
from .direct import Pad, doubled, padded

TILE = 4
MIN_CHANNELS = 64
MIN_PIXELS = 1024
"""Below this, transforming the weights costs more than it saves."""
_STRIP_BYTES = 8 << 20
_X86 = platform.machine().lower() in ("x86_64", "amd64")
# On AMD processors with AVX-512, MKL's products run at under a third of the rate of oneDNN's convolutions.
_PRODUCT_BY_CONVOLUTION = torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits(weight_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pixels: int) -> bool:
    """Whether an ungrouped convolution of stride 1 that gives `pixels` positions is faster this way."""
    fits = _X86 and device.type == "cpu" and dtype == torch.float32 and tuple(weight_shape[-2:]) == (3, 3)
    return fits and min(weight_shape[:2]) >= MIN_CHANNELS and pixels >= MIN_PIXELS


class _Matrices(NamedTuple):
    """The 2-D transforms: of an input tile, of a 3×3 kernel, and from the products to 16 outputs."""

    data: Tensor
    kernel: Tensor
    result: Tensor


@functools.cache
def _matrices(upsample: bool) -> _Matrices:
    # Points near 1 keep rounding errors small. Repeated pixels cancel only at the point −1.
    a, b = (1.0, 0.5) if upsample else (0.625, 1.5)
    points = torch.tensor([0, a, -a, b, -b], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat([torch.vander(points, terms, increasing=True), at_infinity])

    data, kernel, result = torch.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(TILE).T
    if upsample:
        data = torch.stack([data[:, 0], data[:, 1] + data[:, 2], data[:, 3] + data[:, 4], data[:, 5]], 1)
    data = data.where(data.abs() > 1e-9, 0)
    used = data.any(1)
    lines = (m.contiguous() for m in (data[used], kernel[used], result[:, used]))
    return _Matrices(*(torch.kron(m, m).float() for m in lines))


def _sums(pixels: Tensor, index: Tensor, factors: Tensor, counts: Tensor, origins: Tensor) -> Tensor:
    """For each origin, the sums of `counts` consecutive entries: `factors` times the pixels at origin + `index`."""
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    offsets = (_steps(len(origins), len(index))[:, None] + starts).flatten()
    index = (origins[:, None] + index).flatten()
    return F.embedding_bag(index, pixels, offsets, mode="sum", per_sample_weights=factors.repeat(len(origins)))


def _steps(count: int, size: int) -> Tensor:
    return torch.arange(0, count * size, size, dtype=torch.int32, device="cpu")


@functools.cache
def _entries(name: str, upsample: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows, columns and values of a transform's non-zero entries, and their number in each row."""
    with torch.inference_mode(False):
        matrices = _matrices(upsample)
        matrix = matrices.result.T if name == "gradient" else getattr(matrices, name)
        rows, columns = matrix.nonzero().T
        return rows.int(), columns.int(), matrix[rows, columns], torch.bincount(rows).int()


def _into_tiles(x: Tensor, name: str, upsample: bool, side: int, hop: int) -> Tensor:
    """Transform the side × side tiles, `hop` apart, of (frames, h, w, c) into (tiles, products, c)."""
    frames, height, width, channels = x.shape
    _, columns, factors, counts = _entries(name, upsample)
    down, across = (height - side) // hop + 1, (width - side) // hop + 1
    origins = _steps(frames, height * width)[:, None, None] + _steps(down, hop * width)[:, None] + _steps(across, hop)
    index = columns // side * width + columns % side
    return _sums(x.view(-1, channels), index, factors, counts, origins.flatten()).view(-1, len(counts), channels)


def _out_of_tiles(products: Tensor, upsample: bool, across: int) -> Tensor:
    """Transform (tiles, products, c), with `across` tiles to a row, into pixels in reading order."""
    rows, columns, factors, counts = _entries("result", upsample)
    tiles, channels = products.shape[0], products.shape[2]
    per_tile, per_product = (stride // channels for stride in products.stride()[:2])
    lines = torch.bincount(rows // TILE).tolist()
    origins = _steps(across, per_tile)[:, None]
    index = torch.cat([(origins + line).flatten() for line in (columns * per_product).split(lines)])
    factors = torch.cat([line.repeat(across) for line in factors.split(lines)])
    counts = counts.view(TILE, TILE).repeat(1, across).flatten()
    flat = products.as_strided((products.numel() // channels, channels), (channels, 1))
    return _sums(flat, index, factors, counts, _steps(tiles // across, across * per_tile))


def _product(tiles: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """Add (tiles, products, in) times (products, out, in) to `total`."""
    if _PRODUCT_BY_CONVOLUTION:
        image = tiles.view(1, 1, len(tiles), -1).movedim(-1, 1)
        y = F.conv2d(image, weight.flatten(0, 1)[..., None, None], groups=len(weight))
        y = y.movedim(1, -1).reshape(len(tiles), len(weight), -1).contiguous()
        return y if total is None else total.add_(y)
    if total is None:
        return torch.bmm(tiles.transpose(0, 1), weight.mT).transpose(0, 1)
    total.transpose(0, 1).baddbmm_(tiles.transpose(0, 1), weight.mT)
    return total


def _framed(x: Tensor, pad: Pad, multiple: int, margin: int) -> Tensor:
    """(frames, c, h, w) as dense (frames, h, w, c) with `pad`, and more zeros up to whole tiles."""
    left, right, top, bottom = pad
    frames, channels, height, width = x.shape
    rows, columns = (n + (margin - n) % multiple for n in (top + height + bottom, left + width + right))
    y = x.new_empty(frames, rows, columns, channels)
    y[:, top : top + height, left : left + width] = x.movedim(1, -1)
    for border in (y[:, :top], y[:, top + height :], y[:, :, :left], y[:, :, left + width :]):
        border.zero_()
    return y


def _clips(x: Tensor, taps: int) -> list[Tensor]:
    """`x` as runs of frames (frames, c, h, w) along which the kernel slides."""
    if x.ndim == 4:
        return [x]
    return [x.transpose(1, 2).flatten(0, 1)] if taps == 1 else list(x.transpose(1, 2))


class Winograd:
    """A convolution with prepared weights, for one band and without gradients. Time is never padded."""

    def __init__(self, weight: Tensor, bias: Tensor | None, upsample: bool) -> None:
        self.bias, self.upsample = bias, upsample
        transform = _matrices(upsample).kernel
        taps = weight.unbind(2) if weight.ndim == 5 else [weight]
        self.weights = [(transform @ tap.reshape(-1, 9).T).view(-1, *tap.shape[:2]) for tap in taps]

    def __call__(self, x: Tensor, pad: Pad) -> Tensor:
        results = [self._slide(clip, pad) for clip in _clips(x, len(self.weights))]
        y = results[0] if len(results) == 1 else torch.cat(results)
        return (y if x.ndim == 4 else y.unflatten(0, (len(x), -1))).movedim(-1, 1)

    def _slide(self, x: Tensor, pad: Pad) -> Tensor:
        scale = 2 if self.upsample else 1
        hop, frames = TILE // scale, len(x) - len(self.weights) + 1
        height, width = scale * (x.shape[2] + sum(pad[2:]) - 2), scale * (x.shape[3] + sum(pad[:2]) - 2)
        across = -(-width // TILE)
        tiles = _into_tiles(_framed(x, pad, hop, 2), "data", self.upsample, hop + 2, hop)
        per_frame, total = len(tiles) // len(x), None
        for tap, weight in enumerate(self.weights):
            total = _product(tiles[tap * per_frame : (tap + frames) * per_frame], weight, total)
        assert total is not None
        del tiles
        y = _out_of_tiles(total, self.upsample, across).view(frames, -1, across * TILE, total.shape[2])
        del total
        y = y[:, :height, :width].contiguous()
        return y if self.bias is None else y.add_(self.bias)


def held_bytes(weight_shape: tuple[int, ...], upsample: bool) -> int:
    """The size of `Winograd`'s prepared weights."""
    return 4 * len(_matrices(upsample).kernel) * torch.Size(weight_shape[:-2]).numel()


def scratch_bytes(weight_shape: tuple[int, ...], shape: tuple[int, ...], upsample: bool) -> int:
    """The most that `Winograd` holds beside its input and weights, result included, for an output of `shape`."""
    outputs, inputs = weight_shape[:2]
    taps = weight_shape[2] if len(weight_shape) == 5 else 1
    clips, frames = (shape[0], shape[2]) if taps > 1 else (1, torch.Size(shape[2:-2]).numel() * shape[0])
    down, across, hop = -(-shape[-2] // TILE), -(-shape[-1] // TILE), TILE // 2 if upsample else TILE
    products, read, written = (
        len(_matrices(upsample).kernel),
        (frames + taps - 1) * down * across,
        frames * down * across,
    )
    framed = (frames + taps - 1) * (down * hop + 2) * (across * hop + 2) * inputs
    tiles, total, result = read * products * inputs, written * products * outputs, written * TILE * TILE * outputs
    # Each table has an index and a factor per entry, and embedding_bag keeps a few numbers per sum.
    table_in = read * (2 * len(_entries("data", upsample)[0]) + 4 * products)
    table_out = (written + 2 * across) * (2 * len(_entries("result", upsample)[0]) + 4 * TILE * TILE)
    copies = (total if taps > 1 else 0) + products * inputs * outputs if _PRODUCT_BY_CONVOLUTION else 0
    most = max(framed + tiles + table_in, tiles + total + copies, total + result + table_out)
    return 4 * max(most + (clips - 1) * result, 2 * clips * result)


def _strips(x: Tensor, pad: Pad, channels: int) -> Iterator[tuple[slice, Tensor, Pad]]:
    """Cut a convolution into strips that stay in the processor's cache: output rows, their input and its padding."""
    left, right, top, bottom = pad
    height = x.shape[-2] + top + bottom - 2
    row_bytes = 4 * channels * x.numel() // (x.shape[1] * x.shape[-2])
    step = max(1, _STRIP_BYTES // (row_bytes * TILE)) * TILE
    for start in range(0, height, step):
        stop = min(start + step, height)
        low, high = start - top, stop + 2 - top
        margins = (left, right, max(-low, 0), max(high - x.shape[-2], 0))
        yield slice(start, stop), x[..., max(low, 0) : high, :], margins


def _in_strips(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad) -> Tensor:
    kernel = Winograd(weight, bias, upsample=False)
    frames = [x.shape[2] - len(kernel.weights) + 1] if x.ndim == 5 else []
    size = (*frames, x.shape[-2] + sum(pad[2:]) - 2, x.shape[-1] + sum(pad[:2]) - 2)
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    y = torch.empty(len(x), len(weight), *size, dtype=x.dtype, device=x.device, memory_format=layout)
    for rows, strip, margins in _strips(x, pad, max(weight.shape[:2])):
        y[..., rows, :] = kernel(strip, margins)
    return y


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, pad: Pad) -> Tensor:
    taps = weight.shape[2] if weight.ndim == 5 else 1
    transform = _matrices(False).kernel
    totals = x.new_zeros(taps, len(transform), *weight.shape[:2])
    for rows, strip, margins in _strips(x, pad, max(weight.shape[:2])):
        for clip, clip_grad in zip(_clips(strip, taps), _clips(grad[..., rows, :], taps)):
            tiles = _into_tiles(_framed(clip, margins, TILE, 2), "data", False, TILE + 2, TILE)
            grads = _into_tiles(_framed(clip_grad, (0, 0, 0, 0), TILE, 0), "gradient", False, TILE, TILE)
            for tap, total in enumerate(totals):
                first = tap * len(tiles) // len(clip)
                total.baddbmm_(grads.permute(1, 2, 0), tiles[first : first + len(grads)].transpose(0, 1))
    return (totals.flatten(2).mT @ transform).transpose(0, 1).reshape(weight.shape)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.pad = pad
        return _in_strips(x, weight, bias, pad)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_input = for_weight = for_bias = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                left, right, top, bottom = (2 - n for n in ctx.pad)
                flipped = weight.flip(list(range(2, weight.ndim))).transpose(0, 1)
                history = weight.shape[2] - 1 if weight.ndim == 5 else 0
                spread = F.pad(laid_out(grad), (0, 0, 0, 0, history, history)) if history else grad
                for_input = convolve(spread, flipped, None, (left, right, top, bottom), upsample=False)
            if ctx.needs_input_grad[1] and torch.is_grad_enabled():  # A gradient of the gradient is wanted.
                rule: Any = conv2d_weight if x.ndim == 4 else conv3d_weight
                shape = weight.shape if weight.ndim == x.ndim else weight.unsqueeze(2).shape
                for_weight = rule(padded(x, ctx.pad), shape, grad).reshape(weight.shape)
            elif ctx.needs_input_grad[1]:
                for_weight = _weight_gradient(x, grad, weight, ctx.pad)
            if ctx.needs_input_grad[2]:
                for_bias = grad.sum([0, *range(2, grad.ndim)])
        return for_input, for_weight, for_bias, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Pad, upsample: bool) -> Tensor:
    """The convolution of a whole tensor, with gradients."""
    return _Convolution.apply(doubled(x) if upsample else x, weight, bias, pad)
