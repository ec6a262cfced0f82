"""What a decode on a GPU costs the host: planning it, its Python calls, and its time with kernels that do nothing."""

import contextlib
import functools
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import diffusers
import einops
import torch

import vaezoo
from tests import fake_gpu
from vaezoo._measure import timed

from . import allocator, contenders
from .rows import Row

_COUNTED = tuple(str(Path(package.__file__ or "").parent) for package in (vaezoo, diffusers, einops, torch.nn))


def calls(row: Row, *_: Any) -> dict[str, Any]:
    """Of Python and built-in functions, made from the two libraries, einops or `torch.nn`. On the meta device."""
    vae = contenders.ours(row, "meta", torch.bfloat16)
    z, models = contenders.input_of(vae, row), {"vaezoo": vae, "diffusers": contenders.theirs(vae)}
    with vaezoo.backend("triton"):
        found = {name: _calls_in(functools.partial(contenders.call(m, "decode"), z)) for name, m in models.items()}
    return found | {"ratio": found["vaezoo"]}


def _calls_in(decode: Callable[[], object]) -> int:
    callers = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event in ("call", "c_call") and (caller := frame if event == "c_call" else frame.f_back):
            callers.append(caller.f_code.co_filename)

    for _ in range(2):
        decode()
    sys.setprofile(note)
    try:
        decode()
    finally:
        sys.setprofile(None)
    return sum(file.startswith(_COUNTED) for file in callers)


def seconds(row: Row, args: Namespace, *_: Any) -> dict[str, Any]:
    """On the simulated GPU, where a kernel takes no time."""
    times: dict[str, list[float]] = {"diffusers": [], "vaezoo": []}
    with allocator.model(row) as (vae, z):
        models = {"diffusers": contenders.theirs(vae), "vaezoo": vae}
        decoders = {name: contenders.call(model, "decode") for name, model in models.items()}
        decoders["vaezoo"](z)  # The kernels check themselves, for which they need values.
        with fake_gpu.host_only():
            for _round in range(2 + 10 * args.repeats):
                for name, decode in decoders.items():
                    times[name].append(timed(functools.partial(decode, z), z.device)[0])
    found = {name: statistics.median(rounds[2:]) for name, rounds in times.items()}
    return found | {"ratio": found["vaezoo"] / found["diffusers"]}


def planning(row: Row, args: Namespace, *_: Any) -> dict[str, Any]:
    """The seconds that planning a new shape takes, by default and to refuse a budget, without and with gradients."""

    def plan(fresh: vaezoo.Autoencoder, refuses: bool, backward: bool) -> None:
        with contextlib.suppress(vaezoo.BudgetError):
            fresh.explain("decode", z.shape, 0 if refuses else None, backward=backward)

    kinds = {"default": (False, False), "refusal": (True, False)}
    kinds |= {"backward": (False, True), "backward_refusal": (True, True)}
    found = {}
    with allocator.model(row) as (vae, z):
        for name, kind in kinds.items():
            twins = (contenders.twin(vae).requires_grad_(False) for _ in range(args.repeats))
            found[name] = statistics.median(timed(functools.partial(plan, one, *kind), z.device)[0] for one in twins)
    return found | {"ratio": max(found.values())}
