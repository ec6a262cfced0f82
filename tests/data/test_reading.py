"""`read` and `write`: files as people really save them."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, PngImagePlugin

import vaezoo
from tests.media import pan, photo, write_video
from tests.zoo import close
from vaezoo.data import read, write
from vaezoo.data._pixels import Clip
from vaezoo.training import _crops


def values(frames):
    """Frames (H, W, C) of bytes, as `read` gives a clip."""
    return torch.tensor(np.stack(frames)).permute(3, 0, 1, 2) / 127.5 - 1


def encode_video(path, frames, codec, pixel_format, options=None, prepare=lambda stream: None, first=0):
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, 25, options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixel_format
        prepare(stream)
        for i, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = first + i, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def greys(count):
    return [np.full((32, 32, 3), 8 * i, np.uint8) for i in range(count)]


def numbers(clip):
    return ((clip.mean((0, 2, 3)) + 1) * 127.5 / 8).round().int().tolist()


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("a.png", 0), ("a.tif", 0), ("clip.png", 0), ("clip.mp4", 0.04), ("clip.webm", 0.04), ("clip.gif", 0.04)],
)
def test_write_is_the_inverse_of_read(name, tolerance, tmp_path):
    x = values(pan(5)) if name.startswith("clip") else values(pan(1))[:, 0]
    write(tmp_path / name, x)
    assert read(tmp_path / name).shape == x.shape
    assert (read(tmp_path / name) - x).abs().mean() <= tolerance


def test_wrong_arguments_are_named(tmp_path):
    for path, x, words in (
        ("a.png", torch.zeros(1, 3, 2, 8, 8), "no batch"),
        ("a.jpg", torch.zeros(3, 2, 8, 8), "cannot hold a clip"),
    ):
        with pytest.raises(vaezoo.VaezooError, match=words):
            write(tmp_path / path, x)
    with pytest.raises(FileNotFoundError, match="no such file"):
        read(tmp_path / "a.png")
    with pytest.raises(vaezoo.UsageError, match="frames"):
        read(tmp_path / "a.png", frames=0)


def test_webm_keeps_its_alpha(tmp_path):
    frame = np.zeros((32, 32, 4), np.uint8)
    frame[:, 16:, 3] = 255
    encode_video(tmp_path / "a.webm", [frame] * 3, "libvpx-vp9", "yuva420p", {"lossless": "1"})
    close(read(tmp_path / "a.webm"), values([255 - frame[..., 3:].repeat(3, 2)] * 3), 0.02)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_whole_display_matrix_is_applied(degrees, mirrored, tmp_path):
    frames = pan(2)
    encode_video(
        tmp_path / "a.mp4",
        frames,
        "libx264rgb",
        "rgb24",
        {"qp": "0"},
        lambda s: s.set_display_rotation(degrees, hflip=mirrored),
    )
    turned = values(frames).rot90(degrees // 90, (2, 3))
    close(read(tmp_path / "a.mp4"), turned.flip(3) if mirrored else turned)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv"])
def test_b_frames_are_resampled_in_their_order(name, tmp_path):
    encode_video(
        tmp_path / name, greys(12), "libx264", "yuv420p", {"x264-params": "bframes=3:b-adapt=0:scenecut=0", "crf": "5"}
    )
    assert numbers(read(tmp_path / name, fps=25)) == list(range(12))
    assert numbers(read(tmp_path / name, fps=12.5)) == list(range(0, 12, 2))


def test_an_mp4_with_an_edit_list_is_whole_and_a_cut_one_is_not(tmp_path):
    encode_video(path := tmp_path / "a.mp4", greys(30), "libx264", "yuv420p", {"g": "5", "crf": "5"}, first=-12)
    assert numbers(read(path)) == list(range(12, 30))
    os.truncate(path, path.stat().st_size - 60)
    with pytest.raises(vaezoo.MediaError, match=r"a\.mp4: (is truncated|cannot be read)"):
        read(path)


@pytest.mark.parametrize("name", ["a.avi", "a.webm"])
def test_other_cut_videos_fail(name, tmp_path):
    encode_video(
        tmp_path / name, pan(60), "mjpeg" if name == "a.avi" else "libvpx", "yuvj420p" if name == "a.avi" else "yuv420p"
    )
    assert read(tmp_path / name).shape[1] == 60
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size * 3 // 4)
    with pytest.raises(vaezoo.MediaError):
        read(tmp_path / name)


def linear_srgb():
    """The profile of sRGB with a gamma of 1. Its description still says sRGB."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    start = profile.index(b"para")
    profile[start + 8 : start + 16] = struct.pack(">HHi", 0, 0, 1 << 16)
    return bytes(profile)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_profile_is_applied_whatever_its_name(mode, tmp_path):
    Image.new("RGB", (8, 8), (55, 55, 55)).quantize().convert(mode).save(tmp_path / "a.png", icc_profile=linear_srgb())
    close(read(tmp_path / "a.png"), torch.full((3, 8, 8), 128 / 127.5 - 1), 1.1 / 127.5)


def test_damaged_or_large_metadata_is_no_obstacle(tmp_path):
    # Two tags: the orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHHIHHHHI4sI", 2, 0x112, 3, 1, 6, 0, 0x11A, 2, 4, b"abc\0", 0)
    photo().save(tmp_path / "plain.jpg")
    photo().save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    close(read(tmp_path / "a.jpg"), read(tmp_path / "plain.jpg").rot90(-1, (1, 2)))
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    photo().save(tmp_path / "a.png", pnginfo=text)
    before = (PngImagePlugin.MAX_TEXT_CHUNK, Image.MAX_IMAGE_PIXELS)
    close(read(tmp_path / "a.png"), values([np.array(photo())])[:, 0])
    assert before == (PngImagePlugin.MAX_TEXT_CHUNK, Image.MAX_IMAGE_PIXELS)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_a_clip(name, tmp_path):
    first, *rest = map(Image.fromarray, greys(4))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[100, 200, 100, 100], lossless=True)
    assert numbers(read(tmp_path / name)) == [0, 1, 2, 3]
    assert numbers(read(tmp_path / name, fps=10, frames=4)) == [0, 1, 1, 2]


def test_a_phones_second_picture_is_no_animation(tmp_path):
    photo().save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[photo(shift=9)])
    assert read(tmp_path / "a.jpg").shape == (3, 32, 48)


def test_only_the_listed_formats_are_opened(tmp_path):
    photo().save(content := io.BytesIO(), "EPS")
    (tmp_path / "a.jpg").write_bytes(content.getvalue())
    with pytest.raises(vaezoo.MediaError, match="cannot identify"):
        read(tmp_path / "a.jpg")
    write_video(tmp_path / "a.mp4", pan(2))
    with pytest.raises(vaezoo.MediaError, match="limit of 100"):
        read(tmp_path / "a.mp4", max_pixels=100)


def flat(colour, height=32, width=32, frames=2):
    return [np.full((height, width, 3), colour, np.uint8)] * frames


def colour_of(clip):
    return ((clip[:, 0].mean((1, 2)) + 1) * 127.5).tolist()


@pytest.mark.parametrize("colour", [(128, 128, 128), (220, 180, 150), (200, 30, 60)], ids=str)
def test_hlg_is_brought_to_bt709(colour, tmp_path):
    """The clip is made by the formulas of BT.2100, with white at 203 of 1,000 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    luma, shown = np.array([0.2627, 0.678, 0.0593]), to_bt2020 @ (np.array(colour) / 255) ** 2.4 * 0.203
    scene = shown * (luma @ shown) ** (1 / 1.2 - 1)
    signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(abs(12 * scene - 0.284669)) + 0.559911)
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = 32, 32, "yuv420p10le"
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc, context.color_range = 9, 9, 18, 1
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), signal * 65535, np.uint16), "rgb48le")
        container.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)))
        container.mux(stream.encode())
    # FFmpeg maps the gamut perceptually, which moves a saturated colour by up to 12. Unconverted, red is 45 off.
    assert colour_of(read(tmp_path / "a.mov")) == pytest.approx(colour, abs=12 if colour[1] == 30 else 4)


def test_an_untagged_clip_is_read_as_ffmpeg_wrote_it_at_any_size(tmp_path):
    encode_video(tmp_path / "a.mp4", flat((200, 30, 60), 720, 1280), "libx264", "yuv420p")
    assert colour_of(read(tmp_path / "a.mp4")) == pytest.approx((200, 30, 60), abs=3)


def test_pixels_are_made_square(tmp_path):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    encode_video(tmp_path / "a.mp4", flat(99), "libx264", "yuv420p", prepare=anamorphic)
    assert read(tmp_path / "a.mp4").shape == (3, 2, 32, 48)


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (14, "ICtCp")])
def test_a_matrix_that_ffmpeg_lacks_is_named(matrix, name, tmp_path):
    encode_video(
        tmp_path / "a.mp4",
        flat(99),
        "libx264",
        "yuv420p",
        prepare=lambda s: setattr(s.codec_context, "colorspace", matrix),
    )
    with pytest.raises(vaezoo.MediaError, match=name):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize(("name", "fps"), [("a.gif", 30), ("a.gif", 50), ("a.gif", 16), ("a.webp", 60), ("a.png", 24)])
def test_an_animation_keeps_its_rate(name, fps, tmp_path):
    write(tmp_path / name, values(greys(30)), fps=fps)
    assert Clip(tmp_path / name, 1 << 20, None).rate() == pytest.approx(fps, rel=0.005)
    assert numbers(read(tmp_path / name, fps=fps)) == list(range(30))


def test_delays_that_browsers_ignore_are_neither_written_nor_taken_literally(tmp_path):
    with pytest.raises(vaezoo.UsageError, match="up to 50 frames"):
        write(tmp_path / "a.gif", values(greys(3)), fps=60)
    first, *rest = map(Image.fromarray, greys(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=10)
    assert numbers(read(tmp_path / "a.gif", fps=10)) == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_odd_sides_are_written_as_browsers_play_them(name, tmp_path):
    write(tmp_path / name, clip := values(pan(3, 65, 63)))
    with av.open(str(tmp_path / name)) as container:
        assert container.streams.video[0].pix_fmt == "yuv420p"
    assert (read(tmp_path / name) - clip).abs().mean() < 0.04


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.mp4", "libx264"), ("a.mpg", "mpeg1video"), ("a.avi", "mpeg4")]
)
def test_a_crop_in_time_lies_within_the_picture(name, codec, tmp_path):
    """The sound is twice as long, and there is one keyframe."""
    with av.open(str(tmp_path / name), "w") as container:
        stream, sound = (
            container.add_stream(
                codec, 25, {"g": "999", "b": "2M", "sc_threshold": "999999" if "mpeg" in codec else "0"}
            ),
            container.add_stream("mp2", 44100, layout="mono"),
        )
        stream.height = stream.width = 32
        for pixels in greys(25):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 88200), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 44100, 0
        container.mux([*stream.encode(), *sound.encode(silence), *sound.encode()])
    for position, first in ((0, 0), (0.5, 10), (0.999, 20)):
        assert numbers(_crops.read(tmp_path / name, 3, 5, position)) == list(range(first, first + 5))
