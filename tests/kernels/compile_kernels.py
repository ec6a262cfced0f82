"""Compiles every Triton kernel for a GPU that need not be there: `python -m tests.kernels.compile_kernels TARGET`.

It prints one JSON line for each kernel. It has a process of its own, because the interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vaezoo._kernels.torch.cells import Cell
from vaezoo._kernels.triton import TRITON, group_moments, group_norm, launching, pixel_norm, rotation, window_attention
from vaezoo._kernels.triton.self_check import Examples

WIDE_LOAD = re.compile(r"ld\.global\S*\.v(4\.b32|8\.b32|2\.b64|4\.b64)")
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}


def launches():
    """The arguments of each kernel in a bfloat16 model, with all of its options."""
    found, make = [], Examples(torch.device("cpu"), torch.bfloat16)
    for module in (launching, group_moments, rotation, window_attention):
        module.launch = lambda kernel, _, __, *given, **constants: found.append((kernel, given, constants))

    def run(function, *arguments, **keywords):
        return function.__wrapped__(*arguments, **keywords)  # Without the check on first use.

    x, vector, affine = make.map(), make.values(96), make.values(4, 2, 96).float()
    run(TRITON.finish.run, x, bias=vector, residual=x, activation="silu", out=make.place())
    run(TRITON.gate.run, make.map(192), bias=make.values(192), activation="silu")
    for width in (96, 1152):
        y, layer = (
            make.map(width),
            {"weight": make.values(width), "shift": make.values(width), "eps": 1e-5, "activation": "silu"},
        )
        run(pixel_norm.pixel_norm_forward, y, **layer, bias=layer["weight"], shortcut=y, total=y, residual=y)
        run(pixel_norm.pixel_norm_backward, y, **layer, grad=y)
    layer = {"groups": 32, "weight": vector, "shift": vector, "eps": 1e-6}
    run(TRITON.group_affine.run, run(TRITON.moments.run, x, bias=vector, shortcut=x, total=x), **layer, bias=vector)
    coarse = make.map(height=3, width=5)
    run(
        TRITON.scale_shift.run,
        x,
        affine=affine,
        activation="silu",
        scale_map=coarse,
        shift_map=coarse,
        out=make.place(),
    )
    run(group_norm.group_norm_backward, x, **layer, grad=x, affine=affine, activation="silu")
    run(
        TRITON.fold.run, make.map(48, 3, 12, 20), cell=Cell(2, 2), channels=96, lead=1, bias=make.values(48), residual=x
    )
    run(
        TRITON.unfold.run,
        make.map(192, 2, 3, 5),
        cell=Cell(2, 2),
        channels=96,
        skip=2,
        bias=make.values(192),
        residual=x,
    )
    run(TRITON.fill_border, make.map(), pad=(1, 1, 1, 1), modes=("reflect", "reflect"))
    y = make.map(256, 11, 12, 16)
    turns = make.values(16, 32, 2).float()
    run(TRITON.rotated_heads.run, y, turns=turns, weight=make.values(64), eps=1e-6, first_row=5)
    run(TRITON.window_attention.run, y, keys=y, values=y, window=(11, 11, 11), head=64, first_row=0)
    return found


def source_of(kernel, arguments, constants):
    """With the types and the alignments that Triton's launcher would find."""
    known, aligned = {}, {}

    def typed(value, path, specialised):
        if isinstance(value, tuple):
            return tuple(typed(item, (*path, i), specialised) for i, item in enumerate(value))
        if value is None or (isinstance(value, int) and value == 1 and specialised):
            known[path] = value
            return "constexpr"
        if isinstance(value, float):
            return "fp32"
        if specialised and (value.data_ptr() if isinstance(value, torch.Tensor) else value) % 16 == 0:
            aligned[path] = [["tt.divisibility", 16]]
        return TYPES[value.dtype] if isinstance(value, torch.Tensor) else "i32"

    signature = {p.name: typed(value, (p.num,), not p.do_not_specialize) for p, value in zip(kernel.params, arguments)}
    for parameter in kernel.params[len(arguments) :]:
        signature[parameter.name], known[parameter.num,] = "constexpr", constants[parameter.name]
    return ASTSource(kernel, signature, known, aligned)


def report(compiled, target):
    if target.backend == "hip":
        code = compiled.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", code)[1])
        return {"wide_loads": "load_dwordx4" in code, "spilled": spilled, "atomics": "atomic" in code}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(tool, capture_output=True, text=True, check=True).stdout
    code = compiled.asm["ptx"]
    return {
        "wide_loads": bool(WIDE_LOAD.search(code)),
        "spilled": sum(int(n) for n in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)),
        "atomics": bool(re.search(r"\b(atom|red)\.global", code)),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }


if __name__ == "__main__":
    name = sys.argv[1]
    target = (
        GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    )
    for kernel, arguments, constants in launches():
        options = {"num_warps": constants.get("num_warps", launching.WARPS), "enable_fp_fusion": True}
        compiled = triton.compile(source_of(kernel, arguments, constants), target, options)
        print(json.dumps({"kernel": kernel.__name__} | report(compiled, target)), flush=True)
