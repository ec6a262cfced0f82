"""Check a published model against diffusers, on its trained weights and a photograph.

    python examples/check_published.py qwen-image-vae [PHOTOGRAPH]

Each library loads the same files by itself. The exit code is 1 if they differ by more than the tolerance, and
by more than float32's rounding explains.
"""

import argparse
import copy
import math
import sys
from importlib import resources
from pathlib import Path
from typing import Any

import crops
import diffusers
import torch
from torch import Tensor

import vaezoo
from vaezoo._registry import RECORDS

TOLERANCE = 1e-4
"""Of the largest difference, over the larger of 1 and the largest value."""


def difference(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp_min(1)).nan_to_num(math.inf).item()


def psnr(y: Tensor, x: Tensor) -> float:
    return 10 * math.log10(4 / (y.clamp(-1, 1) - x).square().mean().item())


def encoded(model: Any, x: Tensor) -> Tensor:
    result = model.encode(x)[0]
    return result if isinstance(result, Tensor) else result.mode()


@torch.no_grad()
def check(name: str, photograph: Path, device: str) -> bool:
    torch.backends.cudnn.allow_tf32 = False
    ours, record = vaezoo.load(name, device=device), RECORDS[name]
    kind = getattr(diffusers, record.config["_class_name"])
    theirs = kind.from_pretrained(record.repo, subfolder=record.subfolder or "").to(device)
    x = crops.read_image(photograph, ours.pixel_channels)[None, ..., :512, :512].to(device) / 127.5 - 1
    height, width = (n // ours.spatial_factor * ours.spatial_factor for n in x.shape[-2:])
    x = x[..., :height, :width]
    inputs = {"photograph": x if ours.causal else x[:, :, 0]}
    if ours.causal:
        inputs["panning clip"] = torch.cat([x.roll(-t, -1)[..., :128, :128] for t in range(17)], 2)
    agree = True
    for label, x in inputs.items():
        z = encoded(theirs, x)
        (y, posterior), expected = ours(x), theirs.decode(z).sample
        gaps = difference(posterior.mean, z), difference(ours.decode(z), expected)
        print(f"{label}: largest difference {gaps[0]:.2g} in the latents and {gaps[1]:.2g} in the decoding")
        print(f"{label}: PSNR {psnr(y, x):.2f} dB; diffusers {psnr(expected, x):.2f} dB")
        rounding = 0.0
        if gaps[0] > TOLERANCE:  # Some trained encoders, such as SDXL's, amplify float32's rounding beyond that.
            rounding = difference(z, encoded(copy.deepcopy(theirs).cpu().double(), x.cpu().double()).to(z))
            print(f"{label}: diffusers' latents differ by {rounding:.2g} from its own in float64")
        agree &= gaps[0] <= max(TOLERANCE, 2 * rounding) and gaps[1] <= TOLERANCE
    print("they agree" if agree else "they differ")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[name for name, record in RECORDS.items() if record.repo], metavar="MODEL")
    parser.add_argument("photograph", type=Path, nargs="?", default=resources.files("vaezoo") / "_data" / "sample.jpg")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    try:
        sys.exit(not check(args.model, args.photograph, args.device))
    except (vaezoo.VaezooError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
