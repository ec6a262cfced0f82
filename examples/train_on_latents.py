"""Cache the latents of captioned pictures, and train a tiny diffusion model on them for a few steps.

    torchrun --nproc-per-node 2 examples/train_on_latents.py pictures/ latents/

The caption of a.jpg is a.txt. The model is too small to draw anything: the point is the way from a folder to a loss.
"""

import argparse
import itertools
import os
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
from torch import Tensor, nn

import vaezoo
import vaezoo.data

CAPTION_BYTES, WIDTH = 64, 32


class Denoiser(nn.Module):
    """A UNet that attends to the bytes of a caption. A real one would attend to the output of a text encoder."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.unet = diffusers.UNet2DConditionModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=(32, 64),
            layers_per_block=1,
            cross_attention_dim=WIDTH,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        )

    def forward(self, noisy: Tensor, timesteps: Tensor, captions: list[str]) -> Tensor:
        text = torch.tensor([list(caption.encode()[:CAPTION_BYTES].ljust(CAPTION_BYTES)) for caption in captions])
        return self.unet(noisy, timesteps, self.embedding(text.to(noisy.device))).sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path, help="a folder of pictures and their captions")
    parser.add_argument("latents", type=Path, help="a folder for the cache")
    parser.add_argument("--model", default="sd-vae-ft-mse")
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2)
    args = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # Each process encodes its share. A second run finds all of it up to date.
    print(
        vaezoo.data.encode(
            args.model, args.pictures, args.latents, resolution=args.resolution, flip=True, rank=rank, world_size=world
        )
    )
    if world > 1:
        dist.barrier()
    dataset = vaezoo.LatentDataset(args.latents, details=True)

    denoiser, scheduler = Denoiser(len(dataset[0]["latents"])).to(device), diffusers.DDPMScheduler()
    model = nn.parallel.DistributedDataParallel(denoiser) if world > 1 else denoiser
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(rank)
    epochs = (dataset.batches(args.batch_size, seed=epoch, rank=rank, world_size=world) for epoch in itertools.count())
    batches = (batch for epoch in epochs for batch in torch.utils.data.DataLoader(dataset, batch_sampler=epoch))
    for step, batch in enumerate(itertools.islice(batches, args.steps), 1):
        latents = batch["latents"].to(device)
        noise, timesteps = torch.randn_like(latents), torch.randint(len(scheduler), (len(latents),), device=device)
        loss = nn.functional.mse_loss(
            model(scheduler.add_noise(latents, noise, timesteps), timesteps, batch["caption"]), noise
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
