"""The models and calls that are compared. Weights are random: they do not change the time."""

import copy
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

import vaezoo
from vaezoo._families.family import arch_of
from vaezoo._families.ltx25.config import LTX25Arch
from vaezoo.diffusers._deriving import their_class
from vaezoo.diffusers._stock import stock_twin

from .rows import H3, LTX25, Row

Call = Callable[[Tensor], Tensor]
_NARROW: dict[str, dict[str, Any]] = {
    H3: {"block_out_channels": (64, 64, 64, 128, 128, 256), "decoder_num_attention_heads": 4},
    LTX25: {
        "decoder_stage_channels": (512, 256, 128, 128, 64),
        "decoder_stage_kernels": ((3, 3, 3), (3, 5, 5), (3, 5, 5), (3, 5, 5)),
        "encoder_block_out_channels": (128,) * 4,
    },
}
"""At H3's published widths, a CPU takes minutes for one tile. LTX-2.5's first windows are smaller too, since with the
published ones diffusers' scores for the smallest clip take over 10 GB for each head."""


def ours(row: Row, device: torch.device | str, dtype: torch.dtype) -> vaezoo.Autoencoder:
    torch.manual_seed(0)
    sizes = _NARROW[row.model] if row.section == "narrow" else {}
    return vaezoo.create(row.model, device=device, dtype=dtype, **sizes).train(row.task == "train")


def narrowed(row: Row, factor: int, device: torch.device | str, dtype: torch.dtype) -> vaezoo.Autoencoder:
    """With all of its layers, and `factor` times fewer channels."""
    config = vaezoo.create(row.model, device="meta").arch.to_config()
    widths = {key: value for key, value in config.items() if key.endswith("block_out_channels") and value}
    narrow = {key: [n // factor for n in value] for key, value in widths.items()}
    narrow |= {k: config[k] // factor for k in ("base_dim", "decoder_base_dim", "norm_num_groups") if config.get(k)}
    torch.manual_seed(0)
    return vaezoo.create(row.model, device=device, dtype=dtype, **narrow).eval()


def twin(vae: vaezoo.Autoencoder) -> vaezoo.Autoencoder:
    """Another model with the same weights."""
    with torch.device("meta"):
        model = vae.arch.build()
    model.load_state_dict(vae.state_dict(), assign=True)
    return model.train(vae.training)


def theirs(vae: vaezoo.Autoencoder) -> Any:
    """diffusers' model, sharing the weights of ours."""
    return stock_twin(vae)


def diffusers_has(vae: vaezoo.Autoencoder) -> bool:
    return their_class(vae.arch.config_class) is not None


def channels_last(model: nn.Module) -> Any:
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.ndim in (4, 5):
            weight.data = weight.data.contiguous(
                memory_format=torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
            )
    return model


def compiled(model: nn.Module) -> Any:
    model = channels_last(model)
    model.encoder.compile()
    model.decoder.compile()
    return model


def input_of(vae: vaezoo.Autoencoder, row: Row) -> Tensor:
    shape: Any = (row.batch, vae.pixel_channels, *[1] * (vae.arch.has_frame_axis and len(row.size) == 2), *row.size)
    shape = vae.latent_shape(shape) if row.task in ("decode", "stream") else shape
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 2 - 1).to(vae.device, vae.dtype)


def call(model: Any, task: str, **options: Any) -> Call:
    """The same work in either library, on our pixels. A training step is a forward and a backward pass."""

    def encode(x: Tensor) -> Tensor:
        result = model.encode(x, **options)[0]
        return result if isinstance(result, Tensor) else result.mode()

    def decode(z: Tensor, *timestep: Tensor) -> Tensor:
        seeded = {"generator": torch.Generator(z.device).manual_seed(0)} if draws_noise else {}
        result = model.decode(z, *timestep, **seeded, **options)
        return result if isinstance(result, Tensor) else result[0]

    def train(x: Tensor) -> Tensor:
        y = model(x)[0]
        (y - x).square().mean().backward()
        model.zero_grad()
        return y

    arch = (
        arch_of({**model.config, "_class_name": type(model).__name__})
        if isinstance(model, diffusers.ModelMixin)
        else None
    )
    draws_noise = isinstance(arch or model.arch, LTX25Arch)

    def run(x: Tensor) -> Tensor:
        work: Any = {"encode": encode, "decode": decode, "train": train}[task]
        if arch is not None and task != "train" and not draws_noise:
            work = arch.in_diffusers("encode" if task == "encode" else "decode", work, x.shape)
        with torch.set_grad_enabled(task == "train"):
            return work(x).detach()

    return run


def disagreement(y: Tensor, expected: Tensor) -> float:
    """The largest difference, over the larger of 1 and the largest value."""
    gap = (y.float() - expected.float()).abs().max() / expected.float().abs().max().clamp_min(1)
    return gap.nan_to_num(float("inf")).item()
