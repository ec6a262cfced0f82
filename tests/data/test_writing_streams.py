"""`write` with pieces and open files, bytes from the decoder, and progress."""

import contextlib
import io
import os
import socket
import threading
import weakref

import av
import pytest
import torch

import vaezoo
import vaezoo.diffusers
from tests.zoo import close, every_family, latents, least, noise, oracle, small, smallest
from vaezoo.data import read, write

pytestmark = pytest.mark.usefixtures("no_grad")
CLIP = torch.linspace(-0.9, 0.9, 12).view(1, 12, 1, 1).expand(3, 12, 32, 48)


class Pipe(io.RawIOBase):
    """Cannot seek, and takes only a part of what it is given."""

    def __init__(self):
        self.received = b""

    def write(self, data):
        self.received += data[:300]
        return len(data[:300])


def frames_in(content):
    with av.open(io.BytesIO(content)) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.webm", "a.gif", *["b:c.mp4"] * (os.name != "nt")])
def test_pieces_of_floats_or_bytes_give_the_file_of_the_whole_clip(name, tmp_path):
    as_bytes = ((CLIP + 1) * 127.5).round().byte()
    write(tmp_path / name, CLIP)
    expected = read(tmp_path / name)
    close(expected, CLIP, 0.03)
    for pieces in (CLIP.split([1, 0, 4, 7], 1), iter(as_bytes[None].split(5, 2)), as_bytes):
        write(tmp_path / name, pieces)
        assert torch.equal(read(tmp_path / name), expected)


def test_a_file_has_its_index_at_the_front(tmp_path):
    write(tmp_path / "a.mp4", CLIP)
    write(memory := io.BytesIO(), CLIP, format="mp4")
    for content in ((tmp_path / "a.mp4").read_bytes(), memory.getvalue()):
        assert content.index(b"moov") < content.index(b"mdat")
        assert frames_in(content) == 12


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_pipe_gets_frames_that_play_while_the_rest_is_made(kind):
    pipe, early = Pipe(), []

    def pieces():
        yield from CLIP.split(2, 1)
        early.append(pipe.received)

    write(pipe, pieces(), format=kind)
    assert frames_in(early[0]) >= 6
    assert frames_in(pipe.received) == 12


def test_a_reader_that_hangs_up_stops_the_stream():
    ours, theirs = socket.socketpair()
    theirs.close()
    pieces = iter(CLIP.split(1, 1))
    with ours, ours.makefile("wb", 0) as file, pytest.raises(vaezoo.VaezooError, match="reader has hung up"):
        write(file, pieces, format="mp4")
    assert list(pieces)


def failing():
    yield CLIP
    raise FileNotFoundError("the caller's own")


@pytest.mark.parametrize(
    ("pieces", "error", "words"),
    [
        (lambda: [], vaezoo.ShapeError, "stream is empty"),
        (lambda: [CLIP, CLIP[..., :16]], vaezoo.ShapeError, "Piece 2 has 3 channels and the size 32x16"),
        (lambda: [CLIP.expand(2, -1, -1, -1, -1)], vaezoo.ShapeError, "piece 1 is"),
        (lambda: [CLIP, CLIP * torch.nan], vaezoo.MediaError, "not finite"),
        (lambda: [CLIP.long()], TypeError, "floats or of uint8"),
        (failing, FileNotFoundError, "the caller's own"),
    ],
)
def test_a_bad_stream_names_its_cause_and_leaves_the_old_file(pieces, error, words, tmp_path):
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises(error, match=words):
        write(tmp_path / "a.mp4", pieces())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_open_file_needs_a_format_unless_its_name_has_one(tmp_path):
    with pytest.raises(vaezoo.UsageError, match='format="mp4"'):
        write(io.BytesIO(), CLIP)
    with open(tmp_path / "a.png", "wb") as file:
        write(file, CLIP[:, 0])
    close(read(tmp_path / "a.png"), CLIP[:, 0], 0.005)


def test_writing_a_stream_holds_only_its_latest_pieces(tmp_path):
    vae, given = least("wan"), []
    z = latents(vae, 20, batch=1, latent=(8, 8))

    def pieces():
        for piece in vae.decode_stream(z):
            assert sum(reference() is not None for reference in given) <= 2
            given.append(weakref.ref(piece.untyped_storage()))
            yield piece

    write(tmp_path / "a.mp4", pieces())
    assert read(tmp_path / "a.mp4").shape == vae.pixel_shape(z.shape)[1:]


@every_family
def test_bytes_are_rounded_as_write_rounds(kind):
    vae = small(kind)
    z = latents(vae, 3)
    for backend in ("cpu", "torch"):
        with vaezoo.backend(backend):
            for decode in (vae.decode, lambda z, **how: torch.cat(list(vae.decode_stream(z, **how)), 2 * vae.causal)):
                expected = ((decode(z).clamp(-1, 1) + 1) * 127.5).round().byte()
                assert torch.equal(decode(z, output_dtype=torch.uint8), expected)


@contextlib.contextmanager
def watched():
    shares = []
    with vaezoo.progress(lambda done, total: shares.append(done / total)):
        yield shares
    assert shares == sorted(set(shares))
    assert shares[0] < shares[-1] == 1


def test_progress_rises_by_chunk_by_band_by_window_and_by_tile():
    video, image, windowed = least("wan"), least("kl"), least("hunyuan")
    z = latents(image, batch=1, latent=(64, 16))
    with vaezoo.backend("torch"), watched() as shares:
        video.decode(latents(video, 9))
    assert len(shares) == 9
    with watched():
        image.decode(z, max_memory=smallest(image, "decode", z.shape))
    with watched():
        list(video.decode_stream(latents(video, 3)))
    with watched():
        windowed.decode(latents(windowed, 9), window=(8, 4))
    swapped = vaezoo.diffusers.swap(oracle(video))
    swapped.enable_slicing()
    swapped.enable_tiling(16, 16, 8, 8)
    with watched():
        swapped.decode(latents(video, 2, latent=(6, 6)))


def test_what_the_callback_raises_cancels_the_call_and_other_threads_go_on():
    class Cancelled(BaseException):
        pass

    def cancel(done, total):
        raise Cancelled

    vae, others = least("wan"), []
    z = latents(vae, 5)
    expected = vae.decode(z)
    with vaezoo.progress(cancel):
        with pytest.raises(Cancelled):
            vae.decode(z)
        (thread := threading.Thread(target=lambda: others.append(vae.decode(z)))).start()
        thread.join()
    assert not torch.is_grad_enabled()
    close(others[0].detach(), expected)
    assert torch.equal(vae.decode(z), expected)


def test_packed_latents_are_unpacked_by_the_size_of_their_pixels():
    from diffusers import FluxPipeline, LTXPipeline

    video, image = small("ltx"), small("kl")
    z, u = latents(video, 3), latents(image)
    packed = LTXPipeline._pack_latents(z)
    assert torch.equal(video.denormalize(packed, size=video.pixel_shape(z.shape)[2:]), video.denormalize(z))
    tokens = FluxPipeline._pack_latents(u, *u.shape)
    assert torch.equal(image.denormalize(tokens, size=image.pixel_shape(u.shape)[2:]), image.denormalize(u))
    with pytest.raises(vaezoo.ShapeError, match=r"size=\(frames, height, width\)"):
        video.denormalize(packed)
    with pytest.raises(vaezoo.ShapeError, match="do not fit that size"):
        video.denormalize(packed, size=(9, 64, 64))


@pytest.mark.parametrize("kind", ["png", "gif", "mp4"])
def test_a_file_that_takes_only_a_part_of_each_write_gets_every_byte(kind):
    class Seekable(Pipe):
        def seekable(self):
            return True

    write(whole := io.BytesIO(), CLIP, format=kind)
    write(slow := Seekable(), CLIP, format=kind)
    assert slow.received == whole.getvalue()


@contextlib.contextmanager
def reading(open_source):
    """Yields a list, which afterwards has all that a thread has read."""
    received = []

    def read_all():
        with open_source() as source:
            received.append(source.read())

    (thread := threading.Thread(target=read_all, daemon=True)).start()
    yield received
    thread.join(30)


@pytest.mark.parametrize("timeout", [5, 0])
@pytest.mark.skipif(os.name == "nt", reason="On Windows, a socket's file has no descriptor to wait on.")
def test_an_unbuffered_socket_gets_a_large_picture_whole(timeout):
    picture, (ours, theirs) = noise(3, 512, 512), socket.socketpair()
    ours.settimeout(timeout)
    with theirs, reading(lambda: theirs.makefile("rb")) as received, ours, ours.makefile("wb", 0) as file:
        write(file, picture, format="bmp")
    assert len(received[0]) == 54 + picture.numel()


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="There are no named pipes here.")
def test_a_named_pipe_is_written_to_and_stays(name, tmp_path):
    os.mkfifo(path := tmp_path / name)
    with reading(lambda: open(path, "rb")) as received:
        write(path, CLIP)
    assert frames_in(received[0]) == 12
    assert path.is_fifo()


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest.mp4").symlink_to("first.mp4")
    write(tmp_path / "latest.mp4", CLIP)
    assert (tmp_path / "latest.mp4").is_symlink()
    assert frames_in((tmp_path / "first.mp4").read_bytes()) == 12


def test_a_pipe_that_calls_itself_seekable_gets_frames_at_once():
    sent = []

    class AsOnWindows(io.FileIO):
        def seekable(self):
            return True

        def write(self, data):
            sent.append(len(data))
            return super().write(data)

    def pieces():
        yield from CLIP.split(2, 1)
        assert sent

    source, sink = os.pipe()
    with reading(lambda: open(source, "rb")) as received, AsOnWindows(sink, "w") as file:
        write(file, pieces(), format="mp4")
    assert frames_in(received[0]) == 12


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.avif"])
@pytest.mark.parametrize("first_alpha", [-1, 1])
def test_a_moving_square_leaves_no_trail(name, first_alpha, tmp_path):
    clip = torch.full((4, 5, 16, 64), -1.0)
    clip[3, 0] = first_alpha
    for frame in range(5):
        clip[(0, 3), frame, 4:12, 12 * frame : 12 * frame + 8] = 1
    write(tmp_path / name, clip)
    assert torch.equal(read(tmp_path / name, channels=4)[3] > 0, clip[3] > 0)
    if name == "a.gif":
        with av.open(str(tmp_path / name)) as container:
            alpha = [torch.from_numpy(frame.to_ndarray(format="rgba"))[..., 3] for frame in container.decode(video=0)]
        assert torch.equal(torch.stack(alpha) > 0, clip[3] > 0)


@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
def test_a_write_removes_what_a_killed_one_left_in_its_folder(name, tmp_path):
    old, running = (tmp_path / f".vaezoo-{number}.partial" for number in range(2))
    old.touch()
    running.touch()
    os.utime(old, (0, 0))
    write(tmp_path / name, CLIP)
    assert set(tmp_path.iterdir()) == {running, tmp_path / name}


@pytest.mark.parametrize("broken", ["latents", "weights"])
def test_pixels_that_are_not_finite_do_not_become_bytes(broken):
    vae, windowed = least("wan"), least("hunyuan")
    for model, decode in (
        (vae, vae.decode),
        (vae, lambda z, **options: list(vae.decode_stream(z, **options))),
        (vae, lambda z, **options: vae.decode_step(z, {}, **options)),
        (windowed, lambda z, **options: windowed.decode(z, window=(8, 4), **options)),
    ):
        z = latents(model, 3, latent=(2, 2))
        (z[1, 0, 2] if broken == "latents" else list(model.decoder.parameters())[-1][:1]).fill_(torch.nan)
        with pytest.raises(vaezoo.PrecisionError, match=broken):
            decode(z, output_dtype=torch.uint8)
