"""`vaezoo finetune`."""

from argparse import Namespace

import torch

from .._kernels.devices import best_device
from .._loading import usable_device
from ..training._recipe import Run
from . import ranks


def run(args: Namespace) -> int:
    device = usable_device(args.device or best_device())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with ranks.joined("nccl" if device.type == "cuda" else "gloo"):
        Run(args, device, *ranks.rank_and_world()).train()
    return 0
