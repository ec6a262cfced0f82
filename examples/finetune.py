"""Fine-tune any vaezoo model on a folder of images and videos.

    python examples/finetune.py MODEL DATA OUT
    torchrun --nproc-per-node 8 examples/finetune.py MODEL DATA OUT

OUT gets model.safetensors, validation.png and state.pt. The same command resumes a run that was stopped, and ends at
the same weights as an unbroken one.
"""

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any

import crops
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

import vaezoo

STATE_FORMAT = 1
FREE_TO_CHANGE = {"data", "out", "validation", "workers", "save_every", "checkpointing", "compile"}
"""The arguments that may differ when a run resumes."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="anything that vaezoo.load takes")
    add("data", type=Path, help="a folder of images and videos")
    add("out", type=Path, help="a folder for the results")
    add("--validation", type=Path, help="a folder to measure PSNR on (default: every tenth file of DATA, up to 8)")
    add("--like", help="the published model that MODEL is like")
    add("--fresh", action="store_true", help="start from random weights; MODEL is then a name")
    add("--decoder-only", action="store_true", help="freeze the encoder, so that the latent space stays as it is")
    add("--steps", type=int, default=1000)
    add("--batch-size", type=int, default=4, help="images, or frames of clips, per process and pass")
    add("--accumulate", type=int, default=1, help="passes per step")
    add("--size", type=int, default=256, help="the side of the crops")
    add("--frames", type=int, default=9, help="the length of the clips, for a causal model")
    add("--augment", action="store_true", help="vary scale, direction and colour")
    add("--lr", type=float, default=1e-5, help="the peak learning rate")
    add("--loss", choices=["l1", "l2"], default="l1")
    add("--kl-weight", type=float, default=1e-6, help="against the reconstruction loss summed over a sample")
    add("--bf16", action="store_true", help="autocast")
    add("--checkpointing", action="store_true")
    add("--compile", action="store_true")
    add("--save-every", type=int, default=200, help="steps between saving and validating")
    add("--workers", type=int, default=0, help="processes that read files")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.accumulate, args.size, args.frames, args.save_every) < 1:
        parser.error("counts and sizes must be at least 1")
    return args


def split(args: argparse.Namespace) -> tuple[list[Path], list[Path]]:
    """The files to train and to validate on."""
    files = crops.find(args.data)
    held = crops.find(args.validation) if args.validation else files[::10][:8]
    if not files or not held:
        sys.exit(f"error: {args.validation if files else args.data} holds no images or videos.")
    return [file for file in files if file not in held] or files, held


def learning_rate(step: int, args: argparse.Namespace) -> float:
    warmup = min(1.0, (step + 1) / min(100, args.steps / 10))
    return args.lr * warmup * (1 + math.cos(math.pi * step / args.steps)) / 2


def loss_of(model: nn.Module, x: Tensor, args: argparse.Namespace) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=args.bf16):
        # The clamp would stop the gradient of every pixel that overshoots.
        recon, posterior = model(x, sample_posterior=True, clamp=False)
    error = (F.l1_loss if args.loss == "l1" else F.mse_loss)(recon.float(), x)
    return error + args.kl_weight * posterior.kl().mean() / x[0].numel()


@torch.no_grad()
def validate(vae: vaezoo.Autoencoder, files: list[Path], frames: int, picture: Path) -> float:
    """The mean PSNR. The picture shows the last frame of each file beside its reconstruction."""
    scores, rows = [], []
    for file in files:
        x = crops.read(file, vae.pixel_channels, frames)[None, :, :, :512, :512].to(vae.device) / 127.5 - 1
        y = vae(x if vae.causal else x[:, :, 0], pad=True)[0].clamp(-1, 1).view_as(x)
        scores.append(10 * math.log10(4 / max(F.mse_loss(y, x).item(), 1e-10)))
        rows.append(torch.cat([x, y], -1)[0, :3, -1])
    width = max(row.shape[-1] for row in rows)
    sheet = torch.cat([F.pad(row, (0, width - row.shape[-1])) for row in rows], 1)
    Image.fromarray(((sheet + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()).save(picture)
    return sum(scores) / len(scores)


def save_state(path: Path, state: dict[str, Any]) -> None:
    temporary = path.with_suffix(".partial")
    with open(temporary, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def resume(path: Path, settings: dict[str, Any], vae: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The number of steps already done."""
    if not path.exists():
        return 0
    state = torch.load(path, "cpu", weights_only=True)
    if state["format"] != STATE_FORMAT:
        sys.exit(f"error: {path} has the format {state['format']}, which needs a newer version of this script.")
    for key, value in state["settings"].items():
        if settings[key] != value:
            sys.exit(f"error: {path} is of a run with {key}={value}, not {settings[key]}. Use another OUT.")
    vae.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def train(args: argparse.Namespace, device: torch.device, rank: int, world: int) -> None:
    files, held = split(args)
    torch.manual_seed(args.seed)
    vae = vaezoo.create(args.model).to(device) if args.fresh else vaezoo.load(args.model, device=device, like=args.like)
    frames = args.frames if vae.causal else 1
    vae.latent_shape((1, vae.pixel_channels, *[frames] * vae.causal, args.size, args.size))  # Refuse a bad size now.
    for name, weight in vae.named_parameters():
        weight.requires_grad_(not (args.decoder_only and name.startswith(("encoder.", "quant_conv."))))
    vae.set_checkpointing(args.checkpointing)
    if args.compile:
        vae.compile()
    weights = [weight for weight in vae.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.lr, (0.9, 0.99), weight_decay=0, fused=True)
    settings = {key: value for key, value in vars(args).items() if key not in FREE_TO_CHANGE}
    settings |= {"processes": world, "files": len(files)}
    done = resume(args.out / "state.pt", settings, vae, optimizer)
    model: Any = nn.parallel.DistributedDataParallel(vae) if world > 1 else vae

    data = crops.Crops(files, vae.pixel_channels, args.size, frames, args.batch_size, args.seed, args.augment)
    numbers = range(done * args.accumulate * world + rank, args.steps * args.accumulate * world, world)
    batches = zip(numbers, torch.utils.data.DataLoader(data, None, sampler=numbers, num_workers=args.workers))
    progress = tqdm(range(done, args.steps), initial=done, total=args.steps, disable=rank > 0, mininterval=1)
    for step in progress:
        vae.train()
        optimizer.param_groups[0]["lr"] = learning_rate(step, args)
        for part in range(args.accumulate):
            number, x = next(batches)
            torch.manual_seed(hash((args.seed, number)) % 2**63)  # Nothing random has to be saved.
            with model.no_sync() if world > 1 and part < args.accumulate - 1 else contextlib.nullcontext():
                loss = loss_of(model, (x if vae.causal else x[:, :, 0]).to(device), args)
                (loss / args.accumulate).backward()
        if not nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            sys.exit(f"error: the gradient is not finite at step {step + 1}. The last saved state is kept.")
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
        if rank == 0 and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            vaezoo.save(vae, args.out / "model.safetensors")  # First, so that a finished state implies a model.
            state = {"format": STATE_FORMAT, "step": step + 1, "settings": settings, "model": vae.state_dict()}
            save_state(args.out / "state.pt", state | {"optimizer": optimizer.state_dict()})
            psnr = validate(vae.eval(), held, frames, args.out / "validation.png")
            progress.write(f"step {step + 1}: validation PSNR {psnr:.2f} dB")


def main() -> None:
    args = arguments()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device, rank, world)
    except (vaezoo.VaezooError, OSError) as error:
        sys.exit(f"error: {error}")
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
