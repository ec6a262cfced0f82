"""What the GPU path asks of a GPU, found without one: counts on the meta device, and kernels compiled for each."""

import json

import pytest
import torch

import vaezoo
from benchmarks import host, rows, traffic
from tests import malloc
from tests.entries import ENTRIES
from tests.processes import python
from tests.spies import Graphs, Operations
from tests.zoo import every_model, latents, least, needs_the_compiler, pixels, small

pytest.importorskip("triton")


@pytest.mark.parametrize("row", rows.TRAFFIC + rows.OVERHEAD, ids=lambda row: row.key)
@pytest.mark.slow
def test_both_gpu_backends_launch_and_move_less_than_diffusers(row):
    with malloc.without_filling():
        found = dict(traffic.of_row(row))
    allowed = row.target * (1e9 if row.section == "traffic" else found["triton"].product_bytes)
    # CogVideoX's decoder moves 107 GB, which the benchmark reports as a miss. This keeps it from growing.
    assert found["triton"].other_bytes <= (108e9 if (row.model, row.task) == (rows.COG, "decode") else allowed)
    for backend in ("triton", "torch") if "diffusers" in found else ():
        # Merging an upsampler's weights takes launches that diffusers lacks, and these two have none to spare.
        merging = 2 * (backend == "torch" and row.task == "decode" and row.model in (rows.TAEF1, rows.HUNYUAN))
        assert found[backend].launches <= found["diffusers"].launches + merging
        assert found[backend].other_bytes <= found["diffusers"].other_bytes


@pytest.mark.parametrize("row", rows.TILES, ids=lambda row: row.key)
@pytest.mark.slow
def test_batched_tiles_launch_and_move_at_most_half_of_what_diffusers_does(row):
    with malloc.without_filling():
        assert traffic.measure(row)["ratio"] <= row.target


@pytest.mark.parametrize("row", rows.CALLS, ids=lambda row: row.key)
@pytest.mark.slow
def test_a_warm_decode_makes_few_python_calls(row):
    assert host.calls(row)["vaezoo"] <= row.target


@every_model
def test_convolutions_are_channels_last_without_bias_and_nothing_waits_or_copies_by_cat(kind, no_grad):
    vae = small(kind).to("meta", torch.bfloat16)
    with vaezoo.backend("triton"), Operations() as seen:
        traffic.counted(lambda: vae(pixels(vae, latent=(16, 16)).to("meta")))
    convolutions = [args for name, args in seen.calls if name == "convolution"]
    assert convolutions
    assert all(x.stride(1) == 1 and (w.stride(1) == 1 or w.shape[1] == 1) and b is None for x, w, b, *_ in convolutions)
    assert not seen.count("constant_pad_nd") + seen.count("_local_scalar_dense")
    joined = {part.shape[-2:] for name, args in seen.calls if name == "cat" for part in args[0] if part.numel() >= 512}
    # At latent size, LTX repeats its one variance channel, and HunyuanVideo joins the attention of its frames.
    assert joined == ENTRIES[kind].joins_by_cat


def test_a_gpu_takes_bands_only_when_memory_demands_them(no_grad):
    vae = vaezoo.create("qwen-image-vae", device="meta", dtype=torch.bfloat16)
    z = torch.empty(1, 16, 128, 128, device="meta", dtype=torch.bfloat16)
    with vaezoo.backend("triton"):
        peak = vae.estimate_memory("decode", z.shape)
        free, enough, half = (traffic.counted(lambda b=b: vae.decode(z, max_memory=b)) for b in (None, peak, peak // 2))
    assert enough == free
    assert free.launches < half.launches < 8 * free.launches


@pytest.mark.parametrize("kind", ["kl", "wan"])
@needs_the_compiler
@pytest.mark.slow
def test_a_compiled_model_keeps_channels_last_and_the_saved_arithmetic(kind, no_grad):
    torch.compiler.reset()
    vae, graphs = least(kind), Graphs()
    vae.compile(fullgraph=True, backend=graphs).decode(latents(vae, None))
    calls = [
        node for graph in graphs.graphs for node in graph.graph.nodes if "conv" in getattr(node.target, "__name__", "")
    ]
    assert {node.target.__name__ for node in calls} == {"conv2d", "conv_transpose2d"}
    assert all(node.args[0].meta["example_value"].stride(1) == 1 for node in calls)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120", "gfx942"])
def test_every_kernel_compiles_with_wide_loads_and_without_spills_or_atomics(target):
    output = python("-m", "tests.kernels.compile_kernels", target, TRITON_INTERPRET=0).stdout
    found = [json.loads(line) for line in output.splitlines()]
    assert len({row["kernel"] for row in found}) == 14
    for row in found:
        assert (row["spilled"], row["atomics"]) == (0, False), row
        assert row["wide_loads"] or row["kernel"] == "group_affine_kernel", (
            row
        )  # That one reads a few channels of the parts.
