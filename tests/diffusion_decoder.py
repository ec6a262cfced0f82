"""A small LTX-2.5. Its decoder draws noise and takes whole clips, so it has tests of its own beside the shared laws."""

import torch

import vaezoo
from tests.zoo import noise

SMALL = {
    "latent_channels": 8,
    "patch_size": 2,
    "spatial_compression_ratio": 16,
    "decoder_head_dim": 16,
    "decoder_stage_channels": (32, 32, 16, 16, 16),
    "decoder_upsample_channel_reductions": (1, 2, 1, 1),
    "decoder_stage_depths": (1, 1, 1, 1, 2),
    "decoder_stage_kernels": ((3, 3, 1), (3, 3, 1), (1, 3, 1), (3, 3, 3)),
    "decoder_stage5_kernel": (3, 7, 3),
    "decoder_t_emb_dim": 8,
    "encoder_block_out_channels": (8, 8, 16, 16),
    "encoder_layers_per_block": (1,) * 5,
}
"""Its least latents are 2×3×1."""


def ltx25(name="ltx-2.5-vae", **overrides):
    """In eval mode, with no weight left at the 0 or 1 that would hide a misplaced one."""
    torch.manual_seed(0)
    vae = vaezoo.create(name, **(SMALL | overrides)).eval()
    with torch.no_grad():
        for tensor in vae.state_dict().values():
            if tensor.ndim == 1:
                tensor.add_(torch.rand_like(tensor) * 0.2 - 0.1)
    return vae


def latents(frames=2, rows=4, columns=1, batch=1):
    return noise(batch, SMALL["latent_channels"], frames, rows, columns)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def decode(vae, z, **options):
    return vae.decode(z, generator=seeded(), **options)
