"""Quantised files load as the plain weights that they stand for, or are refused as what they are."""

import json
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import vaezoo
from tests.zoo import close, noise, small
from vaezoo._checkpoints import files, quantised

CONFIG = {"norm_num_groups": 4}
LINEAR, CONVOLUTION = "decoder.mid_block.attentions.0.to_q", "decoder.conv_in"


def description(**settings):
    return torch.tensor([*json.dumps(settings).encode()], dtype=torch.uint8)


def loaded(state, path, metadata=None):
    """From a full checkpoint, whose denoiser has a quantisation that we lack."""
    denoiser = {
        "model.blocks.0.weight_scale_2": torch.ones(1),
        "model.blocks.0.comfy_quant": description(format="nvfp4"),
    }
    save_file({f"vae.{name}": tensor for name, tensor in state.items()} | denoiser, path, metadata)
    return vaezoo.load(path, config=CONFIG).state_dict()


@pytest.mark.parametrize("described_by", ["nothing", "tensor", "header", "header with the prefix", "older names"])
@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "float8_e4m3fn"), (torch.int8, "int8_tensorwise")])
@pytest.mark.quick_cases("float8_e4m3fn-nothing|int8_tensorwise-header$")
def test_scaled_weights_load_as_their_product(dtype, name, described_by, tmp_path):
    state = small("kl").state_dict()
    expected, in_header = dict(state), {}
    for layer, scale in ((LINEAR, (noise(16, 1) + 2) / 999), (CONVOLUTION, torch.tensor(0.003))):
        stored = (noise(*state[f"{layer}.weight"].shape) * 127).to(dtype)
        expected[f"{layer}.weight"], state[f"{layer}.weight"] = stored.float() * scale, stored
        if described_by == "older names":
            state |= {
                f"{layer}.scale_weight": scale,
                f"{layer}.scale_input": torch.ones(()),
                "scaled_fp8": torch.ones(0),
            }
            continue
        state |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.ones(())}
        if described_by == "tensor":
            state[f"{layer}.comfy_quant"] = description(format=name)
        elif described_by != "nothing":
            in_header["vae." * ("prefix" in described_by) + layer] = {"format": name}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": in_header})}
    torch.testing.assert_close(loaded(state, tmp_path / "a.safetensors", metadata), expected, rtol=0, atol=0)


def test_a_rotated_int8_layer_is_read_as_comfyui_reads_it_wherever_it_is_described(reference):
    recorded = load_file(reference / "newest" / "int8" / "convrot-layer.safetensors")
    state = {name.replace("layer.", f"{CONVOLUTION}."): tensor for name, tensor in recorded.items()}
    in_tensor = files.of_mapping(state)
    settings = json.loads(bytes(state.pop(f"{CONVOLUTION}.comfy_quant").tolist()))
    in_header = files.of_mapping(state)
    in_header.metadata = {"_quantization_metadata": json.dumps({"layers": {CONVOLUTION: settings}})}
    for container in (in_tensor, in_header):
        (weight,) = quantised.dequantising(container).read([f"{CONVOLUTION}.weight"]).values()
        close(weight, recorded["dequantized"], 1e-6)


PACKED = torch.zeros(16, 8, dtype=torch.uint8)
FLOAT8 = torch.zeros(16, 16).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weight": PACKED, "weight_scale": torch.ones(16, 1), "comfy_quant": description(format="nvfp4")}, "'nvfp4'"),
        ({"weight": PACKED, "weight_scale": torch.ones(16, 1), "weight_scale_2": torch.ones(())}, "NVFP4"),
        ({"weight": PACKED, "weight_scale": torch.ones(16, 1)}, "values that are packed"),
        ({"weight": FLOAT8, "weight_scale": torch.ones(1, 16)}, r"blocks, with scales of the shape \(1, 16\)"),
        ({"weight": FLOAT8, "weight_scale_inv": torch.ones(1, 1)}, "float8 in blocks"),
        ({"weight": PACKED.view(-1, 1), "weight.absmax": torch.ones(4)}, "bitsandbytes"),
        ({"weight": None, "qweight": PACKED, "scales": torch.ones(1, 16)}, "packed integers"),
        ({"weight": None, "weight._data": PACKED, "weight._scale": torch.ones(16, 1)}, "Quanto"),
        (
            {"weight": PACKED, "weight_scale": torch.ones(()), "weight_zero_point": torch.ones(())},
            "integers with a zero",
        ),
    ],
)
@pytest.mark.quick_cases("nvfp4")
def test_another_quantisation_is_refused_by_name(tensors, words, tmp_path):
    state = small("kl").state_dict() | {f"{LINEAR}.{name}": tensor for name, tensor in tensors.items()}
    with pytest.raises(vaezoo.CheckpointError, match=rf"vae\.{LINEAR} quantised as {words}.*not supported"):
        loaded({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "a.safetensors")


def test_a_described_layer_without_its_scale_is_refused(tmp_path):
    state = small("kl").state_dict() | {f"{LINEAR}.weight": FLOAT8}
    header = {"_quantization_metadata": json.dumps({"layers": {LINEAR: {"format": "float8_e4m3fn"}}})}
    with pytest.raises(vaezoo.CheckpointError, match="without its scale"):
        loaded(state, tmp_path / "a.safetensors", header)


def write_gguf(path, state, prefix, quantised_name):
    """Kernels in float16, as stable-diffusion.cpp has them. Gives the values that the file stands for."""
    writer, stands_for = gguf.GGUFWriter(path, "sd"), {}
    for name, tensor in state.items():
        if name == quantised_name:
            packed = gguf.quantize(tensor.flatten(1).numpy(), gguf.GGMLQuantizationType.Q8_0)
            writer.add_tensor(prefix + name, packed, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
            tensor = torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType.Q8_0))
        elif name.endswith("conv_out.bias"):
            tensor = tensor.bfloat16()
            writer.add_tensor(prefix + name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            tensor = tensor.half() if tensor.ndim == 4 else tensor
            writer.add_tensor(prefix + name, tensor.numpy())
        stands_for[name] = tensor
    writer.add_tensor("model.diffusion_model.time_embed.0.weight", torch.zeros(2, 2).numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return stands_for


@pytest.mark.parametrize("prefix", ["", pytest.param("first_stage_model.", marks=pytest.mark.slow)])
def test_a_gguf_file_loads(prefix, tmp_path, monkeypatch):
    vaezoo.save(small("kl", block_out_channels=(8, 32)), tmp_path / "a.safetensors", "ldm")
    (folder := tmp_path / "model").mkdir()
    path = folder / "vae.gguf"
    stands_for = write_gguf(path, load_file(tmp_path / "a.safetensors"), prefix, "decoder.mid.attn_1.q.weight")
    vae = vaezoo.load(folder, config=CONFIG)
    torch.testing.assert_close(vae.state_dict(), vaezoo.load(stands_for, config=CONFIG).state_dict(), rtol=0, atol=0)
    assert vaezoo.inspect(path, config=CONFIG).dtype == torch.float16
    (tmp_path / "denoiser.gguf").write_bytes(b"GGUF")
    assert vaezoo.inspect(tmp_path).dtype == torch.float32  # The other file in that folder comes first.
    with pytest.raises(vaezoo.CheckpointError, match=r"reads \.gguf files, but writes none"):
        vaezoo.save(vae, tmp_path / "b.gguf")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(vaezoo.CheckpointError, match="truncated or damaged GGUF"):
        vaezoo.load(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"vaezoo\[gguf\]"):
        vaezoo.load(path)
