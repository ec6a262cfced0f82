"""Wan's list of slots, in a swapped host and in the diffusers swap-in."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vaezoo
import vaezoo.diffusers
from tests.hosts.laws import Host, through_vaezoo
from tests.hosts.small_hosts import Wan, new_slots, stream
from tests.zoo import close, gradients, latents, least, loss_of, noise, oracle, pixels, same_gradients, small
from vaezoo._measure import peak_memory


@functools.cache
def swapped_once():
    return [obj.model for obj in Host(Wan, ()).pair()]


@pytest.fixture(params=["host", "swap-in"])
def models(request):
    """A stock model, and one that computes through vaezoo on a copy of its weights."""
    if request.param == "host":
        return copy.deepcopy(swapped_once())
    stock = oracle(small("wan", z_dim=4, latents_mean=[0.0] * 4, latents_std=[1.0] * 4))
    return stock, vaezoo.diffusers.swap(copy.deepcopy(stock))


@pytest.fixture
def hosts():
    return copy.deepcopy(swapped_once())


def frames(count=4, seed=1, side=2):
    return noise(1, 4, count, side, side + 1, seed=seed).split(1, 2)


@pytest.mark.quick_cases("host")
def test_a_shallow_copy_of_the_list_forks_the_stream(models, no_grad):
    stock, ours = models
    slots, start = new_slots(), frames(3)
    stream(ours.decoder, start, slots)
    forks = [list(slots), [dict(slots[0]), *slots[1:]], slots]
    for seed, fork in enumerate(forks):
        rest = frames(2, seed=seed + 5)
        close(stream(ours.decoder, rest, fork), stream(stock.decoder, (*start, *rest))[:, :, -8:], 1e-4)


@pytest.mark.parametrize("steps_in_one", [1, 2])
@pytest.mark.parametrize("list_is_made_inside", [False, True])
@pytest.mark.quick_cases("host-False-2|swap-in-False-1")
def test_a_callers_checkpoint_gives_the_right_gradients_and_leaves_the_list_alone(
    models, steps_in_one, list_is_made_inside
):
    stock, ours = models
    chunks, slots = frames(), new_slots()
    loss_of(stream(stock.decoder, chunks)).backward()
    if list_is_made_inside:
        y = checkpoint(lambda: stream(ours.decoder, chunks), use_reentrant=False)
    else:
        groups = [chunks[start : start + steps_in_one] for start in range(0, 4, steps_in_one)]
        y = torch.cat([checkpoint(stream, ours.decoder, group, slots, use_reentrant=False) for group in groups], 2)
    last = slots[0]
    loss_of(y).backward()
    assert slots[0] is last
    same_gradients(gradients(ours), gradients(stock), 1e-3)


def test_a_reentrant_checkpoint_works_around_a_stream_and_is_refused_around_a_step(hosts):
    stock, ours = hosts
    z, slots = noise(1, 4, 3, 2, 2).requires_grad_(), new_slots()
    loss_of(stock.decode(z)).backward()
    loss_of(checkpoint(ours.decode, z, use_reentrant=True)).backward()
    same_gradients(gradients(ours), gradients(stock), 1e-3)
    steps = [checkpoint(lambda x: stream(ours.decoder, [x], slots), x, use_reentrant=True) for x in z.split(1, 2)]
    with pytest.raises(vaezoo.UsageError, match="use_reentrant=False"):
        loss_of(torch.cat(steps, 2)).backward()


@pytest.mark.quick_cases("swap-in")
def test_the_encoder_refuses_a_part_of_a_latent_frame_and_the_stream_goes_on(models, no_grad):
    stock, ours = models
    x, slots = noise(1, 3, 13, 16, 16), new_slots()
    first = stream(ours.encoder, [x[:, :, :1]], slots)
    with pytest.raises(vaezoo.ShapeError, match="4 at a time, but it got 3"):
        stream(ours.encoder, [x[:, :, 1:4]], slots)
    rest = stream(ours.encoder, [x[:, :, 1:5], x[:, :, 5:]], slots)
    close(torch.cat([first, rest], 2), stream(stock.encoder, x.split([1, 4, 4, 4], 2)), 1e-4)


def test_a_step_writes_over_a_cache_that_nobody_else_holds(hosts, no_grad):
    ours, chunks, slots = hosts[1], frames(5, side=8), new_slots()
    with vaezoo.backend("torch"):
        stream(ours.decoder, chunks[:3], slots)
        cache_bytes, fork = sum(entry.nbytes for entry in slots[0].values()), list(slots)
        shared, expected = peak_memory(lambda: stream(ours.decoder, chunks[3:4], fork))
        alone, y = peak_memory(lambda: stream(ours.decoder, chunks[3:4], slots))
    assert torch.equal(y, expected)
    assert alone < shared - cache_bytes / 2


def test_after_a_wrong_size_the_stream_goes_on_and_after_a_failed_step_it_says_so(hosts, no_grad):
    stock, ours = hosts
    chunks, slots = frames(), new_slots()
    stream(ours.decoder, chunks[:2], slots)
    with pytest.raises(vaezoo.ShapeError, match="size 2x3"):
        stream(ours.decoder, frames(1, side=4), slots)
    close(stream(ours.decoder, chunks[2:], slots), stream(stock.decoder, chunks)[:, :, -8:], 1e-4)
    with pytest.raises(ZeroDivisionError), vaezoo.progress(lambda *_: 1 / 0):
        stream(ours.decoder, chunks[:1], slots)
    with pytest.raises(vaezoo.UsageError, match="its last step failed"):
        stream(ours.decoder, chunks[:1], slots)


def test_a_stream_may_begin_in_inference_mode_or_with_gradients_and_go_on_without(hosts):
    stock, ours = hosts
    chunks = frames()
    for mode in (torch.inference_mode, torch.enable_grad):
        slots = new_slots()
        with mode():
            y = stream(ours.decoder, chunks[:2], slots)
        with torch.no_grad():
            close(stream(ours.decoder, chunks[2:], slots), stream(stock.decoder, chunks)[:, :, -8:], 1e-4)
    loss_of(y).backward()
    loss_of(stream(stock.decoder, chunks[:2])).backward()
    same_gradients(gradients(ours), gradients(stock), 1e-3)


def test_several_first_frames_and_an_older_stream_are_the_hosts(hosts, no_grad):
    stock, ours = hosts
    z, chunks = noise(1, 4, 3, 2, 2), frames()
    assert torch.equal(ours.decoder(z), stock.decoder(z))
    assert torch.equal(stream(ours.decoder, [z, z]), stream(stock.decoder, [z, z]))
    with through_vaezoo():
        close(ours.decoder(chunks[0]), stock.decoder(chunks[0]), 1e-4)
    stream(stock.decoder, chunks[:2], slots := new_slots())
    assert torch.equal(stream(ours.decoder, chunks[2:], list(slots)), stream(stock.decoder, chunks[2:], slots))


def test_a_stream_does_not_change_hands(hosts, no_grad):
    ours, chunks, slots = hosts[1], frames(), new_slots()
    stream(ours.decoder, chunks[:2], slots)
    ours.decoder.middle.register_forward_hook(print)
    with pytest.raises(vaezoo.UsageError, match=r"decoder\.middle has a hook, in the middle of a stream"):
        stream(ours.decoder, chunks[2:], slots)


@pytest.mark.parametrize("kind", ["wan", "qwen", "wan22"])
@pytest.mark.quick_cases("wan22")
def test_a_loop_written_for_diffusers_private_lists_runs_on_the_swap_in(kind, no_grad):
    vae = least(kind)
    stock, z = oracle(vae), latents(vae, 3, latent=(2, 2))
    ours = vaezoo.diffusers.swap(copy.deepcopy(stock))

    def loop(model):
        pieces = []
        for number, frame in enumerate(model.post_quant_conv(z).split(1, 2)):
            model._conv_idx = [0]
            first = {} if kind == "qwen" else {"first_chunk": number == 0}
            pieces.append(model.decoder(frame, feat_cache=model._feat_map, feat_idx=model._conv_idx, **first))
        return torch.cat(pieces, 2)

    stock.clear_cache()
    for name in ("_conv_num", "_enc_conv_num", "_feat_map", "_enc_feat_map", "_conv_idx", "_enc_conv_idx"):
        assert getattr(ours, name) == getattr(stock, name)
    expected = loop(stock)
    for ending in (ours.clear_cache, lambda: ours.encode(pixels(vae, 1)), lambda: None):
        close(loop(ours), expected, 1e-4)
        ending()
    with pytest.raises(vaezoo.UsageError, match="filled by diffusers"):
        ours.decoder(z[:, :, :1], feat_cache=stock._feat_map, feat_idx=[0])
