"""Show each step of a diffusers pipeline through a tiny decoder.

python examples/preview.py stable-diffusion-v1-5/stable-diffusion-v1-5 sd15-vae "a cat" steps/
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch

import vaezoo
import vaezoo.data


def previewer(tiny: vaezoo.Autoencoder, folder: Path, size: tuple[int, ...]) -> Callable[..., dict[str, Any]]:
    """A `callback_on_step_end` that writes a picture of each step. Of a video, that is the first frame."""

    def write_preview(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        latents = tiny.denormalize(tensors["latents"][:1], size=size)
        vaezoo.data.write(
            folder / f"step-{step:03}.png", tiny.decode(latents[:, :, 0] if latents.ndim == 5 else latents)[0]
        )
        return tensors

    return write_preview


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pipeline", help="a hub repo or a folder")
    parser.add_argument("vae", help="the name of its autoencoder, from `vaezoo list`")
    parser.add_argument("prompt")
    parser.add_argument("output", type=Path, help="a folder for the pictures")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--frames", type=int, help="for a video pipeline")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if (name := vaezoo.preview_for(args.vae)) is None:
        parser.error(f"there is no tiny decoder for {args.vae}")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = diffusers.DiffusionPipeline.from_pretrained(args.pipeline, torch_dtype=dtype).to(device)
    length = {"num_frames": args.frames} if args.frames else {}
    size = (*length.values(), args.size, args.size)
    callback = previewer(vaezoo.load(name, device=device, dtype=dtype), args.output, size)
    pipe(
        prompt=args.prompt,
        height=args.size,
        width=args.size,
        num_inference_steps=args.steps,
        callback_on_step_end=callback,
        **length,
    )
    print(f"wrote {args.steps} pictures to {args.output}")


if __name__ == "__main__":
    main()
