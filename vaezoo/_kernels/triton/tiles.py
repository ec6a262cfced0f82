"""What the kernels share: finding their tile, reading and writing it, and the activations.

A tile is PIXELS × CHANNELS values of one sample. Offsets are 64 bits wide, since they pass 2³¹ at ordinary sizes.
"""

import triton
import triton.language as tl


@triton.jit
def locate(channels, parts, CHANNELS: tl.constexpr):
    """This program's sample, its part of the pixels, and its channels as a row."""
    program = tl.program_id(0)
    runs = (channels + CHANNELS - 1) // CHANNELS
    channel = program % runs * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return (program // runs // parts).to(tl.int64), program // runs % parts, channel


@triton.jit
def pixels_of(tile, PIXELS: tl.constexpr):
    """A tile's pixels as a column, numbered through all frames and rows."""
    return tile * PIXELS + tl.arange(0, PIXELS)[:, None]


@triton.jit
def position(pixel, height, width):
    """The frame, row and column."""
    return pixel // width // height, pixel // width % height, pixel % width


@triton.jit
def address_at(x, sample, frame, row, column):
    """Of the first channel of a pixel of `x`, which is as `launching.strided` gives it."""
    return x[0] + sample * x[1] + frame.to(tl.int64) * x[2] + row.to(tl.int64) * x[3] + column.to(tl.int64) * x[4]


@triton.jit
def address(x, sample, pixel, height, width):
    """The same by the pixel's number, for `x` as `launching.addressed` gives it."""
    if len(x) == 3:
        result = x[0] + sample * x[1] + pixel.to(tl.int64) * x[2]
    else:
        frame, row, column = position(pixel, height, width)
        result = address_at(x, sample, frame, row, column)
    return result


@triton.jit
def read(x, sample, pixel, channel, inside, height, width):
    return tl.load(address(x, sample, pixel, height, width) + channel, inside, 0.0).to(tl.float32)


@triton.jit
def write(out, values, sample, pixel, channel, inside, height, width):
    tl.store(address(out, sample, pixel, height, width) + channel, values.to(out[0].dtype.element_ty), inside)


@triton.jit
def read_channels(values, channel, channels):
    return tl.load(values + channel, channel < channels, 0.0).to(tl.float32)


@triton.jit
def read_sum(x, bias, other, sample, pixel, channel, inside, channels, height, width):
    """x + bias + other, of which the last two may be None. Outside the map it is zero."""
    values = read(x, sample, pixel, channel, inside, height, width)
    if bias is not None:
        values = tl.where(inside, values + read_channels(bias, channel, channels), 0.0)
    if other is not None:
        values += read(other, sample, pixel, channel, inside, height, width)
    return values


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def _tanh_of_softplus(x):
    grown = tl.exp(tl.minimum(x, 20.0))
    ratio = grown * (grown + 2)
    return ratio / (ratio + 2)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * _sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # Unlike a maximum, this passes NaN on.
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "mish":
        x = x * _tanh_of_softplus(x)
    return x


@triton.jit
def before_activation(grad, x, ACTIVATION: tl.constexpr):
    """The gradient of `x`, given that of `activate(x)`."""
    if ACTIVATION == "silu":
        gate = _sigmoid(x)
        grad *= gate * (1 + x * (1 - gate))
    elif ACTIVATION == "relu":
        grad = tl.where(x > 0, grad, 0.0)
    elif ACTIVATION == "gelu":
        grad *= 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "mish":
        gate = _tanh_of_softplus(x)
        grad *= gate + x * (1 - gate * gate) * _sigmoid(x)
    return grad
