"""Full-graph compiling and export."""

import copy

import pytest
import torch
from torch.export import Dim

import vaezoo
from tests.spies import Graphs
from tests.zoo import (
    CAUSAL,
    FAMILIES,
    WIDE,
    case,
    close,
    gradients,
    latents,
    least,
    loss_of,
    needs_the_compiler,
    on,
    pixels,
    same_gradients,
    settled,
    small,
    smallest,
)
from vaezoo._kernels.cpu.processor import IS_X86

pytestmark = needs_the_compiler


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def first(result):
    return first(result[0]) if isinstance(result, tuple) else result


WHOLE, STEPS = ["encode", "decode", "forward", "encoder", "decoder"], ["encode_step", "decode_step"]
CALLS = [("kl", name) for name in WHOLE] + [("wan", name) for name in WHOLE + STEPS]
# Tracing takes seconds for each call. These two go through all of a family's own code, without a cache and with one.
CALLS += [(kind, "forward") for kind in FAMILIES] + [(kind, "decode_step") for kind in FAMILIES if kind in CAUSAL]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        case(kind, name)
        if (kind, name) in (("kl", "decode"), ("wan", "encode_step"))
        else pytest.param(kind, name, marks=pytest.mark.slow)
        for kind, name in dict.fromkeys(CALLS)
    ],
)
@pytest.mark.quick_cases("kl")
def test_every_call_compiles_as_one_graph(kind, name, no_grad):
    vae, graphs = least(kind), Graphs()
    if name.startswith("decode"):
        args = [latents(vae, max(2, vae.arch.timing.later("decode")))]
    else:
        args = [pixels(vae, vae.arch.timing.next_safe(2))]
    if name in STEPS:
        args.append(vae.decode_step(latents(vae, settled(vae, 2)), {})[1] if name == "decode_step" else {})
    fn = vae if name == "forward" else getattr(vae, name)
    close(first(torch.compile(fn, fullgraph=True, backend=graphs)(*args)), first(fn(*args)))
    assert len(graphs.sizes) == 1


@pytest.mark.parametrize(("kind", "recording"), [("wan", True), ("cogvideox", False)])
@pytest.mark.slow
def test_graphs_do_not_grow_with_clip_length(kind, recording):
    graphs, plain = Graphs(), least(kind)
    vae = copy.deepcopy(plain).compile(fullgraph=True, backend=graphs)
    with torch.set_grad_enabled(recording):
        vae(pixels(vae, 17 if kind == "cogvideox" else 5))
        assert len(graphs.sizes) == 4  # A first and a later chunk, each way.
        for frames in (9, 25):
            close(vae(pixels(vae, frames))[0], plain(pixels(vae, frames))[0])
        _, cache = vae.decode_step(latents(vae, 5).requires_grad_(recording), {})
        vae.decode_step(latents(vae, 2).requires_grad_(recording), cache)
    assert len(graphs.sizes) == 4


@on("kl", "wan22", "dc")
@pytest.mark.slow
def test_dynamic_shapes_serve_many_resolutions(kind, no_grad):
    graphs, plain = Graphs(), least(kind)
    vae = copy.deepcopy(plain).compile(fullgraph=True, dynamic=True, backend=graphs)
    for sides in [(5, 7), (6, 11), (9, 6), (13, 13)]:
        x, z = pixels(vae, 1, latent=sides), latents(vae, 2, latent=sides)
        close(vae.encode(x).mean, plain.encode(x).mean)
        close(vae.decode(z), plain.decode(z))
    assert len(graphs.sizes) == (3 if kind == "wan22" else 2)


@on(*(kind for kind in FAMILIES if kind not in ("wan", "cogvideox") and small(kind).causal))
def test_the_other_families_compile_without_a_break_and_their_graphs_stop_growing(kind, no_grad):
    graphs, plain = Graphs(), least(kind)
    vae, counts = copy.deepcopy(plain).compile(fullgraph=True, backend=graphs), []
    period = 3 if vae.arch.usual_window else max(2, vae.arch.timing.span) * vae.arch.timing.later("decode")
    for frames in (settled(vae, 2 + period), settled(vae, 2 + 2 * period)):
        z = latents(vae, frames, batch=1, latent=(2, 3))
        close(vae.decode(z, window=vae.arch.usual_window), plain.decode(z, window=vae.arch.usual_window))
        counts.append(len(graphs.sizes))
    assert 0 < counts[0] == counts[1]


def test_a_compiled_call_with_a_budget_works_or_says_why_not(no_grad):
    vae = least("kl")
    z = latents(vae)
    budget, expected = smallest(vae, "decode", z.shape), vae.decode(z)
    close(torch.compile(vae.decode, backend="eager")(z, max_memory=budget), expected)
    with pytest.raises(vaezoo.BudgetError):
        torch.compile(vae.decode, backend="eager")(z, max_memory=1)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="vaezoo does not compile calls with max_memory"):
        torch.compile(vae.decode, fullgraph=True, backend="eager")(z, max_memory=budget)


@on(*FAMILIES, "wan22")
@pytest.mark.slow
def test_the_tracing_exporter_takes_dynamic_axes(kind, tmp_path, no_grad):
    import onnxruntime

    vae = least(kind)
    for name, make in (("encode", pixels), ("decode", latents)):
        # The tiles of a model that has them depend on the size, so only its batch is free.
        x, other = make(vae, 1), make(vae, 1, batch=3, latent=(4, 6) if vae.arch.tiled else (7, 5))
        axes = {"x": {0: "batch", x.ndim - 2: "height", x.ndim - 1: "width"}}
        torch.onnx.export(
            Call(vae, name).eval(), (x,), tmp_path / "a.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes
        )
        result = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": other.numpy()})[0]
        close(torch.from_numpy(result), first(getattr(vae, name)(other)), 1e-4)


@pytest.mark.slow
def test_a_copy_of_a_compiled_model_uses_its_own_weights(no_grad):
    vae = least("kl").compile(backend="eager")
    z = latents(vae)
    before, twin = vae.decode(z), copy.deepcopy(vae)
    twin.decoder.conv_out.bias.add_(1)
    close(twin.decode(z), before + 1)


@pytest.mark.slow
def test_dc_encoding_compiles_at_full_size_in_bfloat16(no_grad):
    vae = vaezoo.create("dc-ae-f32c32-sana-1.0", device="meta", dtype=torch.bfloat16)
    vae.encode = torch.compile(vae.encode, fullgraph=True, backend="eager")
    assert vae.encode(torch.empty(1, 3, 512, 512, device="meta", dtype=torch.bfloat16)).sample().shape == (
        1,
        32,
        16,
        16,
    )


@on("kl", "ltx")
@pytest.mark.slow
def test_layerwise_casting_works_and_compiles(kind, no_grad):
    from diffusers.hooks import apply_layerwise_casting

    vae, rounded = least(kind).bfloat16(), least(kind).bfloat16()
    apply_layerwise_casting(vae, torch.float8_e4m3fn, torch.bfloat16, skip_modules_pattern=())
    assert next(vae.decoder.conv_in.parameters()).dtype == torch.float8_e4m3fn
    rounded.load_state_dict({name: tensor.to(torch.bfloat16) for name, tensor in vae.state_dict().items()})
    z = latents(vae, 2)
    expected = rounded.decode(z)
    close(vae.decode(z), expected, 0.05)
    # Weights stored in float8 need no hook, and then nothing breaks the graph.
    rounded.load_state_dict(vae.state_dict(), assign=True)
    close(rounded.compile(fullgraph=True, backend="eager").decode(z.bfloat16()), expected, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_inductor_gives_the_same_loss_and_gradients(kind):
    plain = least(kind)
    vae = copy.deepcopy(plain).compile(fullgraph=True, options={"cpp.simdlen": 1})  # Scalar code compiles sooner.
    outputs = [model.decode(latents(plain, 1, batch=1)) for model in (vae, plain)]
    close(*outputs)
    for y in outputs:
        loss_of(y).backward()
    same_gradients(gradients(vae), gradients(plain))


@on("wan", "kl")
@pytest.mark.slow
def test_on_a_cpu_a_compiled_model_keeps_its_bands_and_winograd(kind, c_kernels, no_grad):
    plain = small(kind, **WIDE[kind])
    vae, z = copy.deepcopy(plain).compile(fullgraph=True), latents(plain, 1, batch=1, latent=(16, 16))
    torch._dynamo.utils.counters.clear()
    close(vae.decode(z), plain.decode(z), 1e-4)
    with torch.profiler.profile() as profile:
        close(vae.decode(z[..., :15, :]), plain.decode(z[..., :15, :]), 1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 0
    assert any("native_winograd" in event.key for event in profile.key_averages())
    assert "faster than compiling" in vae.explain("decode", z.shape).reason


@pytest.mark.skipif(not IS_X86, reason="Winograd's kernel is for x86")
@pytest.mark.slow
def test_a_compiled_training_step_keeps_winograd():
    plain = small("kl", block_out_channels=(64, 64), mid_block_add_attention=False)
    vae, z = copy.deepcopy(plain), latents(plain, batch=1, latent=(16, 16))
    vae.compile(fullgraph=True, backend="aot_eager")
    loss_of(plain.decode(z)).backward()
    with torch.profiler.profile() as profile:
        loss_of(vae.decode(z)).backward()
    same_gradients(gradients(vae), gradients(plain))
    assert {"vaezoo::winograd", "vaezoo::winograd_weight_gradient"} <= {event.key for event in profile.key_averages()}


class Call(torch.nn.Module):
    def __init__(self, vae, name):
        super().__init__()
        self.vae, self.name = vae, name

    def forward(self, x, cache=None):
        return getattr(self.vae, self.name)(x, *([] if cache is None else [cache]))


def free_axes(x):
    return {0: Dim.DYNAMIC, x.ndim - 2: Dim.DYNAMIC, x.ndim - 1: Dim.DYNAMIC}


@on("kl", "wan", "cogvideox", "dc", "taehv")
@pytest.mark.slow
def test_export_with_a_dynamic_batch_and_size(kind, no_grad):
    vae = least(kind)
    for half, make, frames in ((vae.encoder, pixels, 9), (vae.decoder, latents, 3)):
        frames = 8 if (kind, frames) == ("taehv", 9) else frames  # Its bare encoder takes whole groups.
        x, other = make(vae, frames), make(vae, frames, batch=3, latent=(7, 5))
        exported = torch.export.export(half, (x,), dynamic_shapes=(free_axes(x),)).module()
        close(first(exported(other)), first(half(other)))


@on("wan22", "cogvideox")
def test_the_streaming_step_exports(kind, no_grad):
    vae = least(kind)
    z, other = latents(vae, 2), latents(vae, 2, batch=3, latent=(7, 5))
    cache, other_cache = (vae.decode_step(t, {})[1] for t in (z, other))
    axes = (free_axes(z), {key: free_axes(entry) for key, entry in cache.items()})
    exported = torch.export.export(Call(vae, "decode_step"), (z, cache), dynamic_shapes=axes).module()
    torch.testing.assert_close(exported(other, other_cache), vae.decode_step(other, other_cache))


@on("kl", "dc")
@pytest.mark.slow
def test_an_onnx_decoder_matches(kind, tmp_path, no_grad):
    import onnxruntime

    vae = least(kind)
    z, other = latents(vae, 2), latents(vae, 2, batch=3, latent=(7, 5))
    z, axes = (other, None) if vae.causal else (z, (free_axes(z),))  # Symbolic sizes take a minute in 3-D.
    torch.onnx.export(vae.decoder, (z,), tmp_path / "decoder.onnx", dynamic_shapes=axes, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "decoder.onnx")
    result = session.run(None, {session.get_inputs()[0].name: other.numpy()})[0]
    close(torch.from_numpy(result), first(vae.decoder(other)), 1e-4)


@pytest.mark.parametrize("from_outside", [False, True])
@pytest.mark.quick_cases("False")
def test_a_hook_that_is_added_after_compiling_fires(from_outside, monkeypatch, no_grad):
    if from_outside and torch.__version__ < "2.13":  # There, torch.compile needs this setting for any module.
        monkeypatch.setattr(torch._dynamo.config, "skip_nnmodule_hook_guards", False)
    vae = small("kl", block_out_channels=(8,), mid_block_add_attention=False)
    decode = torch.compile(vae.decode, backend="eager") if from_outside else vae.compile(backend="eager").decode
    z = latents(vae, 1)
    before = decode(z, clamp=False)
    for shift, hook in ((1, lambda module, inputs, y: y + 1), (2, lambda module, inputs, y: y + 2)):
        handle = vae.decoder.conv_out.register_forward_hook(hook)
        close(decode(z, clamp=False), before + shift)
        handle.remove()
    close(decode(z, clamp=False), before)
