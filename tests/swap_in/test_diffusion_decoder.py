"""LTX-2.5's swap-in beside diffusers' class. With windows this small, diffusers needs no NATTEN."""

import inspect

import diffusers
import pytest
import torch

import vaezoo
import vaezoo.diffusers as ours
from tests.diffusion_decoder import latents, ltx25, seeded
from tests.zoo import close, noise
from vaezoo.diffusers._stock import stock_twin

if not hasattr(diffusers, "LTX2VideoDiffusionDecoderModel"):
    pytest.skip("This diffusers has no LTX-2.5.", allow_module_level=True)
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.slow]


def pair(**overrides):
    theirs = stock_twin(ltx25(**overrides))
    return ours.swap(theirs), theirs


def same(mine, theirs, z, **keywords):
    y = mine.decode(z, seeded(), **keywords).sample
    close(y, theirs.decode(z, seeded(), **keywords).sample)
    return y


@pytest.mark.parametrize(("kind", "steps"), [("x0", None), ("x0", 2), ("v", 2)])
def test_results_are_diffusers_with_and_without_tiles(kind, steps):
    mine, theirs = pair(decoder_model_output_type=kind, patch_size=4, spatial_compression_ratio=32)
    same(mine, theirs, latents(2, 3, 1, batch=2), num_inference_steps=steps)
    for vae in (mine, theirs):
        vae.enable_tiling(68, 40, 10, 43, 24, 7)
    same(mine, theirs, latents(3, 3, 2), num_inference_steps=steps)


def test_its_calls_have_diffusers_arguments():
    for name in ("decode", "forward", "tiled_decode", "enable_tiling"):
        kinds = ours.LTX2VideoDiffusionDecoderModel, diffusers.LTX2VideoDiffusionDecoderModel
        mine, theirs = (list(inspect.signature(getattr(kind, name)).parameters) for kind in kinds)
        assert mine[: len(theirs)] == theirs


def test_it_decodes_what_diffusers_gets_wrong_or_refuses():
    mine, _ = pair()
    mine.enable_tiling(32, 32)  # The strides are then larger than the tiles.
    for z in (latents(2, 5, 3), latents(1, 2, 5)):
        assert mine.decode(z).sample.shape == mine.pixel_shape(z.shape)


def test_swap_finds_it_in_a_pipeline_that_then_saves_and_loads(tmp_path):
    theirs, z = stock_twin(ltx25()), latents(2, 3, 1)
    pipe = diffusers.LTX2VideoDiffusionDecodePipeline(theirs, diffusers.FlowMatchEulerDiscreteScheduler())
    expected = pipe(z, seeded(), output_type="pt")[0]
    assert vaezoo.swap(pipe, max_memory="8MiB") is pipe
    assert (type(pipe.diffusion_decoder), pipe.vae) == (ours.LTX2VideoDiffusionDecoderModel, None)
    assert pipe.diffusion_decoder.explain("decode", z.shape).reason.startswith("max_memory was given")
    close(pipe(z, seeded(), output_type="pt")[0], expected)
    pipe.save_pretrained(tmp_path)
    assert vaezoo.inspect(tmp_path).parts == ("decoder",)
    again = diffusers.LTX2VideoDiffusionDecodePipeline.from_pretrained(tmp_path)
    assert type(again.diffusion_decoder) is ours.LTX2VideoDiffusionDecoderModel
    close(again(z, seeded(), output_type="pt")[0], expected)


def test_the_authors_file_becomes_the_swap_in_without_its_encoder(tmp_path):
    vae, z = ltx25(), latents()
    vaezoo.save(vae, path := tmp_path / "a.safetensors", "ltx")
    for mine in (ours.load(path), ours.LTX2VideoDiffusionDecoderModel.from_single_file(path), ours.swap(vae)):
        assert mine.state_dict().keys() == stock_twin(vae).state_dict().keys()
        close(mine(z, seeded()).sample, vae.decode(z, generator=seeded()))
    assert vae.encoder is not None


def test_key_frames_are_left_to_diffusers_code_on_our_layers():
    if "keyframe_latents" not in inspect.signature(diffusers.LTX2VideoDiffusionDecoderModel.decode).parameters:
        pytest.skip("This diffusers has no key frames.")
    mine, theirs = pair(decoder_keyframe_type_embedding=True)
    z, keyframes = (
        latents(2, 3, 1),
        {"keyframe_latents": noise(1, 8, 1, 3, 1), "keyframe_frame_indices": torch.tensor([4])},
    )
    theirs.decoder.conv_out.register_forward_hook(lambda module, inputs, y: 2 * y)
    assert (same(mine, theirs, z, **keyframes) - same(mine, theirs, z)).abs().max() > 1e-3
    mine.decoder.diff_blocks[0].register_forward_hook(lambda *_: None)
    with pytest.raises(vaezoo.UsageError, match=r"would not see what was done to decoder\.diff_blocks\.0"):
        mine.decode(z, **keyframes)
