"""Pictures and videos to run the commands on."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from vaezoo._cli import main
from vaezoo._registry import DATA


def photo(width=48, height=32, shift=0):
    return Image.open(DATA / "sample.jpg").resize((150, 100)).crop((40 + shift, 20, 40 + shift + width, 20 + height))


def pan(count=9, width=48, height=32):
    return [np.array(photo(width, height, shift % 40)) for shift in range(count)]


def write_video(path, frames, *, matrix=709, full=False, rotation=0, times=None, options=None):
    """Without loss, but for the rounding to YUV. `times` are in hundredths of a second."""
    limits = ColorRange.JPEG if full else ColorRange.MPEG
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv444p"
        stream.codec_context.colorspace, stream.codec_context.color_range = {709: 1, 601: 6}[matrix], limits
        stream.time_base = stream.codec_context.time_base = Fraction(1, 100)
        if rotation:
            stream.set_display_rotation(rotation)
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format="yuv444p", dst_colorspace=Colorspace[f"ITU{matrix}"], dst_color_range=limits)
            frame.pts, frame.time_base = times[i] if times else 4 * i, Fraction(1, 100)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_video(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def vaezoo_command(*args):
    return main([str(arg) for arg in args])


def contents(folder):
    """Every file below `folder`, apart from the index, which is only a cache."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".vaezoo-index"}
