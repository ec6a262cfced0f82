"""The node's contract. It runs against a stand-in, or against the checkout of ComfyUI that `COMFYUI` names."""

import contextlib
import copy
import importlib.machinery
import importlib.util
import json
import os
import runpy
import shutil
import sys
from unittest import mock

import pytest
import safetensors.torch
import tomllib
import torch

import vaezoo
import vaezoo.comfyui
from tests.comfyui import stand_in
from tests.conftest import ROOT
from tests.diffusion_decoder import ltx25
from tests.entries import ENTRIES
from tests.media import vaezoo_command
from tests.processes import python
from tests.zoo import FAMILIES, close, noise, published_as, small
from vaezoo._measure import peak_memory

REAL = os.environ.get("COMFYUI")
KINDS = {
    ENTRIES[kind].name: kind
    for kind in (*(kind for kind in FAMILIES if ENTRIES[kind].comfyui_tensor), "flux2", "wan22", "ltx2")
    if not kind.startswith("tae") and kind != "qwen21"
}
"""ComfyUI 0.33 lacks Qwen-Image 2.1, and the stand-in lacks the tiny models' wrappers."""
IN_32_GROUPS = {"block_out_channels": (32,) * 3, "norm_num_groups": 32}
"""Shapes do not show the groups, and ComfyUI always has 32."""
ONLY_IN_THE_REAL_ONE = [
    *("flux1-vae", "qwen-image-layered-vae", "taesd", "taef1", "taef2"),
    *("taew2.1", "lighttaew2.2", "lighttaehy1.5", "taeltx2", "taeh3"),
]


@pytest.fixture
def comfy(monkeypatch):
    if not REAL:
        return stand_in.install(monkeypatch)
    if "comfy.sd" not in sys.modules:
        import transformers  # noqa: F401  It must not see the stubs.

        for name in ("torchvision", "torchaudio"):
            for part in ("", ".transforms", ".transforms.functional", ".functional", ".models", ".ops"):
                if name in sys.modules or importlib.util.find_spec(name) is None:
                    stub = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name + part, None))
                    sys.modules.setdefault(name + part, stub)
        sys.path.append(REAL)
        monkeypatch.setattr(sys, "argv", ["comfyui", "--cpu"])
        importlib.import_module("comfy.options").enable_args_parsing()
        importlib.import_module("comfy.sd")
    return sys.modules["comfy"]


@pytest.fixture
def loaded(comfy, tmp_path):
    """What the VAE loader gives for a model. The real ComfyUI builds only the published sizes."""

    def load(name):
        torch.manual_seed(0)
        kind, path = KINDS.get(name), tmp_path / "vae.safetensors"
        if REAL:
            is_huge = sum(weight.numel() for weight in vaezoo.create(name, device="meta").parameters()) > 2e9
            vae = vaezoo.create(name, dtype=torch.float16 if is_huge else torch.float32)
        else:
            vae = small(
                kind, **(IN_32_GROUPS if "norm_num_groups" in ENTRIES[kind].config else {}) | ENTRIES[kind].for_comfyui
            )
        for key, tensor in vae.state_dict().items():
            if key.endswith(("_mean", "_std", "_var")):
                tensor.uniform_(0.5, 1.5)
        with contextlib.nullcontext() if REAL else published_as(name, vae):
            vaezoo.save(vae, path, "comfyui")
        del vae
        with safetensors.safe_open(path, "pt") as file:
            weights, metadata = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
        path.unlink()
        return comfy.sd.VAE(sd=weights, metadata=metadata)

    with torch.inference_mode():
        yield load


def picture(frames, channels=3):
    return noise(frames, 64, 96, channels) / 2 + 0.5


@contextlib.contextmanager
def left_to_comfyui(reason):
    """With None, vaezoo must do every call inside."""
    with mock.patch("logging.Logger.warning") as warning:
        yield
    reasons = [call.args[1] for call in warning.call_args_list if call.args[0].startswith("vaezoo")]
    assert reasons == [] if reason is None else reasons and all(reason in one for one in reasons), reasons


def seeded(call, *arguments, **keywords):
    torch.manual_seed(1)
    return call(*arguments, **keywords)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if KINDS.get(name) in ("kl", "wan") else pytest.mark.slow)
        for name in [*KINDS, *ONLY_IN_THE_REAL_ONE * bool(REAL)]
    ],
)
@pytest.mark.quick_cases("sd15")
def test_plain_and_tiled_calls_give_comfyuis_untiled_result(name, loaded):
    stock = loaded(name)
    vae = vaezoo.comfyui.swap(stock)
    assert vae is not stock
    lengths = ENTRIES[KINDS[name]].frames_in_comfyui if REAL and name in KINDS else (1, 11, 23)
    for frames in (1, 2) if stock.latent_dim == 2 else lengths:
        pixels = picture(frames, channels=4 if "layered" in name else 3)
        z = stock.encode(pixels)
        expected = seeded(stock.decode, z)
        with left_to_comfyui(None):
            close(vae.encode(pixels), z, 1e-4)
        with left_to_comfyui("decodes a picture" if "minimax" in name and z.shape[2] == 1 else None):
            close(seeded(vae.decode, z), expected, 1e-4)
    close(vae.encode_tiled(pixels, tile_x=32, tile_y=32, overlap=8), z, 1e-4)
    close(seeded(vae.decode_tiled, z, tile_x=2, tile_y=2, overlap=1), expected, 1e-4)


@pytest.mark.slow
def test_the_diffusion_decoder_has_comfyuis_seed_and_leaves_it_small_latents(comfy, tmp_path):
    sizes = {"latent_channels": 128, "patch_size": 4, "spatial_compression_ratio": 32}
    ours = ltx25(**sizes, encoder_block_out_channels=(128,) * 4, decoder_num_inference_steps=2)
    vaezoo.save(ours, path := tmp_path / "vae.safetensors", "comfyui")
    with safetensors.safe_open(path, "pt") as file:
        stock = comfy.sd.VAE(sd=safetensors.torch.load_file(path), metadata=file.metadata())
    vae, pixels = vaezoo.comfyui.swap(stock), noise(9, 96, 64, 3) / 2 + 0.5
    with torch.inference_mode():
        z = stock.encode(pixels)
        with left_to_comfyui(None):
            close(vae.encode(pixels), z, 1e-4)
            close(vae.decode(z), stock.decode(z), 1e-4)
            close(vae.decode_tiled(z, tile_x=2, tile_y=2, overlap=1), stock.decode(z), 1e-4)
        with left_to_comfyui("smaller than the windows"):
            assert torch.equal(vae.decode(z[:, :, :1]), stock.decode(z[:, :, :1]))


def test_it_keeps_comfyuis_model_and_patcher_and_changes_nothing(loaded):
    stock = loaded("wan2.1-vae")
    before, z = dict(vars(stock)), stock.encode(picture(5))
    expected, weights = stock.decode(z), {name: t.data_ptr() for name, t in stock.get_sd().items()}
    vae = vaezoo.comfyui.NODE_CLASS_MAPPINGS["Vaezoo"]().run(stock)[0]
    assert isinstance(vae, type(stock))
    assert (vae.first_stage_model, vae.patcher) == (stock.first_stage_model, stock.patcher)
    vae.decode(z)
    for either in (vae, stock):
        assert {name: t.data_ptr() for name, t in either.get_sd().items()} == weights
    assert all(value is before[name] for name, value in vars(stock).items())
    assert torch.equal(stock.decode(z), expected)
    assert all(weight.is_meta for weight in vae._vaezoo_served._network.parameters())


def test_the_ceiling_holds_and_the_need_that_is_reported_is_small(loaded):
    stock = loaded("wan2.1-vae")
    z = noise(1, 16, 3, 16, 24)
    need = vaezoo.comfyui.swap(stock).memory_used_decode(z.shape, torch.float32)
    vae = vaezoo.comfyui.swap(vaezoo.comfyui.swap(stock), need)
    peak, y = peak_memory(lambda: vae.decode(z))
    assert peak - y.nbytes <= need
    close(y, stock.decode(z), 1e-4)
    long = (1, 16, 21, 90, 160)
    assert vaezoo.comfyui.swap(stock).memory_used_decode(long, torch.float32) < stock.memory_used_decode(
        long, torch.float32
    )


def test_under_too_low_a_ceiling_comfyui_does_the_call_with_its_own_figure_and_tiles(loaded):
    stock, z = loaded("sd15-vae"), noise(1, 4, 8, 8)
    vae, tiles = vaezoo.comfyui.swap(stock, "1kB"), {"tile_x": 4, "tile_y": 4, "overlap": 1}
    assert vae.memory_used_decode(z.shape, torch.float32) == stock.memory_used_decode(z.shape, torch.float32)
    with left_to_comfyui("above max_memory_gib"):
        assert torch.equal(vae.decode(z), stock.decode(z))
        assert torch.equal(vae.decode_tiled(z, **tiles), stock.decode_tiled(z, **tiles))


def test_the_bar_moves_and_cancel_leaves_the_vae_usable(loaded, comfy):
    vae, shown = vaezoo.comfyui.swap(loaded("wan2.1-vae")), []
    z = noise(1, 16, 4, 4, 4)
    comfy.utils.set_progress_bar_global_hook(lambda done, total, *_, **__: shown.append(done / total))
    try:
        expected = vae.decode(z)
    finally:
        comfy.utils.set_progress_bar_global_hook(None)
    assert shown == sorted(shown)
    assert shown[0] < shown[-1] == 1
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        vae.decode(z)
    close(vae.decode(z), expected)


def shift_of_the_last_bias(vae):
    vae.patcher.add_patches({"decoder.conv_out.bias": ("diff", (torch.full((3,), 0.125),))})


PATCHES = {
    "its patcher has patches": shift_of_the_last_bias,
    "has a hook": lambda vae: vae.first_stage_model.decoder.register_forward_hook(lambda *_: None),
    "pads in a circle": lambda vae: setattr(vae.first_stage_model.decoder.conv_in, "padding_mode", "circular"),
    "decode of the VAE was replaced": lambda vae: setattr(vae, "decode", print),
    "no supported autoencoder": lambda vae: setattr(vae, "first_stage_model", torch.nn.Linear(2, 2)),
}


@pytest.mark.parametrize("reason", PATCHES)
def test_a_patched_or_unknown_vae_is_passed_through_with_the_reason(reason, loaded):
    stock = loaded("sd15-vae")
    PATCHES[reason](stock)
    with mock.patch("logging.Logger.warning") as warning:
        assert vaezoo.comfyui.swap(stock) is stock
    assert reason in warning.call_args.args[1]


LATER = {
    "its patcher has patches": PATCHES["its patcher has patches"],
    "has a hook": PATCHES["has a hook"],
    "has another padding_mode": PATCHES["pads in a circle"],
    "replaced": lambda vae: setattr(
        vae.first_stage_model, "decoder", torch.compile(vae.first_stage_model.decoder, backend="eager")
    ),
}


@pytest.mark.parametrize("reason", LATER)
@pytest.mark.quick_cases("^(?!replaced)")
def test_after_a_later_nodes_patch_comfyui_does_the_call(reason, loaded):
    stock, z = loaded("sd15-vae"), noise(1, 4, 4, 4)
    vars(stock.first_stage_model.decoder.conv_in).setdefault("padding_mode", "zeros")
    vae = vaezoo.comfyui.swap(stock)
    vae.decode(z)
    LATER[reason](vae)
    with left_to_comfyui(reason):
        assert torch.equal(vae.decode(z), stock.decode(z))


def test_a_later_node_may_copy_the_vae_and_give_it_another_model(loaded):
    stock, other, z = loaded("sd15-vae"), loaded("sd15-vae"), noise(1, 4, 4, 4)
    other.first_stage_model.decoder.conv_out.bias.add_(0.1)
    vae = vaezoo.comfyui.swap(stock)
    later = copy.copy(vae)
    later.first_stage_model, later.patcher = other.first_stage_model, other.patcher
    with left_to_comfyui(None):
        close(vae.decode(z), stock.decode(z), 1e-4)
        assert 0.04 < (later.decode(z) - stock.decode(z)).max() < 0.06


def test_weights_that_comfyui_casts_in_each_call_are_fetched_through_it(loaded):
    stock, z = loaded("sd15-vae"), noise(1, 4, 4, 4)
    vae, layer = vaezoo.comfyui.swap(stock), stock.first_stage_model.decoder.conv_out
    expected = vae.decode(z)
    layer.weight.data = layer.weight.double() / 2
    layer.comfy_cast_weights, layer.weight_function = True, [lambda weight: weight * 2]
    with left_to_comfyui(None):
        close(vae.decode(z), expected, 1e-5)


def test_a_quantised_model_and_a_call_with_gradients_are_left_to_comfyui(loaded):
    stock = loaded("sd15-vae")
    vae = vaezoo.comfyui.swap(stock)
    with torch.inference_mode(False), left_to_comfyui("gradients"), mock.patch.object(type(stock), "decode") as decode:
        assert vae.decode(noise(1, 4, 4, 4).requires_grad_()) is decode.return_value
    weight = stock.first_stage_model.decoder.conv_out.weight
    stock.first_stage_model.decoder.conv_out.weight = torch.nn.Parameter(weight.to(torch.int8), requires_grad=False)
    with left_to_comfyui("decoder.conv_out.weight is quantised"):
        assert vaezoo.comfyui.swap(stock) is stock


def test_wan_with_a_head_for_upscaling_encodes(comfy, tmp_path):
    vae = vaezoo.create("wan2.1-vae", out_channels=12) if REAL else small("wan", out_channels=12)
    vaezoo.save(vae, path := tmp_path / "vae.safetensors", "wan")
    with safetensors.safe_open(path, "pt") as file, torch.inference_mode():
        stock = comfy.sd.VAE(sd=safetensors.torch.load_file(path), metadata=file.metadata())
        z = stock.encode(picture(5))
        with left_to_comfyui(None):
            close(vaezoo.comfyui.swap(stock).encode(picture(5)), z, 1e-4)
            close(vaezoo.comfyui.swap(stock).decode(z), stock.decode(z), 1e-4)


LOAD_AS_COMFYUI_DOES = """
import importlib.util, sys
name, folder = sys.argv[1:]
spec = importlib.util.spec_from_file_location(name, folder + "/__init__.py")
sys.modules[name] = pack = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
print(*pack.NODE_CLASS_MAPPINGS, sys.modules["vaezoo"].__file__, folder in sys.path)
"""


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["vaezoo", "custom_nodes/vaezoo"])
def test_a_clone_in_custom_nodes_is_a_node_pack_with_its_own_package(module_name, tmp_path):
    clone = tmp_path / "custom_nodes" / "vaezoo"
    shutil.copytree(ROOT / "vaezoo", clone / "vaezoo")
    shutil.copy(ROOT / "__init__.py", clone)
    printed = python("-c", LOAD_AS_COMFYUI_DOES, module_name, clone, cwd=tmp_path, PYTHONPATH="").stdout
    assert printed.split() == ["Vaezoo", str(clone / "vaezoo" / "__init__.py"), "False"]


def test_the_registry_finds_the_version_and_the_manager_nothing_to_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert project["project"]["version"] == vaezoo.__version__
    assert project["tool"]["comfy"].keys() >= {"PublisherId", "DisplayName"}
    assert not (ROOT / "requirements.txt").exists()  # pip might replace the portable build's torch.


def test_the_command_installs_the_node_that_the_example_workflow_uses(tmp_path, capsys):
    assert vaezoo_command("comfyui", tmp_path) == 1
    assert "no folder custom_nodes" in capsys.readouterr().err
    for folder in ("ComfyUI/custom_nodes", "python_embeded"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "python_embeded" / "python.exe").touch()
    for _ in range(2):
        assert vaezoo_command("comfyui", tmp_path) == 0
    assert "python.exe" in capsys.readouterr().out
    (file,) = (tmp_path / "ComfyUI" / "custom_nodes").glob("*/__init__.py")
    ((name, node),) = runpy.run_path(file)["NODE_CLASS_MAPPINGS"].items()
    workflow = json.loads((ROOT / "docs" / "recipes" / "comfyui-workflow.json").read_text())
    (used,) = (step for step in workflow.values() if step["class_type"] == name)
    assert used["inputs"].keys() == {key for group in node.INPUT_TYPES().values() for key in group}
    file.write_text("# Edited.")
    assert vaezoo_command("comfyui", tmp_path) == 1
    assert file.read_text() == "# Edited."
