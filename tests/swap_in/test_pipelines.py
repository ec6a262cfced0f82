"""Real diffusers pipelines, built small, give the same picture with our class as with theirs."""

import logging
import runpy
import subprocess
import sys

import accelerate
import diffusers as d
import pytest
import torch
from PIL import Image

import vaezoo
import vaezoo.diffusers
from tests.conftest import ROOT
from tests.zoo import close, noise, oracle, small

PICTURE = Image.fromarray((noise(32, 32, 3) * 127 + 128).byte().numpy())
TEXT, POOLED, MASK = noise(1, 6, 32), noise(1, 32), torch.ones(1, 6, dtype=torch.int64)
SIZE = {"height": 32, "width": 32}
UNGUIDED = {"guidance_scale": 1.0, "prompt_embeds": TEXT}
FOUR_STAGES = {"dim_mult": (1, 1, 2, 2), "temperal_downsample": (False, True, True)}
flow = d.FlowMatchEulerDiscreteScheduler


def unet(**more):
    return d.UNet2DConditionModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=8,
        cross_attention_dim=32,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **more,
    )


def sd():
    parts = {
        "unet": unet(),
        "scheduler": d.DDIMScheduler(steps_offset=1, clip_sample=False),
        "requires_safety_checker": False,
    }
    return d.StableDiffusionImg2ImgPipeline, small("kl"), parts, UNGUIDED


def sdxl():
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    }
    parts = {"unet": unet(**added), "scheduler": d.EulerDiscreteScheduler(), "add_watermarker": False}
    return (
        d.StableDiffusionXLImg2ImgPipeline,
        small("kl"),
        parts,
        UNGUIDED | {"pooled_prompt_embeds": POOLED, "strength": 0.5},
    )


def sd3():
    transformer = d.SD3Transformer2DModel(8, 1, 4, 1, 8, 4, 32, 32, 32, 4)
    vae = small("kl", shift_factor=0.06, use_quant_conv=False, use_post_quant_conv=False)
    call = UNGUIDED | SIZE | {"pooled_prompt_embeds": POOLED}
    return d.StableDiffusion3Img2ImgPipeline, vae, {"transformer": transformer, "scheduler": flow()}, call


def flux1():
    transformer = d.FluxTransformer2DModel(1, 16, None, 1, 1, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8))
    call = UNGUIDED | SIZE | {"pooled_prompt_embeds": POOLED}
    return d.FluxImg2ImgPipeline, small("kl", shift_factor=0.1), {"transformer": transformer, "scheduler": flow()}, call


def flux2():
    transformer = d.Flux2Transformer2DModel(1, 16, None, 1, 1, 16, 2, 32, axes_dims_rope=(4, 4, 4, 4))
    call = UNGUIDED | SIZE | {"image": PICTURE.resize((64, 64))}
    return d.Flux2Pipeline, small("flux2"), {"transformer": transformer, "scheduler": flow()}, call


def qwen():
    transformer = d.QwenImageTransformer2DModel(2, 64, 16, 1, 16, 2, 32, axes_dims_rope=(8, 4, 4))
    call = SIZE | {"prompt_embeds": TEXT, "prompt_embeds_mask": MASK, "true_cfg_scale": 1.0}
    return d.QwenImageImg2ImgPipeline, small("qwen"), {"transformer": transformer, "scheduler": flow()}, call


def wan_transformer(inputs, outputs):
    return d.WanTransformer3DModel((1, 2, 2), 2, 12, inputs, outputs, 32, 16, 16, 1, rope_max_seq_len=32)


def wan21():
    parts = {"transformer": wan_transformer(36, 16), "scheduler": flow()}
    return (
        d.WanImageToVideoPipeline,
        small("wan", **FOUR_STAGES, scale_factor_spatial=8),
        parts,
        UNGUIDED | SIZE | {"num_frames": 9},
    )


def wan22():
    parts = {"transformer": wan_transformer(48, 48), "scheduler": flow(), "expand_timesteps": True}
    vae = small("wan22", **FOUR_STAGES, scale_factor_spatial=16)
    return d.WanImageToVideoPipeline, vae, parts, UNGUIDED | SIZE | {"num_frames": 9}


def cogvideox():
    sizes = {"sample_width": 8, "sample_height": 8, "sample_frames": 17, "max_text_seq_length": 6}
    transformer = d.CogVideoXTransformer3DModel(2, 16, 8, 4, time_embed_dim=2, text_embed_dim=32, num_layers=1, **sizes)
    parts = {"transformer": transformer, "scheduler": d.CogVideoXDDIMScheduler()}
    return d.CogVideoXImageToVideoPipeline, small("cogvideox"), parts, UNGUIDED | SIZE | {"num_frames": 17}


SANA = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "num_cross_attention_heads": 2}
SANA |= {"cross_attention_head_dim": 12, "cross_attention_dim": 24, "caption_channels": 32, "sample_size": 8}
SANA_CALL = UNGUIDED | SIZE | {"prompt_attention_mask": MASK, "use_resolution_binning": False}


def sana():
    transformer = d.SanaTransformer2DModel(4, 4, guidance_embeds=True, **SANA)
    parts = {"transformer": transformer, "scheduler": d.SCMScheduler()}
    return d.SanaSprintImg2ImgPipeline, small("dc"), parts, SANA_CALL | {"strength": 1.0}


def sana_video():
    """It finds the scale and the statistics by `isinstance`."""
    parts = {"transformer": d.SanaVideoTransformer3DModel(16, 16, **SANA), "scheduler": flow()}
    vae = small("wan")
    return d.SanaImageToVideoPipeline, vae, parts, SANA_CALL | {"frames": 5}


def tiny():
    kind, _, parts, call = sd()
    vae = small("taesd")
    vae.decoder.layers[-1].bias.data.copy_(torch.tensor([0.3, 0.5, 0.7]))  # Else the picture is black.
    return kind, vae, parts, call


def ltx():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 8, "cross_attention_dim": 32, "caption_channels": 32}
    parts = {"transformer": d.LTXVideoTransformer3DModel(8, 8, num_layers=1, **sizes), "scheduler": flow()}
    call = UNGUIDED | SIZE | {"prompt_attention_mask": MASK, "num_frames": 9, "decode_timestep": 0.05}
    return d.LTXImageToVideoPipeline, small("ltx"), parts, call


def hunyuan():
    sizes = {"text_embed_dim": 32, "pooled_projection_dim": 32, "rope_axes_dim": (2, 4, 4), "patch_size": 1}
    transformer = d.HunyuanVideoTransformer3DModel(8, 4, 2, 10, 1, 1, 1, **sizes)
    call = UNGUIDED | SIZE | {"prompt_attention_mask": MASK, "pooled_prompt_embeds": POOLED, "num_frames": 21}
    return (
        d.HunyuanSkyreelsImageToVideoPipeline,
        small("hunyuan"),
        {"transformer": transformer, "scheduler": flow()},
        call | {"true_cfg_scale": 1.0},
    )


def build(recipe, convert=lambda vae: vae):
    torch.manual_seed(0)
    kind, vae, parts, call = recipe()
    absent = dict.fromkeys(kind._get_signature_keys(kind)[0])
    pipe = kind(**(absent | parts | {"vae": convert(oracle(vae))}))
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe, call


def ours_from(theirs):
    vae = getattr(vaezoo.diffusers, type(theirs).__name__).from_config(theirs.config)
    vae.load_state_dict(theirs.state_dict())
    return vae


@pytest.fixture
def complaints():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("diffusers").addHandler(handler)
    yield lines
    logging.getLogger("diffusers").removeHandler(handler)


def picture(pipe, call):
    settings = {"image": PICTURE, "num_inference_steps": 2, "output_type": "pt"}
    return pipe(**(settings | call), generator=torch.Generator().manual_seed(0))[0]


@pytest.mark.parametrize(
    "recipe", [sd, sdxl, sd3, flux1, flux2, qwen, wan21, wan22, cogvideox, sana, sana_video, tiny, ltx, hunyuan]
)
@pytest.mark.quick_cases("^(qwen|wan22)$")
def test_a_pipeline_gives_the_same_result_and_reloads(recipe, tmp_path, complaints):
    if recipe is sana_video and not hasattr(d, "SanaImageToVideoPipeline"):
        pytest.skip("This diffusers lacks the pipeline.")
    pipe, call = build(recipe)
    expected, weight = picture(pipe, call), next(pipe.vae.decoder.parameters())
    assert expected.std() > 0.01
    close(picture(build(recipe, ours_from)[0], call), expected, 1e-4)

    assert vaezoo.diffusers.swap(pipe) is pipe
    assert next(pipe.vae.decoder.parameters()) is weight
    close(picture(pipe, call), expected, 1e-4)

    pipe.save_pretrained(tmp_path)
    reloaded = type(pipe).from_pretrained(
        tmp_path, **{name: None for name, part in pipe.components.items() if part is None}
    )
    assert isinstance(reloaded.vae, vaezoo.Autoencoder)
    # diffusers itself complains about a tiny model in the place of an AutoencoderKL, and drops it in from_pipe.
    if recipe is not tiny:
        assert not [line for line in complaints if "vae" in line and "type" in line]
        assert type(pipe).from_pipe(pipe).vae is pipe.vae
    close(picture(reloaded, call), expected, 1e-4)


def test_sdxl_upcasts_a_float16_autoencoder_that_would_overflow():
    pipe, call = build(sdxl)
    pipe.vae.decoder.up_blocks[1].upsamplers[0].conv.weight.data.mul_(2e5)
    call = {key: value.half() if isinstance(value, torch.Tensor) else value for key, value in call.items()}
    expected = picture(pipe.to(torch.float16), call)
    close(picture(vaezoo.diffusers.swap(pipe), call), expected, 0.01)
    assert pipe.vae.dtype == torch.float16
    pipe.fuse_qkv_projections(unet=False)
    assert pipe.fusing_vae


def test_swap_keeps_the_dtype_and_the_switches():
    pipe = build(cogvideox)[0].to(torch.bfloat16)
    pipe.vae.enable_tiling(16, 24)
    pipe.vae.enable_slicing()
    pipe.vae.enable_gradient_checkpointing()
    pipe.vae.requires_grad_(False)
    vae = vaezoo.diffusers.swap(pipe).vae
    assert (vae.dtype, vae.use_tiling, vae.use_slicing, vae.tile_latent_min_width) == (torch.bfloat16, True, True, 6)
    assert vae.is_gradient_checkpointing
    assert not (vae.training or any(p.requires_grad for p in vae.parameters()))


@pytest.mark.parametrize("trouble", ["VQModel", "hooked"])
def test_a_swap_that_cannot_work_changes_nothing(trouble):
    pipe = build(sd)[0]
    if trouble == "hooked":
        pipe.vae.decoder.register_forward_hook(lambda *_: None)
    else:
        pipe.vae = d.VQModel()
    old, config = pipe.vae, dict(pipe.config)
    with pytest.raises(vaezoo.UsageError, match=trouble):
        vaezoo.diffusers.swap(pipe)
    assert pipe.vae is old
    assert dict(pipe.config) == config


@pytest.mark.parametrize("recipe", [flux1, qwen])
@pytest.mark.parametrize("switch", ["model", "sequential"])
def test_swap_works_after_a_pipeline_was_offloaded(recipe, switch):
    pipe, call = build(recipe)
    expected = picture(pipe, call)
    if switch == "model":
        pipe.enable_model_cpu_offload(device="cpu")
    else:  # What enable_sequential_cpu_offload does. That cannot take a CPU as its device.
        accelerate.cpu_offload(pipe.vae, torch.device("cpu"))
    vae = vaezoo.diffusers.swap(pipe).vae
    for _ in range(2):
        close(picture(pipe, call), expected, 1e-4)
    assert isinstance(vae, vaezoo.Autoencoder) and hasattr(vae, "_hf_hook")
    assert not vae.explain("decode", (1, vae.latent_channels, 8, 8)).slow_layers


@pytest.mark.slow
def test_the_swap_in_is_an_attribute_of_the_package():
    subprocess.run([sys.executable, "-c", "import vaezoo; vaezoo.diffusers.swap"], check=True)


@pytest.mark.parametrize("recipe", [sd, flux1])
def test_the_preview_example_shows_each_step(recipe, tmp_path):
    (pipe, call), tiny = build(recipe), small("taesd")
    previewer = runpy.run_path(ROOT / "examples" / "preview.py")["previewer"]
    picture(pipe, call | {"strength": 1.0, "callback_on_step_end": previewer(tiny, tmp_path, (32, 32))})
    assert [Image.open(file).size for file in sorted(tmp_path.iterdir())] == [(32, 32)] * 2
