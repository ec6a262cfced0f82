"""The laws of the functional cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

import vaezoo
from tests.zoo import close, every_causal, every_model, latents, pixels, small

pytestmark = pytest.mark.usefixtures("no_grad")
every_wan = pytest.mark.parametrize("kind", ["wan", "wan22"])


def stream(step, x, sizes, cache=None):
    cache, outputs = cache or {}, []
    for chunk in x.split(sizes, 2):
        y, cache = step(chunk, cache)
        outputs.append(getattr(y, "logvar", y))
    return torch.cat(outputs, 2), cache


@every_wan
@given(sizes=st.lists(st.integers(0, 3), min_size=1, max_size=4), recording=st.booleans())
def test_a_wan_decoding_equals_the_whole_clip_however_it_is_cut(kind, sizes, recording):
    vae = small(kind)
    sizes = [*sizes, 1]
    z = latents(vae, sum(sizes), latent=(2, 3))
    with torch.set_grad_enabled(recording):
        close(stream(vae.decode_step, z, sizes)[0], vae.decode(z))


@every_wan
@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=4), recording=st.booleans())
def test_a_wan_encoding_equals_the_whole_clip_however_it_is_cut(kind, sizes, recording):
    vae = small(kind)
    sizes = [*sizes, 4 - (sum(sizes) - 1) % 4]
    x = pixels(vae, sum(sizes), latent=(2, 3))
    with torch.set_grad_enabled(recording):
        close(stream(vae.encode_step, x, sizes)[0], vae.encode(x).logvar)


@given(first=st.integers(2, 5), later=st.lists(st.sampled_from([2, 4]), max_size=2))
def test_a_cogvideox_stream_equals_its_schedule(first, later):
    vae, sizes = small("cogvideox"), [first, *later]
    z = latents(vae, sum(sizes), latent=(2, 3))
    close(stream(vae.decode_step, z, sizes)[0], vae.decode(z))
    sizes = [first // 2 * 8 + 1, *(4 * n for n in later)]
    x = pixels(vae, sum(sizes), latent=(2, 3))
    close(stream(vae.encode_step, x, sizes)[0], vae.encode(x).logvar)


@pytest.mark.parametrize("sizes", [[3, 1], [1, 2], [3, 3]])
def test_a_cogvideox_stream_off_its_schedule_is_refused(sizes):
    vae = small("cogvideox")
    with pytest.raises(vaezoo.ShapeError, match="depends on its chunks"):
        stream(vae.decode_step, latents(vae, sum(sizes)), sizes)


@every_causal
@pytest.mark.parametrize("recording", [False, True])
def test_a_cache_is_never_changed_and_can_be_replayed_and_saved(kind, recording):
    vae = small(kind)
    z = latents(vae, 7)
    with torch.set_grad_enabled(recording):
        start = {}
        _, cache = vae.decode_step(z[:, :, :3], start)
        before = {key: tensor.detach().clone() for key, tensor in cache.items()}
        y, after = vae.decode_step(z[:, :, 3:], cache)
        assert start == {}
        torch.testing.assert_close(cache, before, rtol=0, atol=0)
        assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in cache.items()}
        assert torch.equal(vae.decode_step(z[:, :, 3:], load(save(cache)))[0], y)
    for key, tensor in after.items():
        assert isinstance(vae.get_submodule(key), torch.nn.Conv3d)
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@every_causal
def test_two_streams_take_turns_on_one_model(kind):
    vae = small(kind)
    clips, caches, outputs = [latents(vae, 7, seed=n) for n in (1, 2)], [{}, {}], [[], []]
    for frames, i in itertools.product([slice(3), slice(3, 5), slice(5, 7)], (0, 1)):
        y, caches[i] = vae.decode_step(clips[i][:, :, frames], caches[i])
        outputs[i].append(y)
    for z, parts in zip(clips, outputs):
        close(torch.cat(parts, 2), vae.decode(z))


@every_model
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
    z = latents(vae)
    size = [n - 1 for n in vae.pixel_shape(z.shape)[2:]]
    with torch.set_grad_enabled(recording):
        parts = list(vae.decode_stream(z, size=size))
    assert (len(parts) > 1) == vae.causal
    close(torch.cat(parts, 2), vae.decode(z, size=size))


@every_causal
def test_a_wrong_cache_is_named(kind):
    vae = small(kind)
    z = latents(vae, 2)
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
