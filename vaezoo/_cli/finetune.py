"""`vaezoo finetune`."""

from argparse import Namespace

import torch

from .._loading import computing_device
from ..training._recipe import Run
from . import ranks


def run(args: Namespace) -> int:
    device = computing_device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with ranks.joined("nccl" if device.type == "cuda" else "gloo"):
        Run(args, device, *ranks.rank_and_world()).train()
    return 0
