"""The published models at full size, against their configs, their manifests and the original authors' outputs."""

import dataclasses
import functools
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import vaezoo
from tests.conftest import REFERENCE
from tests.zoo import close
from vaezoo._checkpoints import files, mapping
from vaezoo._checkpoints.checkpoint import Checkpoint
from vaezoo._checkpoints.settings import Claims
from vaezoo._families.family import arch_of, families
from vaezoo._families.h3 import model as h3
from vaezoo._registry import RECORDS

SIZES = {"block_out_channels", "decoder_num_layers", "decoder_num_attention_heads"}
SIZES |= {"decoder_head_dim", "decoder_stage_channels", "decoder_stage_depths", "decoder_t_emb_dim"}
DIFFUSION_DECODER = "ltx-2.5-diffusion-vae-small"


def files_in(folder):
    return {
        path.stem: path
        for root in (REFERENCE, REFERENCE / "more", REFERENCE / "newest")
        for path in sorted((root / folder).glob("*"))
    }


def cases(folder, without=()):
    return pytest.mark.parametrize("name", [name for name in files_in(folder) if name not in without] or ["absent"])


def record_of(name):
    """The reference data has one name for both of LTX-2.5's files."""
    return name.removesuffix("-small").replace("ltx-2.5-diffusion-vae", "ltx-2.5-vae")


def config_of(name):
    return json.loads(files_in("configs")[name].read_text())


def is_small(name):
    """MiniMax H3 and LTX-2.5 were recorded with narrower networks than the published ones."""
    return name.endswith("-small")


def manifest(name):
    return json.loads(files_in("manifests")[name].read_text())["tensors"]


@cases("configs")
def test_every_published_config_has_its_record(reference, name):
    published = arch_of(config_of(name))
    narrowed = SIZES & {*published.keys()} if is_small(name) else set()
    record = arch_of(RECORDS[record_of(name)].config)
    assert record == dataclasses.replace(published, **{key: getattr(record, key) for key in narrowed})


@pytest.mark.parametrize("name", vaezoo.list_models())
def test_a_record_describes_its_model(name):
    vae, record = vaezoo.create(name, device="meta"), RECORDS[name]
    factors = [vae.temporal_factor] * vae.causal + [vae.spatial_factor] * 2
    assert record.summary == (vae.arch.family, "x".join(map(str, factors)), vae.latent_channels)
    assert record.licence


@cases("manifests")
@pytest.mark.slow
def test_a_manifest_is_recognised_from_its_shapes_and_written_back(reference, name):
    model, _, layout = name.rpartition(".")
    shapes = manifest(name)
    container = files.Container({key: torch.empty(shape, device="meta") for key, shape in shapes.items()}, {})
    checkpoint = Checkpoint(container, Claims(label=f"{getattr(RECORDS.get(model), 'stem', '')}.safetensors"))
    arch, family = checkpoint.model.arch, families()[checkpoint.model.arch.family]
    assert [f.name for f in families().values() if f.claims(container.tensors)] == [family.name]
    assert record_of(model) in checkpoint.candidates or is_small(model)
    with torch.device("meta"):
        weights = arch_of(config_of(model)).build().state_dict()
    if family.name == "ltx25" and not any(key.startswith("encoder.") for key in shapes):
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith("encoder.")}
    assert {k: v.shape for k, v in checkpoint.model.state_dict().items()} == {k: v.shape for k, v in weights.items()}
    if layout not in ("diffusers-legacy", "comfyui-int8"):
        if layout != "diffusers":
            own = family.comfyui(arch) if layout == "comfyui" else layout
            weights = mapping.to_theirs(weights, family.layouts[own](weights, arch))
        assert {key: list(tensor.shape) for key, tensor in weights.items()} == {
            k: v for k, v in shapes.items() if k not in (*family.unread, *family.passed_on)
        }


@cases("golden", without=[DIFFUSION_DECODER])
@pytest.mark.slow
def test_stand_in_weights_reproduce_the_originals(reference, synth, name, no_grad):
    path = files_in("golden")[name]
    with safe_open(path, "pt") as file:
        about, golden = file.metadata(), load_file(path)
    weights, model = synth.state_dict(manifest(about["manifest"])), about["config"]
    vae = vaezoo.load(weights, like=model.removesuffix("-small"))
    if "tile" in about:
        tiles = h3.Settings(h3.Tiles((int(about["tile"]),) * 2, (int(about["overlap"]),) * 2))
        vae._step_settings = lambda: tiles
    if "alone.t1.decoded" in golden:
        direct = vaezoo.load(weights, config={"direct_picture_frame": 3})
        close(direct.decode(golden["t1.z"]), golden["alone.t1.decoded"], 1e-4)
    close_enough = functools.partial(close, tolerance=1e-5 if vae.arch.family.startswith("tae") else 1e-4)
    for case in about["cases"].split(","):
        posterior, z = vae.encode(golden[f"{case}.x"], pad=case == "odd"), golden[f"{case}.z"]
        results = {"mean": posterior.mean, "latent": posterior.mean, "logvar": posterior.logvar}
        results["decoded"] = unclamped = vae.decode(z, clamp=False, timestep=golden.get(f"{case}.timestep"))
        if vae.arch.usual_window and f"diffusers.{case}.decoded" in golden:
            close(vae.decode(z, window=(16, 12)), golden.pop(f"diffusers.{case}.decoded"), 1e-4)
            windowed = vae.encode(golden[f"{case}.x"], window=(16, 12))
            close(windowed.mean, golden.pop(f"diffusers.{case}.mean"), 1e-4)
            close(windowed.logvar, golden.pop(f"diffusers.{case}.logvar"), 1e-4)
        if f"{case}.normalized" in golden:
            results["normalized"] = vae.normalize(golden[f"{case}.mean"])
        if f"diffusers.{case}.decoded" in golden:
            results["decoded"] = vae.decode(z)
            if vae.arch.clamps:
                close(unclamped, golden[f"{case}.decoded"], 1e-4)
        for key in (key.partition(".")[2] for key in golden if key.startswith(f"{case}.")):
            if key not in ("x", "z", "timestep"):
                close_enough(results[key], golden.get(f"diffusers.{case}.{key}", golden[f"{case}.{key}"]))
        if f"diffusers.{case}.mean" in golden:  # The original was recorded on the clip as one chunk.
            close(vae.encoder(golden[f"{case}.x"])[0].chunk(2, 1)[0], golden[f"{case}.mean"], 1e-4)
            close(vae.decoder(z)[0], golden[f"{case}.decoded"], 1e-4)


@pytest.mark.parametrize("case", ["clip", "short", "steps", "tiles"])
@pytest.mark.slow
def test_stand_in_weights_reproduce_the_diffusion_decoder(reference, synth, case, no_grad):
    path = files_in("golden")[DIFFUSION_DECODER]
    with safe_open(path, "pt") as file:
        about, golden = file.metadata(), load_file(path)
    vae = vaezoo.load(synth.state_dict(manifest(about["manifest"])), like="ltx-2.5-vae")
    z, steps = golden[f"{case}.z"], int(about[f"{case}.steps"])
    generator = torch.Generator().manual_seed(int(about[f"{case}.seed"]))
    if case == "tiles":
        from vaezoo.diffusers import swap

        (frames, *sides), (step, *strides) = (map(int, about[f"tiles.{key}"].split(",")) for key in ("size", "stride"))
        vae = swap(vae)
        vae.enable_tiling(*sides, frames, *strides, step)
        y = vae.decode(z, generator, steps).sample
    else:
        y = vae.decode(z, generator=generator, steps=steps)
    assert list(y.shape) == golden[f"{case}.shape"].tolist()
    close(y.flatten()[:: int(about["every"])], golden[f"{case}.decoded"], 1e-4)
