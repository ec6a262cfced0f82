"""The swap-in classes beside diffusers' own."""

import copy
import inspect
import json
import pickle

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import convert_to_fp32
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils import _pytree

import vaezoo
import vaezoo.diffusers as ours
from tests.entries import ENTRIES
from tests.spies import Graphs
from tests.swap_in.pairs import (
    CURRENT,
    decoded,
    encoded,
    every_family,
    every_model,
    kinds,
    pair,
    present,
    short_latents,
    timestep_for,
)
from tests.zoo import (
    FAMILIES,
    IN_DIFFUSERS,
    close,
    gradients,
    latents,
    loss_of,
    needs_the_compiler,
    noise,
    oracle,
    pixels,
    same_gradients,
    small,
    smallest,
)
from vaezoo._families.wan.model import Wan
from vaezoo.diffusers._deriving import their_class

NAMES = [name for name in ours.__all__ if name.startswith("Autoencoder")]


def public(config):
    return json.loads(json.dumps({key: value for key, value in config.items() if not key.startswith("_")}))


@pytest.mark.parametrize("name", NAMES)
def test_signatures_defaults_and_attributes_are_diffusers(name):
    classes = getattr(ours, name), their_class(name)
    assert issubclass(*classes)
    for method in (
        "__init__",
        "encode",
        "decode",
        "_decode",
        "forward",
        "tiled_encode",
        "tiled_decode",
        "enable_tiling",
    ):
        if hasattr(classes[1], method):
            mine, theirs = (
                [(p.name, p.default) for p in inspect.signature(getattr(k, method)).parameters.values()]
                for k in classes
            )
            if CURRENT and method == "decode" and issubclass(classes[0], Wan):  # These clamp, and can be told not to.
                assert mine.pop() == ("clamp", True)
            assert (
                mine == theirs
                if CURRENT
                else dict(theirs).keys() - {"use_tiling", "args", "kwargs"} <= dict(mine).keys()
            ), method
    with torch.device("meta"):
        mine = classes[0]()
        theirs = classes[1].from_config(public(mine.config))
    assert public(mine.config) == public(theirs.config) or not CURRENT
    assert {k: v.shape for k, v in mine.state_dict().items()} == {k: v.shape for k, v in theirs.state_dict().items()}
    for key, value in vars(theirs).items():
        # LTX-2's defaults make diffusers report wrong ratios.
        wrong = name == "AutoencoderKLLTX2Video" and key.endswith("compression_ratio")
        assert key.startswith("_") or wrong or public({"": getattr(mine, key)}) == public({"": value}), key


@pytest.mark.parametrize("kind", present(*IN_DIFFUSERS))
@pytest.mark.quick_cases("^(?!wan22|qwen$|hunyuan|ltx-)")
def test_results_are_diffusers_even_on_sizes_that_it_truncates(kind, no_grad):
    # A round trip through HunyuanVideo's narrow groups amplifies the rounding of float32.
    dtype = torch.float64 if kind == "hunyuan" else torch.float32
    mine, theirs = (vae.to(dtype) for vae in pair(kind))
    x, z = pixels(mine).to(dtype), latents(mine).to(dtype)
    for call, argument in (("encode", x), ("decode", z), ("forward", x)):
        arguments = [argument, *timestep_for(mine, x) * (call != "encode")]
        a, b = (getattr(vae, call)(*arguments) for vae in (mine, theirs))
        assert isinstance(a, type(b))
        assert (list(a), len(a.to_tuple())) == (list(b), 1)
        (only,) = getattr(mine, call)(*arguments, return_dict=False)
        if (kind, call) != ("taesd", "forward"):  # That rounds to bytes, so the last bit can move a value by one step.
            close(*(y.mean if hasattr(y, "logvar") else y for y in (only, b[0])))
    if mine.arch.variational:
        how = {"sample_posterior": True}
        close(
            *(
                vae(x, *timestep_for(vae, x), **how, generator=torch.Generator().manual_seed(1)).sample
                for vae in (mine, theirs)
            )
        )
    if hasattr(theirs, "_decode"):
        a, b = (vae._decode(z[:1], *timestep_for(vae, z[:1])) for vae in (mine, theirs))
        assert type(a) is type(b)
        close(a[0], b[0])
    if kind in ("kl", "flux2", "wan", "qwen", "cogvideox", "hunyuan", "taesd", "ltx-strided"):
        x = noise(
            1, 3, *[14 if kind.startswith(("hunyuan", "ltx")) else 13] * mine.causal, 18 + (kind != "ltx-strided"), 22
        ).to(dtype)
        close(encoded(mine, x), encoded(theirs, x))


def test_the_tiny_model_rounds_its_latents_and_still_trains_its_encoder():
    mine, theirs = (vae.double() for vae in pair("taesd"))
    y = mine(pixels(mine).double()).sample
    z = theirs.encode(pixels(mine).double()).latents
    close(y, theirs.decode(theirs.unscale_latents((theirs.scale_latents(z) * 255).round() / 255)).sample)
    y.sum().backward()
    assert mine.encoder.layers[0].weight.grad.abs().max() > 0


@kinds("hunyuan", "ltx", "ltx2")
@pytest.mark.parametrize("tiles", [False, True])
def test_windows_in_time_give_diffusers_values(kind, tiles, no_grad):
    # In float32, a last tile of a few pixels magnifies the rounding of both libraries in its group norms.
    mine, theirs = (vae.double() for vae in pair(kind))
    x, z, side = pixels(mine, 29, batch=1).double(), latents(mine, 8, batch=1).double(), mine.spatial_factor
    for length, stride in ((16, 12), (8, 4), (12, 12)):
        for vae in (mine, theirs):
            vae.enable_tiling(3 * side, 4 * side, length, 2 * side, 2 * side, stride)
            vae.use_tiling, vae.use_framewise_decoding = tiles, True
        close(encoded(mine, x), encoded(theirs, x))
        close(decoded(mine, z), decoded(theirs, z))
    mine.enable_tiling(tile_sample_min_num_frames=8, tile_sample_stride_num_frames=14)
    assert (decoded(mine, z).shape[2], encoded(mine, x).shape[2]) == (29, 8)


@kinds("ltx2")
def test_ltx2_takes_causal_and_a_last_tile_of_one_line(kind, no_grad):
    mine, theirs = pair(kind)
    z = latents(mine, latent=(5, 5))
    close(mine.decode(z, None, True).sample, theirs.decode(z, None, True).sample)
    close(mine.decoder(z), theirs.decoder(z))
    mine.enable_tiling(16, 16, None, 8, 8)
    assert mine.decode(z).sample.shape == theirs.decode(z).sample.shape


def test_slicing_gives_each_sample_its_timestep(no_grad):
    mine, theirs = pair("ltx")
    mine.enable_slicing()
    z, timesteps = latents(mine), torch.tensor([0.0, 0.5])
    close(mine.decode(z, timesteps).sample, theirs.decode(z, timesteps).sample)


def test_dropped_frames_get_a_warning(no_grad):
    mine, theirs = pair("wan")
    with pytest.warns(UserWarning, match="first 5 of 8 frames"):
        close(encoded(mine, pixels(mine, 8)), encoded(theirs, pixels(mine, 8)))


def test_cogvideox_chunk_lengths_can_be_assigned(no_grad):
    mine, theirs = pair("cogvideox")
    for vae in (mine, theirs):
        vae.num_latent_frames_batch_size, vae.num_sample_frames_batch_size = 3, 4
    close(mine.decode(latents(mine, 7)).sample, theirs.decode(latents(mine, 7)).sample)
    close(encoded(mine, pixels(mine)), encoded(theirs, pixels(mine)))


@every_model
def test_folders_and_single_files_move_between_the_libraries(kind, tmp_path):
    mine, theirs = pair(kind)
    mine.save_pretrained(tmp_path / "ours", max_shard_size="20KB")
    theirs.save_pretrained(tmp_path / "theirs")
    vaezoo.save(mine, tmp_path / "one.safetensors")
    for loaded in (
        type(theirs).from_pretrained(tmp_path / "ours"),
        type(mine).from_pretrained(tmp_path / "theirs"),
        type(mine).from_single_file(tmp_path / "one.safetensors"),
        type(mine).from_single_file(theirs.state_dict(), config=tmp_path / "theirs"),
        pickle.loads(pickle.dumps(mine)),
    ):
        assert public(loaded.config).items() >= public(theirs.config).items()
        torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        assert not loaded.training


def test_old_attention_names_load(tmp_path):
    mine, theirs = pair("kl")
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    old = {k.replace("to_q", "query").replace("to_out.0", "proj_attn"): v.clone() for k, v in load_file(file).items()}
    save_file(old, file, {"format": "pt"})
    torch.testing.assert_close(ours.AutoencoderKL.from_pretrained(tmp_path).state_dict(), mine.state_dict())


def test_a_lone_file_says_what_it_assumes():
    state = small("kl", block_out_channels=(32, 32), norm_num_groups=32).state_dict()
    with pytest.warns(UserWarning, match="sd15-vae are assumed.*sdxl-vae"):
        assert ours.AutoencoderKL.from_single_file(state).config.scaling_factor == 0.18215
    vae = ours.AutoencoderKL.from_single_file(state, like="sdxl-vae", torch_dtype=torch.bfloat16)
    assert (vae.config.scaling_factor, vae.dtype) == (0.13025, torch.bfloat16)
    assert ours.AutoencoderKLQwenImage.from_single_file(small("wan").state_dict()).config.latents_std[0] == 2.8184
    with pytest.raises(vaezoo.CheckpointError, match="fits no AutoencoderKLWan"):
        ours.AutoencoderKLWan.from_single_file(state, like="sdxl-vae")


def set_tiles(vae, size, stride):
    if hasattr(vae, "tile_sample_min_size"):
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = size, size // 4
        vae.tile_overlap_factor = max(0, 1 - stride / size)
    elif hasattr(vae, "tile_sample_min_overlap_height"):
        vae.enable_tiling(size, 2 * size, size - stride, 2 * (size - stride))
    elif hasattr(vae, "tile_overlap_factor_height"):
        vae.enable_tiling(size, 2 * size, max(0, 1 - stride / size), 0.25)
    elif hasattr(vae, "tile_overlap_factor"):
        vae.enable_tiling(size, 2 * size, size // 4, size // 2, max(0, 1 - stride / size))
    else:
        vae.enable_tiling(size, 2 * size, tile_sample_stride_height=stride, tile_sample_stride_width=2 * stride)


@every_model
@pytest.mark.quick_cases("kl")
def test_tiling_and_slicing_give_diffusers_values(kind, no_grad):
    mine, theirs = pair(kind)
    x, z = (
        pixels(mine, 5, latent=(8, 10), batch=1 + (kind != "ltx")),
        short_latents(mine, latent=(8, 10), batch=1 + (kind != "ltx")),
    )
    plain = decoded(mine, z)
    for vae in (mine, theirs):
        set_tiles(vae, 4 * mine.spatial_factor, 3 * mine.spatial_factor)
        vae.enable_slicing()
        if kind == "taesd":
            vae.spatial_scale_factor, vae.tile_overlap_factor = 4, 0.5
    close(encoded(mine, x), encoded(theirs, x))
    expected = decoded(theirs, z)
    close(decoded(mine, z), expected.clamp(-1, 1) if kind == "qwen" else expected)
    if hasattr(theirs, "tiled_decode"):
        direct = mine.tiled_decode(z, *[z.new_full((len(z),), 0.05)] * kind.startswith("ltx"))
        close(getattr(direct, "sample", direct), decoded(mine, z))
    assert not torch.allclose(expected, plain, atol=1e-3)


@kinds(*(kind for kind in IN_DIFFUSERS if kind in FAMILIES and kind not in ("taesd", "h3")), "qwen", "wan22")
@given(size=st.integers(2, 40), stride=st.integers(9, 50), height=st.integers(1, 7), spare=st.integers(0, 3))
@pytest.mark.quick_cases("wan")
def test_no_tile_setting_changes_the_shape_or_the_range(kind, size, stride, height, spare, no_grad):
    mine = pair(kind)[0]
    list(mine.decoder.parameters())[-2].mul_(20)
    spare *= kind in ("kl", "qwen", "cogvideox")
    x = noise(
        1,
        mine.pixel_channels,
        *[1] * mine.arch.has_frame_axis,
        height * mine.spatial_factor + spare,
        2 * mine.spatial_factor + spare,
    )
    moments = encoded(mine, x)
    z = moments[:, : mine.latent_channels]
    y = mine.decode(z).sample
    set_tiles(mine, size, stride)
    assert encoded(mine, x).shape == moments.shape
    tiled = mine.decode(z).sample
    assert tiled.shape == y.shape
    assert not mine.arch.clamps or tiled.abs().max() <= 1


def test_a_list_as_sample_size_tiles(no_grad):
    mine = pair("kl", sample_size=(16, 16))[0]
    mine.enable_tiling()
    assert mine(pixels(mine, latent=(7, 5))).sample.shape == (2, 3, 28, 20)


@every_family
def test_forward_carries_the_posterior_through_wrappers(kind):
    mine = pair(kind)[0]
    x = pixels(mine)
    result, expected = mine(x), mine.encode(x)[0]
    leaves, spec = _pytree.tree_flatten(result)
    for survivor in (result, convert_to_fp32(result), _pytree.tree_unflatten(leaves, spec), copy.copy(result)):
        (sample,) = survivor.values()
        assert sample is survivor[0] is survivor["sample"] is survivor.sample
        close(survivor.posterior.mode(), expected.mode() if mine.arch.variational else expected)
        assert survivor.posterior.kl().requires_grad


@every_model
@pytest.mark.slow
def test_checkpointing_works_over_any_number_of_frames(kind):
    dtype = torch.float64 if kind == "hunyuan" else torch.float32  # Its narrow groups amplify float32's rounding.
    mine, theirs = (vae.train().to(dtype) for vae in pair(kind))
    mine.enable_gradient_checkpointing()
    assert mine.is_gradient_checkpointing
    for vae in (mine, theirs):
        moments = encoded(vae, pixels(mine, latent=(2, 3)).to(dtype))
        loss_of(decoded(vae, moments[:, : mine.latent_channels])).backward()
    same_gradients({name: gradients(mine)[name] for name in gradients(theirs)}, gradients(theirs))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("kl", "decode"),
        *(
            pytest.param(kind, name, marks=pytest.mark.slow)
            for kind, name in [("wan", "decode"), ("wan", "encode"), ("kl", "encode")]
        ),
        *(pytest.param(kind, "forward", marks=pytest.mark.slow) for kind in present(*FAMILIES)),
    ],
)
@needs_the_compiler
@pytest.mark.slow
def test_every_call_compiles_as_one_graph(kind, name, no_grad):
    """`forward` and `decode` are given to `torch.compile`, and `encode` is compiled by the model's own `compile`."""
    torch.compiler.reset()
    mine, graphs = pair(kind, **ENTRIES[kind].fewest)[0], Graphs()
    x, z, options = pixels(mine, 1), latents(mine, 1), {"fullgraph": True, "backend": graphs}
    if name == "forward":
        close(torch.compile(mine, **options)(x).posterior.mode(), mine(x).posterior.mode())
    elif name == "decode":
        close(torch.compile(mine.decode, **options)(z, *timestep_for(mine, z)).sample, decoded(mine, z))
    else:
        expected = encoded(mine, x)
        mine.compile(**options)
        close(encoded(mine, x), expected)
    assert len(graphs.sizes) == 1


@every_family
@pytest.mark.slow
def test_one_switch_bounds_the_memory(kind, no_grad):
    mine, theirs = pair(kind)
    z = latents(mine)
    mine.set_max_memory(smallest(mine, "decode", z.shape, window=mine.arch.usual_window))
    close(decoded(mine, z), decoded(theirs, z))
    mine.set_max_memory(1)
    with pytest.raises(vaezoo.BudgetError):
        mine.decode(z)


@kinds(*FAMILIES, "wan22", "dc-bn")
@pytest.mark.parametrize("how", ["sequential", "block_level", "leaf_level", "device_map", "casting"])
@pytest.mark.quick_cases("kl")
def test_offloading_and_casting_work_on_encode_and_decode(kind, how, tmp_path, no_grad):
    mine, theirs = pair(kind)
    cpu = torch.device("cpu")
    if how == "sequential":
        cpu_offload(mine, cpu)
        assert next(mine.parameters()).is_meta
    elif how == "device_map":
        mine.save_pretrained(tmp_path)
        # diffusers' loader leaves buffers that are placed on disk unfilled, in its own classes too.
        places = {
            name: "disk" if name == ("encoder" if kind == "dc-bn" else "decoder") else "cpu"
            for name, _ in mine.named_children()
        }
        mine = type(mine).from_pretrained(
            tmp_path,
            device_map=places | dict.fromkeys(mine._buffers, "cpu"),
            offload_folder=tmp_path / "offload",
        )
    elif how == "casting":
        for vae in (mine, theirs):
            vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        assert {k: v.dtype for k, v in mine.state_dict().items()} == {
            k: v.dtype for k, v in theirs.state_dict().items()
        }
    elif not CURRENT:
        pytest.skip("This diffusers offloads by groups only with an accelerator.")
    else:
        blocks = {"num_blocks_per_group": 1} if how == "block_level" else {}
        mine.enable_group_offload(cpu, offload_type=how, offload_to_disk_path=str(tmp_path), **blocks)
    x, z = pixels(mine), latents(mine)
    for _ in range(2):
        close(encoded(mine, x), encoded(theirs, x))
        close(decoded(mine, z), decoded(theirs, z))


def test_model_offload_hooks_fire(no_grad):
    from accelerate.hooks import ModelHook, add_hook_to_module

    fired, mine = [], pair("wan")[0]
    hook = ModelHook()
    hook.pre_forward = lambda module: fired.append(module)
    add_hook_to_module(mine, hook)
    mine.decode(mine.encode(pixels(mine)).latent_dist.mode())
    assert fired == [mine, mine]


def test_a_decoder_cast_in_part_changes_dtype_inside(no_grad):
    mine, theirs = pair("kl")
    for part in (mine.post_quant_conv, mine.decoder.conv_in, mine.decoder.mid_block):
        part.half()
    for recording in (False, True):
        with torch.set_grad_enabled(recording):
            close(mine.decode(latents(mine).half()).sample, theirs.decode(latents(mine)).sample, 0.01)


def test_peft_adapters_load_and_fuse(no_grad):
    from peft import LoraConfig

    mine, theirs = pair("kl")
    for vae in (mine, theirs):
        vae.add_adapter(LoraConfig(r=2, target_modules=["conv1", "conv", "to_q", "to_out.0"], init_lora_weights=False))
    mine.load_state_dict(theirs.state_dict())
    x = pixels(mine)
    close(mine(x).sample, theirs(x).sample)
    mine.fuse_lora()
    mine.unload_lora()
    close(mine(x).sample, theirs(x).sample)


def test_attention_processors_are_equivalent_or_refused():
    mine, theirs = pair("kl")
    assert mine.attn_processors.keys() == theirs.attn_processors.keys()
    mine.set_default_attn_processor()
    mine.fuse_qkv_projections()
    mine.unfuse_qkv_projections()
    assert {type(p).__name__ for p in mine.attn_processors.values()} == {"AttnProcessor"}
    custom = type("Custom", (diffusers.models.attention_processor.AttnProcessor,), {})()
    with pytest.raises(vaezoo.UsageError, match="Custom"):
        mine.set_attn_processor(custom)
    attention = mine.decoder.mid_block.attentions[0]
    assert type(attention.processor).__name__ == "AttnProcessor"
    with pytest.raises(vaezoo.UsageError, match="Custom"):
        attention.processor = custom


def test_direct_calls_with_a_cache(no_grad):
    mine, theirs = pair("cogvideox")
    z, caches = latents(mine), [None, None]
    for chunk in z.split([3, 2], 2):
        (a, caches[0]), (b, caches[1]) = (vae.decoder(chunk, conv_cache=c) for vae, c in zip((mine, theirs), caches))
        close(a, b)


def test_from_single_file_takes_a_training_config_and_a_device_map(tmp_path):
    vaezoo.save(small("kl", block_out_channels=(32, 64), norm_num_groups=32), tmp_path / "vae.ckpt", "ldm")
    text = "model: {params: {scale_factor: 0.25, first_stage_config: {params: {ddconfig: %s}}}}"
    (tmp_path / "run.yaml").write_text(text % "{ch: 32, ch_mult: [1, 2], num_res_blocks: 1, z_channels: 4}")
    options = {"original_config": tmp_path / "run.yaml", "config_revision": "main", "proxies": {}}
    for device_map in ("cpu", "auto", {"": "cpu"}):
        vae = ours.AutoencoderKL.from_single_file(tmp_path / "vae.ckpt", device_map=device_map, **options)
        assert vae.config.scaling_factor == 0.25
    (tmp_path / "run.yaml").write_text(text % "{ch: 32, ch_mult: [1, 2], num_res_blocks: 2, z_channels: 4}")
    with pytest.raises(vaezoo.CheckpointError, match="layers_per_block 1, but original_config says 2"):
        ours.AutoencoderKL.from_single_file(tmp_path / "vae.ckpt", **options)
    (tmp_path / "run.yaml").write_text("data: 1")
    with pytest.raises(vaezoo.CheckpointError, match="not the YAML"):
        ours.AutoencoderKL.from_single_file(tmp_path / "vae.ckpt", **options)


@pytest.mark.skipif(not hasattr(diffusers, "AutoencoderKLPImageOSS"), reason="This diffusers has not renamed it yet.")
@pytest.mark.filterwarnings("ignore:`AutoencoderKLPH3Image` is deprecated")
@pytest.mark.parametrize("name", ["AutoencoderKLPImageOSS", "AutoencoderKLPH3Image"])
def test_prunas_class_is_served_under_both_of_its_names(name, tmp_path, no_grad):
    vae = small("h3-pruna")
    theirs = getattr(diffusers, name, diffusers.AutoencoderKLPImageOSS).from_config(oracle(vae).config).eval()
    theirs.load_state_dict(vae.state_dict())
    theirs.save_pretrained(tmp_path)
    z = latents(vae)
    close(vaezoo.load(tmp_path).decode(z), vae.decode(z))
    for mine in (getattr(ours, name).from_pretrained(tmp_path), ours.load(tmp_path), ours.swap(theirs)):
        close(decoded(mine, z), decoded(theirs, z))
    assert isinstance(ours.swap(theirs), type(theirs))


@pytest.mark.skipif(not hasattr(diffusers, "AutoencoderKLPImageOSS"), reason="This diffusers lacks the argument.")
def test_h3s_picture_class_takes_a_batch_size_for_its_tiles(no_grad):
    mine, theirs = pair("h3-image")
    z = latents(mine, batch=1, latent=(10, 14))
    for vae in (mine, theirs):
        vae.enable_tiling(32, 32, 8, 8, tile_decode_batch_size=3)
        vae.enable_tiling()
    assert mine.tile_decode_batch_size == theirs.tile_decode_batch_size == 3
    close(decoded(mine, z), decoded(theirs, z))
    with pytest.raises(ValueError, match="tile_decode_batch_size"):
        mine.enable_tiling(tile_decode_batch_size=0)
