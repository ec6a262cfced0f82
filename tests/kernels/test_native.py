"""The CPU's kernels in C: their values at every width of vector, their building, and life without them."""

import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import vaezoo
from tests.kernels.native_cases import check_case
from tests.media import vaezoo_command
from tests.processes import python
from tests.spies import Operations
from tests.zoo import WIDE, both_ways, call, close, every_family, input_for, latents, noise, on, small, smallest
from tests.zoo import working_memory as peak_beside_output
from vaezoo._kernels.cpu.native import building, library, norms
from vaezoo._kernels.torch_private import processor_features

pytestmark = pytest.mark.usefixtures("no_grad")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs GCC.")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Nothing is loaded or cached yet. Gives the cache's folder."""
    monkeypatch.setattr(library, "_loaded", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "vaezoo"


def wide_case(kind, direction="decode"):
    vae = small(kind, **WIDE[kind])
    return vae, input_for(
        vae, direction, 3 if kind == "cogvideox" else 2, batch=1, latent=(17, 19) if kind == "kl" else (9, 7)
    )


def test_random_cases_equal_the_formulas(c_kernels, threads):
    for seed in range(40):
        check_case(c_kernels, seed)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "feature", "lanes"), [("", "sse2", 4), ("-mavx2 -mfma", "avx2", 8), ("-mavx512f", "avx512_f", 16)]
)
def test_each_width_of_vector_that_this_processor_has(flags, feature, lanes):
    if platform.machine() != "x86_64" or not processor_features().get(feature):
        pytest.skip(f"This processor has no {feature}.")
    assert (
        python("-m", "tests.kernels.native_cases", "-march=x86-64", *flags.split()).stdout == f"{lanes} lanes passed\n"
    )


@on_linux
@pytest.mark.slow
def test_no_case_touches_memory_that_is_not_its_own():
    import resource

    if {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)} != {resource.RLIM_INFINITY}:
        pytest.skip("AddressSanitizer reserves terabytes, which a limit on this process's memory forbids.")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("GCC's AddressSanitizer is not installed.")
    flags = "-march=native", "-fsanitize=address"
    result = python(
        "-m", "tests.kernels.native_cases", *flags, CC="gcc", LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0"
    )
    assert "passed" in result.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_activations_hold_at_the_extremes_and_keep_nan(activation, dtype, c_kernels):
    x = (
        torch.tensor([-1e4, -100, -20, -3, -0.0, 1e-3, 3, 20, 100, 1e30, torch.inf, torch.nan])
        .to(dtype)
        .view(1, -1, 1, 1)
    )
    y = norms.normalised(c_kernels, x, norms.of_activation(activation=activation))
    expected = getattr(torch.nn.functional, activation)(x.double()).to(dtype)
    torch.testing.assert_close(y, expected, rtol=3e-7, atol=1e-30, equal_nan=True)


def test_a_pixel_of_zeros_stays_zero(c_kernels):
    norm = norms.of_pixel_norm(weight=torch.ones(96), shift=None, eps=0.0, activation=None)
    assert not norms.normalised(c_kernels, torch.zeros(1, 96, 2, 2), norm).any()


@every_family
@both_ways
@pytest.mark.quick_cases("decode")
def test_wide_models_give_the_formulas_values_within_a_small_budget(kind, direction, c_kernels):
    vae, x = wide_case(kind, direction)
    with vaezoo.backend("torch"):
        expected = call(vae, direction, x)
    with Operations() as seen:
        close(call(vae, direction, x), expected, 1e-4)
    assert seen.count("native_winograd") or (kind, direction) == ("h3", "decode")
    budget = 2 * smallest(vae, direction, x.shape)
    assert peak_beside_output(vae, direction, x, max_memory=budget) <= budget


@on("kl", "wan", "taesd")
def test_norms_activations_and_shortcuts_are_fused(kind, c_kernels, monkeypatch):
    vae = small(kind, **WIDE[kind]).prepack()
    z = latents(vae, None, batch=1, latent=(16, 16))
    with Operations() as seen:
        vae.decode(z)
    calls = [args for name, args in seen.calls if name == "native_winograd"]
    with_activation = sum(args[-1] is not None for args in calls)
    with_shortcut = sum(bool(args[3]) for args in calls)
    assert with_activation >= len(calls) / 2
    assert with_shortcut >= len(calls) / 5
    assert seen.count("native_norm") <= 1  # That of attention.


@pytest.mark.parametrize(("features", "takes_c"), [("zen-3", True), ("zen-4", True), ("sapphire-rapids", False)])
def test_bfloat16_is_left_to_matrix_units(features, takes_c, processor, c_kernels):
    processor(features)
    vae = small("kl", **WIDE["kl"]).bfloat16()
    with Operations() as seen:
        vae.decode(latents(vae, batch=1, latent=(16, 16)))
    assert bool(seen.count("native_winograd")) == takes_c


def test_a_bias_that_is_too_short_is_an_error(c_kernels):
    vae, z = wide_case("kl")
    vae.decoder.up_blocks[-1].resnets[-1].conv2.bias = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(vaezoo.ShapeError, match=r"shape \(3,\) for"):
        vae.decode(z)


def test_the_threads_are_those_that_torch_was_given(c_kernels, threads, monkeypatch):
    vae, z = wide_case("kl")
    counts, run = [], library.Library.run
    monkeypatch.setattr(library.Library, "run", lambda *given: counts.append(given[-1]) or run(*given))
    results = []
    for count in (1, 3):
        threads(count)
        counts.clear()
        results.append(vae.decode(z))
        assert max(counts) == count
    close(*results)


@pytest.mark.slow
def test_a_tracer_sees_the_kernels(c_kernels):
    vae, z = wide_case("kl")
    traced = make_fx(lambda z: vae.decode(z))(z)
    other = noise(*z.shape, seed=5)
    close(traced(other), vae.decode(other))


@on_linux
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PATH": "", "CC": ""}, "no C compiler is installed"),
        ({"CC": "no-such-compiler"}, "could not be compiled.*no-such-compiler"),
        ({"CC": "false"}, "the C compiler false failed"),
        ({"XDG_CACHE_HOME": os.devnull}, "could not be compiled.*Not a directory"),
        pytest.param({"CC": "gcc -D__builtin_sqrtf=__builtin_fabsf"}, "norm differs", marks=pytest.mark.slow),
    ],
)
def test_without_the_kernels_torchs_operators_run_and_explain_says_why(variables, cause, fresh, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    vae = small("kl", **WIDE["kl"])
    z = latents(vae, batch=1, latent=(8, 8))
    with Operations() as seen:
        y = vae.decode(z)
    assert not [name for name, _ in seen.calls if name.startswith("native_") and name != "native_group_norm"]
    assert re.search(f"kernels in C are not used, because .*{cause}", vae.explain("decode", z.shape).reason)
    with vaezoo.backend("torch"):
        close(y, vae.decode(z), 1e-4)


@pytest.mark.slow
def test_check_says_why(without_c, capsys):
    assert vaezoo_command("check", "demo-vae", "--size=16", "--device=cpu") == 0
    assert "not used, because a test has switched them off" in capsys.readouterr().out
    assert vaezoo_command("check", "demo-vae", "--size=16", "--device=cpu", "--json") == 0
    assert "switched them off" in json.loads(capsys.readouterr().out)["without_c"]


@on_linux
@pytest.mark.slow
def test_processes_build_at_once_and_a_damaged_library_is_built_again(fresh):
    program = "from vaezoo._kernels.cpu.native import library; print(library.why_unavailable())"
    with ThreadPoolExecutor() as pool:
        assert [result.stdout for result in pool.map(lambda _: python("-c", program), range(3))] == ["None\n"] * 3
    assert sorted(file.suffix for file in fresh.iterdir()) == [".sha256", ".so"]
    path = building.built()
    inode = path.stat().st_ino
    assert building.built().stat().st_ino == inode
    path.write_bytes(path.read_bytes()[:5000])
    assert python("-c", program).stdout == "None\n"


@on_linux
@pytest.mark.slow
def test_another_source_or_processor_gets_another_library(fresh, monkeypatch, tmp_path):
    paths = {building.built(), building.built(["-DANOTHER_FEATURE"])}
    (tmp_path / "kernels.c").write_bytes(building.SOURCE.read_bytes() + b"\n")
    monkeypatch.setattr(building, "SOURCE", tmp_path / "kernels.c")
    assert len(paths | {building.built()}) == 3
