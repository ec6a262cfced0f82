"""The laws of the functional cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

import vaezoo
from tests.entries import ENTRIES
from tests.zoo import close, every_causal, every_model, latents, lengthened, noise, on, pixels, settled, small

pytestmark = pytest.mark.usefixtures("no_grad")
freely_cut = on(*(kind for kind, entry in ENTRIES.items() if entry.steps == "any"))


def stream(step, x, sizes, **options):
    cache, outputs = {}, []
    for i, chunk in enumerate(x.split(sizes, 2)):
        y, cache = step(chunk, cache, last=i == len(sizes) - 1, **options)
        outputs.append(getattr(y, "mean", y) if isinstance(y, tuple) else y)
    assert cache == {}
    return torch.cat(outputs, 2), cache


@freely_cut
@given(sizes=st.lists(st.integers(0, 5), min_size=1, max_size=4), recording=st.booleans())
def test_a_decoding_equals_the_whole_clip_however_it_is_cut(kind, sizes, recording):
    vae = small(kind)
    sizes = [1, *sizes][::-1] if recording else [1, *sizes]
    z = latents(vae, sum(sizes), latent=(2, 3))
    with torch.set_grad_enabled(recording):
        close(stream(vae.decode_step, z, sizes)[0], vae.decode(z))


@freely_cut
@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=4), recording=st.booleans())
def test_an_encoding_equals_the_whole_clip_however_it_is_cut_and_the_end_is_padded(kind, sizes, recording):
    vae = small(kind)
    sizes = [1, *sizes][::-1] if recording else [1, *sizes]
    x = pixels(vae, sum(sizes), latent=(2, 3))[:, :, : sum(sizes)]
    with torch.set_grad_enabled(recording):
        streamed = stream(vae.encode_step, x, sizes)[0]
        expected = vae.encode(x, pad=True).mean
    close(streamed, expected)


@pytest.mark.parametrize(("name", "delay"), [("ltx-video-0.9.5-vae", 173), ("ltx-2-vae", 173)])
@pytest.mark.quick_cases("ltx-2-vae")
def test_ltx_holds_frames_back_until_the_last_step(name, delay):
    vae, z = vaezoo.create(name, device="meta"), torch.empty(1, 128, 24, 2, 2, device="meta")
    y, cache = vae.decode_step(z, {})
    assert y.shape[2] == 8 * 24 - 7 - delay
    assert vae.decode_step(z[:, :, :0], cache, last=True)[0].shape[2] == delay


def test_ltx_keeps_its_noise_and_timesteps_through_steps_bands_and_slices():
    vae = small("ltx", decoder_inject_noise=(True,) * 3)
    z, timesteps = latents(vae, 9), [0.0, 0.4]

    def options(seed=1):
        return {"timestep": timesteps, "generator": torch.Generator().manual_seed(seed)}

    whole = vae.decode(z, **options())
    close(stream(vae.decode_step, z, [2, 7], **options())[0], whole)
    close(vae.decode(z, max_memory="2MiB", **options()), whole)
    assert (vae.decode(z, **options(2)) - whole).abs().max() > 1e-3
    assert (vae.decode(z, **options() | {"timestep": 0.0}) - whole).flatten(1).abs().amax(1).gt(1e-3).tolist() == [
        False,
        True,
    ]
    with pytest.raises(vaezoo.ShapeError, match="3 timesteps for a batch of 2"):
        vae.decode(z, timestep=[0, 0, 0])
    with pytest.raises(vaezoo.UsageError, match="takes no timestep"):
        small("wan").decode(latents(small("wan")), timestep=0.05)


@given(
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    window=st.sampled_from([(8, 4), (16, 12), (12, 4), (4, 4)]),
)
def test_hunyuan_streams_by_windows_however_it_is_cut(sizes, window):
    vae, sizes = small("hunyuan"), [1, *sizes]
    z, x = latents(vae, sum(sizes), batch=1, latent=(2, 2)), pixels(vae, 3 * sum(sizes), batch=1, latent=(2, 2))
    whole = vae.decode(z, window=window)
    close(stream(vae.decode_step, z, sizes, window=window)[0], whole)
    close(torch.cat(list(vae.decode_stream(z, window=window)), 2), whole)
    close(
        stream(vae.encode_step, x, [3 * n for n in sizes], window=window)[0],
        vae.encode(x, pad=True, window=window).mean,
    )


def test_windows_are_checked_and_steps_without_them_say_so():
    vae = small("hunyuan")
    z = latents(vae)
    with pytest.raises(vaezoo.UsageError, match="streams by windows only"):
        vae.decode_step(z, {})
    for window in ((8, 12), (16, 10), 16):
        with pytest.raises(vaezoo.UsageError, match="two multiples of 4"):
            vae.decode(z, window=window)
    with pytest.raises(vaezoo.UsageError, match="same window"):
        vae.decode_step(z, vae.decode_step(z, {}, window=(16, 12))[1], window=(8, 4))
    with pytest.raises(vaezoo.UsageError, match="window= is for HunyuanVideo 1"):
        small("wan").decode(latents(small("wan")), window=(16, 12))


@every_causal
def test_decode_stream_takes_chunks_as_they_come(kind):
    vae, taken = small(kind), []
    z = latents(vae, settled(vae, 3) // 2 * 2 + 5, latent=(2, 2))
    chunks = z.split([3] + [2] * (z.shape[2] // 2 - 1), 2)
    pieces = vae.decode_stream((taken.append(0) or chunk for chunk in chunks), size=(20, 7, 5))
    first = next(pieces)
    assert len(taken) < len(chunks)
    close(torch.cat([first, *pieces], 2), vae.decode(z, size=(20, 7, 5)))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("options", [{}, {"max_memory": "4MiB"}])
def test_a_stream_keeps_the_mode_in_which_it_was_made(mode, options):
    vae = small("wan")
    vae.decoder.conv_in.register_forward_hook(lambda *_: None)
    z = latents(vae, 3)
    with mode():
        pieces = vae.decode_stream(z, **options)
        first = next(pieces)
    with torch.set_grad_enabled(mode is not torch.enable_grad):
        rest = list(pieces)
    assert {y.requires_grad for y in (first, *rest)} == {mode is torch.enable_grad}
    close(torch.cat([first, *rest], 2), vae.decode(z))


@given(first=st.integers(2, 5), later=st.lists(st.sampled_from([2, 4]), max_size=2))
@pytest.mark.slow
def test_a_cogvideox_stream_equals_its_schedule(first, later):
    vae, sizes = small("cogvideox"), [first, *later]
    z = latents(vae, sum(sizes), latent=(2, 3))
    close(stream(vae.decode_step, z, sizes)[0], vae.decode(z))
    sizes = [first // 2 * 8 + 1, *(4 * n for n in later)]
    x = pixels(vae, sum(sizes), latent=(2, 3))
    close(stream(vae.encode_step, x, sizes)[0], vae.encode(x).mean)


@pytest.mark.parametrize("sizes", [[3, 1], [1, 2], [3, 3]])
def test_a_cogvideox_stream_off_its_schedule_is_refused(sizes):
    vae = small("cogvideox")
    with pytest.raises(vaezoo.ShapeError, match="depends on its chunks"):
        stream(vae.decode_step, latents(vae, sum(sizes)), sizes)


@every_causal
@pytest.mark.parametrize("recording", [False, True])
def test_a_cache_is_never_changed_and_can_be_replayed_and_saved(kind, recording):
    vae = small(kind)
    step = lengthened(vae, 4, first=False)
    z = latents(vae, settled(vae) + step)
    with torch.set_grad_enabled(recording):
        start = {}
        _, cache = vae.decode_step(z[:, :, :-step], start)
        before = {key: tensor.detach().clone() for key, tensor in cache.items()}
        y, after = vae.decode_step(z[:, :, -step:], cache)
        assert start == {}
        torch.testing.assert_close(cache, before, rtol=0, atol=0)
        grown = {key for key in cache if after[key].nbytes != cache[key].nbytes}
        assert grown == {key for key in cache if key.endswith((".to_k", ".to_v"))}
        assert torch.equal(vae.decode_step(z[:, :, -step:], load(save(cache)))[0], y)
    for key, tensor in after.items():
        assert (
            key.endswith((".shortcut", ".position", ".waiting", ".latents", ".overlap"))
            or vae.get_submodule(key) is not None
        )
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@every_causal
def test_two_streams_take_turns_on_one_model(kind):
    vae = small(kind)
    clips, caches, outputs = [latents(vae, 7, seed=n) for n in (1, 2)], [{}, {}], [[], []]
    for frames, i in itertools.product([slice(3), slice(3, 5), slice(5, 7)], (0, 1)):
        y, caches[i] = vae.decode_step(clips[i][:, :, frames], caches[i], last=frames.stop == 7)
        outputs[i].append(y)
    for z, parts in zip(clips, outputs):
        close(torch.cat(parts, 2), vae.decode(z))


@every_model
@pytest.mark.quick_cases("kl")
def test_four_threads_share_a_model_and_leave_nothing_on_it(kind):
    vae = small(kind)
    state = [dict(vars(module)) for module in vae.modules()]
    inputs = [latents(vae, seed=n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(vae.decode), inputs))
    for z, y in zip(inputs, results):
        close(y, vae.decode(z))
    vae(pixels(vae))
    assert [vars(module) for module in vae.modules()] == state


@every_model
@pytest.mark.parametrize("recording", [False, True])
def test_decode_stream_yields_the_decoding(kind, recording):
    vae = small(kind)
    z = latents(vae, lengthened(vae, 5))
    size = [max(n - 1, 1) for n in vae.pixel_shape(z.shape)[2:]]
    with torch.set_grad_enabled(recording):
        parts = list(vae.decode_stream(z, size=size))
    assert (len(parts) > 1) == (vae.causal and kind != "hunyuan")
    close(torch.cat(parts, 2), vae.decode(z, size=size))


@every_causal
def test_a_wrong_cache_is_named(kind):
    vae = small(kind)
    z = latents(vae, lengthened(vae, 2))
    _, cache = vae.decode_step(z, {})
    with pytest.raises(vaezoo.ShapeError, match="batch 2 and size 4x6"):
        vae.decode_step(z[:1], cache)
    with pytest.raises(vaezoo.UsageError, match="does not come from encode_step"):
        vae.encode_step(pixels(vae, 8), cache)
    with pytest.raises(vaezoo.UsageError, match="lacks entries"):
        vae.decode_step(z, dict(list(cache.items())[:-1]))
    with pytest.raises(vaezoo.UsageError, match=r"Start a stream with \{\}"):
        vae.decode_step(z, None)


def test_an_image_model_has_no_steps():
    vae = small("kl")
    with pytest.raises(vaezoo.UsageError, match="image model"):
        vae.decode_step(latents(vae), {})


@pytest.mark.filterwarnings("ignore:With trained weights")
@pytest.mark.parametrize(
    ("name", "lengths"),
    [("taew2.1", (2, 4, 5, 8)), ("taecvx", (1, 4, 6, 8, 12)), ("taeltx2", (7, 8)), ("taeh3", (4, 17))],
)
@pytest.mark.quick_cases("taew")
def test_a_previews_last_step_pads_as_encode_does(name, lengths, no_grad):
    vae = vaezoo.create(name, encoder_width=4, decoder_widths=(4,) * 4).eval()
    for frames in lengths:
        x = noise(1, 3, frames, vae.spatial_factor, vae.spatial_factor)
        expected = vae.encode(x, pad=True).mean
        for sizes in ([frames], [frames, 0], [frames - 1, 0, 1]):
            cache, parts = {}, []
            for number, part in enumerate(x.split(sizes, 2), 1):
                posterior, cache = vae.encode_step(part, cache, last=number == len(sizes))
                parts.append(posterior.mean)
            close(torch.cat(parts, 2), expected)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_the_callers_cache_is_contiguous_whatever_the_backends_layout(backend):
    vae = small("wan").to("meta")
    with vaezoo.backend(backend):
        cache = vae.decode_step(latents(vae, 2).to("meta"), {})[1]
    assert all(entry.is_contiguous() for entry in cache.values())
