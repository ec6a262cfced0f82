"""LTX-2.5's diffusion decoder: every way to run it gives one result, and its files."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint

import vaezoo
from tests.diffusion_decoder import SMALL, decode, latents, ltx25, seeded
from tests.media import pan, photo, read_video, vaezoo_command, write_video
from tests.spies import Graphs
from tests.zoo import close, gradients, loss_of, needs_the_compiler, noise, same_gradients, smallest
from vaezoo._measure import peak_memory
from weights_convert._cli import main as convert

GIB = 1 << 30
SLOW = pytest.mark.slow


def whole(vae, z, **options):
    with vaezoo.backend("torch"):
        assert vae.explain("decode", z.shape).route == "whole"
        return decode(vae, z, **options)


@pytest.mark.parametrize(("size", "steps", "kind"), [((2, 5, 1), 1, "x0"), ((3, 4, 1), 3, "x0"), ((1, 2, 2), 2, "v")])
@SLOW
def test_bands_give_the_whole_result_within_their_budget(size, steps, kind, no_grad):
    vae, z = ltx25(decoder_model_output_type=kind), latents(*size, batch=2)
    expected = whole(vae, z, steps=steps)
    assert expected.shape == vae.pixel_shape(z.shape)
    least = smallest(vae, "decode", z.shape, steps=steps)
    for budget in (least, 3 * least):
        peak, y = peak_memory(lambda budget=budget: decode(vae, z, steps=steps, max_memory=budget))
        close(y, expected)
        assert peak - y.nbytes <= budget


@SLOW
@pytest.mark.parametrize(("size", "budget"), [((121, 512, 768), 3), ((121, 1088, 1920), 8)])
def test_a_real_clip_is_planned_in_bands_within_a_few_gibibytes(size, budget):
    vae = vaezoo.create("ltx-2.5-vae", device="meta", dtype=torch.bfloat16)
    shape = vae.latent_shape((1, 3, *size))
    for backend in ("torch", "triton"):
        with vaezoo.backend(backend):
            assert vae.estimate_memory("decode", shape, budget * GIB) <= budget * GIB


@SLOW
def test_the_noise_is_one_draw_for_each_generator(no_grad):
    vae, z = ltx25(), latents(batch=2)
    both = vae.decode(z, generator=[seeded(1), seeded(2)])
    close(both[1:], vae.decode(z[1:], generator=seeded(2)))
    assert (both[1:] - vae.decode(z[1:], generator=seeded(1))).abs().max() > 0.01
    generator, expected = seeded(), seeded()
    vae.decode(z, generator=generator, steps=2)
    torch.randn(both.shape, generator=expected)
    assert torch.equal(generator.get_state(), expected.get_state())


@SLOW
def test_small_latents_are_padded_around_their_middle(no_grad):
    vae, z = ltx25(decoder_stage_kernels=((3, 5, 3),) * 4), latents(1, 2, 1)
    padded = z[:, :, [0, 0]][:, :, :, [0, 0, 1, 1, 1]][..., [0, 0, 0]]
    expected = decode(vae, padded)[:, :, :1, 16:48, 16:32]
    close(decode(vae, z), expected)
    close(decode(vae, z[:, :, 0]), expected[:, :, 0])


@SLOW
def test_streams_steps_and_regions_give_the_same_pixels(no_grad):
    vae, z = ltx25(), latents(3, 3, 1)
    expected = decode(vae, z)
    for source in (z, z.split(1, 2)):
        close(torch.cat(list(vae.decode_stream(source, generator=seeded())), 2), expected)
    generator = seeded()
    held_back, cache = vae.decode_step(z[:, :, :2], {}, generator=generator)
    assert held_back.shape[2] == 0
    close(vae.decode_step(z[:, :, 2:], cache, last=True, generator=generator)[0], expected)
    region = slice(3, 6), slice(10, 30), slice(0, 7)
    close(decode(vae, z, region=region, max_memory="4MiB"), expected[(..., *region)])


def test_what_it_cannot_do_is_refused(no_grad):
    vae, z = ltx25(), latents()
    for steps in (0, 1.5, True, 1000):
        with pytest.raises(vaezoo.UsageError, match="steps must be a whole number"):
            vae.decode(z, steps=steps)
    with pytest.raises(vaezoo.UsageError, match=r"windows slide inward.*takes no wrap"):
        vae.decode(z, wrap="width")
    with pytest.raises(vaezoo.UsageError, match="takes no steps"):
        vaezoo.load("demo-vae").decode(torch.zeros(1, 16, 2, 2), steps=2)
    for key, value in {"decoder_head_dim": 8, "decoder_stage5_kernel": (3, 4, 3), "patch_size": 4}.items():
        with pytest.raises(vaezoo.UsageError, match="Invalid config"):
            ltx25(**{key: value})


@SLOW
def test_a_gradient_is_the_slope_of_the_loss():
    vae, z = ltx25().double(), latents(2, 3, 1).double().requires_grad_()
    direction = noise(*z.shape, seed=5).double()
    loss_of(decode(vae, z, steps=2)).backward()
    with torch.no_grad():
        ahead, behind = (loss_of(decode(vae, z + sign * 1e-5 * direction, steps=2)) for sign in (1, -1))
    torch.testing.assert_close((z.grad * direction).sum(), (ahead - behind) / 2e-5, rtol=1e-5, atol=0)


@SLOW
def test_a_backward_pass_that_recomputes_uses_the_same_noise(monkeypatch):
    vae, z = ltx25("ltx-2.5-diffusers-vae"), latents().requires_grad_()

    def gradients_of(run):
        vae.zero_grad()
        z.grad = None
        torch.manual_seed(3)
        y = run()
        torch.manual_seed(4)
        loss_of(y).backward()
        return gradients(vae) | {"z": z.grad}

    expected = gradients_of(lambda: vae.decode(z))
    assert expected.keys() == {"z", *dict(vae.named_parameters())}
    budget = smallest(vae, "decode", z.shape, backward=True)
    peak, found = peak_memory(lambda: gradients_of(lambda: vae.decode(z, max_memory=budget)))
    same_gradients(found, expected)
    assert peak - 4 * vae.pixel_shape(z.shape).numel() * z.itemsize <= budget  # The output and the loss's copies.
    same_gradients(gradients_of(lambda: torch.cat(list(vae.decode_stream(z)), 2)), expected)
    same_gradients(gradients_of(lambda: vae.set_checkpointing().decode(z)), expected)
    monkeypatch.setattr("vaezoo._run.limits.MAX_ELEMENTS", 1000)
    monkeypatch.setattr("vaezoo._run.band_plans.LARGE_BAND", 5000)
    vae = ltx25("ltx-2.5-diffusers-vae")
    assert vae.explain("decode", z.shape, backward=True).route == "banded"
    same_gradients(gradients_of(lambda: vae.decode(z)), expected)


@SLOW
def test_a_callers_checkpoint_does_not_draw_from_a_generator_again():
    vae, x = ltx25(encoder_logvar=0.0), noise(1, 3, 9, 48, 16).requires_grad_()

    def reconstructed(x, generator):
        return vae(x, sample_posterior=True, generator=generator)[0]

    results = reconstructed(x, seeded()), checkpoint(reconstructed, x, seeded(), use_reentrant=False)
    expected, found = (torch.autograd.grad(loss_of(y), x)[0] for y in results)
    same_gradients({"x": found}, {"x": expected})


@SLOW
@pytest.mark.parametrize(
    ("path", "tokens"),
    [
        *((f"diff_blocks.1.{name}", 9 * 32 * 8) for name in ("norm1", "attn.to_k", "attn.norm_q", "mlp.w_gate")),
        ("upsamples.3.proj", 5 * 16 * 4),
    ],
)
def test_a_hook_sees_its_whole_input_once_and_its_change_counts(path, tokens, no_grad):
    vae, z = ltx25(), latents()
    layer, seen = vae.decoder.get_submodule(path), []
    layer.weight *= 2
    if getattr(layer, "bias", None) is not None:
        layer.bias *= 2
    expected = decode(vae, z)
    for tensor in layer.parameters():
        tensor /= 2
    layer.register_forward_hook(lambda module, inputs, y: seen.append(y.numel() // y.shape[-1]) or 2 * y)
    for options in ({}, {"max_memory": "1GiB"}):
        close(decode(vae, z, **options), expected)
    assert seen == [tokens] * 2


@SLOW
def test_a_lora_in_bands_equals_its_merged_weights(no_grad):
    from peft import LoraConfig, inject_adapter_in_model

    vae, z = ltx25(), latents()
    plain = decode(vae, z)
    inject_adapter_in_model(
        LoraConfig(r=2, target_modules=["to_k", "w_up", "conv_in_x_t"], init_lora_weights=False), vae
    )
    y = decode(vae.eval(), z, max_memory=smallest(vae, "decode", z.shape))
    for layer in vae.modules():
        if hasattr(layer, "merge"):
            layer.merge()
    close(y, whole(vae, z))
    assert (y - plain).abs().max() > 0.01


@SLOW
@needs_the_compiler
def test_it_compiles_to_one_short_graph_with_the_same_gradients():
    vae, z, graphs = ltx25(decoder_stage_depths=(1,) * 5), latents().requires_grad_(), Graphs()
    expected = decode(vae, z)
    (expected_grad,) = torch.autograd.grad(loss_of(expected), z)
    vae.compile(backend=graphs, fullgraph=True)
    y = decode(vae, z)
    close(y, expected)
    close(torch.autograd.grad(loss_of(y), z)[0] / expected_grad.std(), expected_grad / expected_grad.std(), 1e-4)
    assert len(graphs.sizes) == 1 and graphs.sizes[0] < 1500


@SLOW
def test_the_encoder_is_that_of_ltx_with_a_constant_variance(no_grad):
    vae, x = ltx25(), noise(1, 3, 17, 32, 16)
    older = vaezoo.load(
        {k: v for k, v in vae.state_dict().items() if not k.startswith("decoder.")}, config={"patch_size": 2}
    )
    posterior = vae.encode(x, max_memory="2MiB")
    close(posterior.mean, older.encode(x).mean)
    close(posterior.std, torch.full_like(posterior.std, 0.02), 1e-5)
    first, cache = vae.encode_step(x[:, :, :9], {})
    close(torch.cat([first.mean, vae.encode_step(x[:, :, 9:], cache, last=True)[0].mean], 2), posterior.mean)
    assert vae(x, steps=2)[0].shape == x.shape


def authors_file(vae, path):
    """Its tensors, and the authors' description without our own metadata."""
    vaezoo.save(vae, path, "ltx")
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["config"])
    return {name: tensor.clone() for name, tensor in load_file(path).items()}, description


def test_the_authors_description_gives_the_settings_that_shapes_hide(tmp_path):
    hidden = {"decoder_model_output_type": "v", "decoder_num_inference_steps": 3, "encoder_logvar": -5.0}
    vae, path = ltx25(**hidden, decoder_timestep_scale_multiplier=2.0), tmp_path / "full.safetensors"
    state, description = authors_file(vae, path)
    description["vae"]["decoder"]["stage_kernels"][4] = [1, 1, 1]  # The authors' code ignores it.

    def loaded(**options):
        full = {f"vae.{name}": tensor for name, tensor in state.items()} | {"model.blocks.0.weight": torch.zeros(1)}
        save_file(full, path, {"config": json.dumps(description)})
        return vaezoo.load(path, **options)

    assert loaded().arch == vae.arch
    torch.testing.assert_close(loaded().state_dict(), vae.state_dict(), rtol=0, atol=0)
    del description["vae"]["model_output_type"]
    with pytest.raises(vaezoo.CheckpointError, match="without decoder_model_output_type"):
        loaded()
    assert loaded(config={"decoder_model_output_type": "v"}).arch == vae.arch
    for key, value in (("resampler_kind", "conv"), ("stage5_channels", 48)):
        description["vae"]["decoder"] |= {"resampler_kind": "linear", key: value}
        with pytest.raises(vaezoo.CheckpointError, match=f"unsupported autoencoder.*{key}"):
            loaded()


@pytest.mark.parametrize("latent_channels", [3, 8, 128])
def test_a_decoder_alone_loads_with_any_number_of_latent_channels(latent_channels, tmp_path):
    sizes = {key: value for key, value in SMALL.items() if not key.startswith("encoder_")}
    vae = vaezoo.create("ltx-2.5-vae", **(sizes | {"latent_channels": latent_channels}), device="meta")
    shapes = {name: tensor.shape for name, tensor in vae.state_dict().items() if not name.startswith("encoder.")}
    state = {name: torch.ones(shape) for name, shape in shapes.items()}
    windows = {key: value for key, value in sizes.items() if "kernel" in key}
    for config in (vae.arch.config_for_diffusers(), windows):
        loaded = vaezoo.load(state, config=config)
        assert (loaded.arch, loaded.encoder) == (vae.arch, None)
        vaezoo.save(loaded, path := tmp_path / f"{len(config)}.safetensors", "ltx")
        assert vaezoo.load(path).arch == vae.arch


def test_older_gates_are_folded_and_the_type_embedding_is_passed_on(tmp_path):
    vae = ltx25()
    state, _ = authors_file(vae, tmp_path / "a.safetensors")
    older = dict(state) | {"decoder.coarse_head.weight": torch.ones(3), "decoder.type_emb": noise(8)}
    for seed, (gate, layer) in enumerate({"msa": "attn.proj", "mlp": "mlp.w_down", "ctx": "context_proj"}.items()):
        older[f"decoder.diff_blocks.1.gate_{gate}"] = factors = noise(16, seed=seed) + 2
        for name in (name for name in state if name.startswith(f"decoder.diff_blocks.1.{layer}.")):
            older[name] = state[name] / factors.view(-1, *[1] * (state[name].ndim - 1))
    loaded = vaezoo.load(older, config=vae.arch.to_config())
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict())
    again, _ = authors_file(loaded, tmp_path / "b.safetensors")
    torch.testing.assert_close(again, state | {"decoder.type_emb": older["decoder.type_emb"]})
    with_type = vaezoo.load(again, config=vae.arch.to_config() | {"decoder_keyframe_type_embedding": True})
    assert torch.equal(with_type.state_dict()["decoder.type_emb"], older["decoder.type_emb"])
    halves = {name: tensor.bfloat16() for name, tensor in older.items()}
    as_stored = vaezoo.load(halves, config=vae.arch.to_config(), dtype="auto")
    assert {tensor.dtype for tensor in as_stored.state_dict().values()} == {torch.bfloat16}


@SLOW
def test_the_commands_run_on_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vaezoo.save(ltx25(), "a.safetensors", "ltx")
    assert convert(["convert", "a.safetensors", "folder", "--to", "diffusers"]) == 0
    assert convert(["verify", "a.safetensors", "folder"]) == 0
    (tmp_path / "in").mkdir()
    write_video("in/a.mp4", pan(11))
    photo().save("in/b.png")
    assert vaezoo_command("encode", "folder", "in", "latents") == 0
    for output in ("first", "second"):
        assert vaezoo_command("decode", "folder", "latents", output) == 0
    first, second = (read_video(f"{output}/a.mp4.mp4") for output in ("first", "second"))
    assert len(first) == 11 and torch.equal(torch.as_tensor(first), torch.as_tensor(second))
    assert vaezoo_command("roundtrip", "folder", "in/a.mp4", "-o", "again.mp4") == 0
    monkeypatch.setattr("vaezoo._kernels.select.available", lambda device: ["torch", "cpu"])  # No interpreter.
    assert vaezoo_command("check", "folder", "--size", "32") == 0
    capsys.readouterr()
    assert vaezoo_command("list") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("ltx-2.5")]
    assert len(lines) == 2 and all("LTX-2.x Community; paid from $10M" in line for line in lines)
