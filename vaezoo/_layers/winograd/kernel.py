"""The convolution of one band, and the bytes that it takes."""

import functools
import math
import platform
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..direct import Pad
from ..pages import empty_in_huge_pages
from ..processor import SLOW_PRODUCTS
from .tiles import TILE, Table, framed, into_tiles, matrices, out_of_tiles, runs, table_size

Tables = dict[Hashable, Table]
"""By the geometry of a band. They hold nothing of a layer, so layers can share them."""

MIN_CHANNELS = 64
MIN_PIXELS = 1024
"""Below this, transforming the weights costs more than it saves."""
_NARROW = 256
"""Up to these channels, products are faster with the outputs innermost, by more than rearranging costs."""
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def suits(weight_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pixels: int) -> bool:
    """Whether an ungrouped convolution of stride 1 that gives `pixels` positions is faster this way."""
    fits = _X86 and device.type == "cpu" and dtype == torch.float32 and tuple(weight_shape[-2:]) == (3, 3)
    return fits and min(weight_shape[:2]) >= MIN_CHANNELS and pixels >= MIN_PIXELS


def _product(tiles: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """Add (tiles, products, in) times (products, out, in) to `total`."""
    if SLOW_PRODUCTS:
        image = tiles.view(1, 1, len(tiles), -1).movedim(-1, 1)
        y = F.conv2d(image, weight.flatten(0, 1)[..., None, None], groups=len(weight))
        y = y.movedim(1, -1).reshape(len(tiles), len(weight), -1).contiguous()
        return y if total is None else total.add_(y)
    if total is None:
        return torch.bmm(tiles.transpose(0, 1), weight.mT).transpose(0, 1)
    total.transpose(0, 1).baddbmm_(tiles.transpose(0, 1), weight.mT)
    return total


def _transformed(weight: Tensor, upsample: bool) -> Tensor:
    """(out, in, 3, 3) as (products, out, in)."""
    transform, turned = matrices(upsample).kernel, max(weight.shape[:2]) <= _NARROW and not SLOW_PRODUCTS
    weight = weight.transpose(0, 1) if turned else weight
    result = empty_in_huge_pages(len(transform), *weight.shape[:2])
    torch.mm(transform, weight.reshape(-1, 9).T, out=result.flatten(1))
    return result.mT if turned else result


class Winograd:
    """A convolution with prepared weights, without gradients. Time is never padded."""

    def __init__(self, weight: Tensor, bias: Tensor | None, upsample: bool) -> None:
        self.bias, self.upsample = bias, upsample
        self.weights = [_transformed(tap, upsample) for tap in (weight.unbind(2) if weight.ndim == 5 else [weight])]

    def __call__(self, pieces: Sequence[Tensor], pad: Pad, tables: Tables | None = None) -> Tensor:
        """Convolve the consecutive rows in `pieces`. `tables` keeps what the next band of this size can use again."""
        x = pieces[0]
        results = [self._slide(run, pad, tables) for run in zip(*(runs(piece, len(self.weights)) for piece in pieces))]
        y = results[0] if len(results) == 1 else torch.cat(results)
        return (y if x.ndim == 4 else y.unflatten(0, (len(x), -1))).movedim(-1, 1)

    def _slide(self, pieces: Sequence[Tensor], pad: Pad, tables: Tables | None) -> Tensor:
        scale = 2 if self.upsample else 1
        height = scale * (sum(piece.shape[-2] for piece in pieces) + sum(pad[2:]) - 2)
        width, hop = scale * (pieces[0].shape[-1] + sum(pad[:2]) - 2), TILE // scale
        pixels = framed(pieces, pad, hop, 2)
        size, across = pixels.shape[:3], -(-width // TILE)
        frames = size[0] - len(self.weights) + 1

        def table(name: str, make: Callable[[], Table]) -> Table:
            key = (name, self.upsample, frames, size)
            return make() if tables is None else tables.get(key) or tables.setdefault(key, make())

        tiles = table("data", lambda: into_tiles(size, "data", self.upsample, hop + 2, hop))(pixels.flatten(0, 2))
        del pixels
        tiles = tiles.view(size[0], -1, len(self.weights[0]), tiles.shape[1])
        total = _product(tiles[:frames].flatten(0, 1), self.weights[0], None)
        for tap, weight in enumerate(self.weights[1:], 1):
            _product(tiles[tap : tap + frames].flatten(0, 1), weight, total)
        del tiles
        channels = total.shape[2]
        y = total.as_strided((total.numel() // channels, channels), (channels, 1))
        y = table("result", functools.partial(out_of_tiles, total, self.upsample, across))(y)
        del total
        y = y.view(frames, -1, across * TILE, channels)[:, :height, :width].contiguous()
        return y if self.bias is None else y.add_(self.bias)


def held_bytes(weight_shape: tuple[int, ...], upsample: bool) -> int:
    """The size of `Winograd`'s prepared weights."""
    return 4 * len(matrices(upsample).kernel) * math.prod(weight_shape[:-2])


class _Geometry(NamedTuple):
    """Of a band: its runs, each one's frames before and after, and each frame's tiles."""

    runs: int
    read: int
    written: int
    down: int
    across: int


def _geometry(weight_shape: tuple[int, ...], shape: tuple[int, ...]) -> _Geometry:
    taps = weight_shape[2] if len(weight_shape) == 5 else 1
    clips, frames = (shape[0], shape[2]) if taps > 1 else (1, math.prod(shape[2:-2]) * shape[0])
    return _Geometry(clips, frames + taps - 1, frames, -(-shape[-2] // TILE), -(-shape[-1] // TILE))


def table_bytes(weight_shape: tuple[int, ...], shape: tuple[int, ...], upsample: bool) -> tuple[Hashable, int]:
    """For an output of `shape`: a key that is equal where the tables are, and their size."""
    _, read, written, down, across = band = _geometry(weight_shape, shape)
    size = down * across * (read * table_size("data", upsample)[0] + written * table_size("result", upsample)[0])
    return (upsample, band[1:]), size


def scratch_bytes(weight_shape: tuple[int, ...], shape: tuple[int, ...], upsample: bool, kept_tables: bool) -> int:
    """The most that `Winograd` holds beside its input and weights, result included, for an output of `shape`."""
    outputs, inputs = weight_shape[:2]
    clips, read, written, down, across = _geometry(weight_shape, shape)
    products, hop, count = len(matrices(upsample).kernel), TILE // 2 if upsample else TILE, down * across
    pixels = 4 * read * (down * hop + 2) * (across * hop + 2) * inputs
    tiles, total = 4 * read * count * products * inputs, 4 * written * count * products * outputs
    result = 4 * written * count * TILE * TILE * outputs
    table_in, table_out = (sum(table_size(name, upsample)[kept_tables:]) for name in ("data", "result"))
    table_in, table_out = table_in * read * count, table_out * (written * count + 2 * across)
    copies = total * (read > written) + 4 * products * inputs * outputs if SLOW_PRODUCTS else 0
    most = max(pixels + tiles + table_in, tiles + total + copies, total + result + table_out)
    return max(most + (clips - 1) * result, 2 * clips * result)
