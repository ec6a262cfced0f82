"""The model as the commands use it: on the best device, and streaming clips of any length in any family."""

import functools
import hashlib
import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._checkpoints.tensorfile import raw_bytes
from .._errors import UsageError
from .._kernels.cpu.pages import keep_freed_memory
from .._kernels.devices import best_device
from .._latents import Posterior
from .._loading import load, usable_device
from .._run.budgets import parse_bytes

CHUNK = 8
"""Frames after a clip's first: CogVideoX needs this many, and the others do not mind."""


class Codec:
    def __init__(self, args: Namespace, fingerprint: bool) -> None:
        self.name, self.device = args.model, usable_device(args.device or best_device())
        self._options: dict[str, Any] = {"max_memory": args.max_memory and parse_bytes(args.max_memory)}
        self.vae = load(args.model, like=args.like).requires_grad_(False)
        self.fingerprint = self._fingerprint() if fingerprint else ""
        self.vae.to(self.device, getattr(torch, args.dtype))
        if self.device.type == "cpu":
            keep_freed_memory()
        if args.max_memory is None:  # Packed weights are memory that a budget does not count.
            self.vae.prepack()
        if args.compile:
            self.vae.compile()

    @functools.cached_property
    def statistics(self) -> dict[str, Any] | None:
        """As JSON has them."""
        try:
            known = self.vae._known_statistics(conditioning=False)
        except UsageError:
            return None
        mean, std = (v.tolist() if isinstance(v, Tensor) else list(v) for v in (known.mean, known.std))
        return {"mean": mean, "std": std, "scale": known.scale, "patch": list(known.patch)}

    def encode(self, images: Tensor) -> Posterior:
        return self.vae.encode(images, output_device="cpu", **self._options)

    def decode(self, z: Tensor) -> Tensor:
        return self.vae.decode(z, output_device="cpu", **self._options)

    def chunks(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Frames joined to the runs, (C, T, H, W), that `encode_chunk` takes."""
        source, later = iter(frames), max(CHUNK, self.vae.temporal_factor) if self.vae.causal else 1
        size = later + self.vae.causal
        while chunk := list(itertools.islice(source, size)):
            yield torch.stack(chunk, 1)
            size = later

    def encode_chunk(self, x: Tensor, cache: dict[str, Tensor]) -> tuple[Posterior, dict[str, Tensor]]:
        """(C, T, H, W) to a posterior without a batch axis. A last, short chunk is filled with its last frame."""
        if not self.vae.causal:
            return Posterior(*(part.transpose(0, 1) for part in self.encode(x.transpose(0, 1)))), cache
        timing, frames = self.vae.arch.timing, x.shape[1]
        missing = -frames % timing.later("encode") if cache else timing.next_safe(frames) - frames
        x = torch.cat([x, x[:, -1:].expand(-1, missing, -1, -1)], 1)
        posterior, cache = self.vae.encode_step(x[None], cache, output_device="cpu", **self._options)
        return Posterior(posterior.mean[0], posterior.logvar[0]), cache

    def decode_chunk(self, z: Tensor, cache: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.vae.causal:
            return self.decode(z.transpose(0, 1)).transpose(0, 1), cache
        y, cache = self.vae.decode_step(z[None], cache, output_device="cpu", **self._options)
        return y[0], cache

    def latent_chunks(self, frames: int) -> Iterator[slice]:
        sizes = self.vae.arch.timing.sizes("decode", frames, True, 2) if self.vae.causal else [1] * frames
        return (slice(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes)))

    def _fingerprint(self) -> str:
        """Of the weights in float32 under our names, so that neither the layout nor --dtype changes it."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.vae.state_dict().items()):
            digest.update(name.encode())
            digest.update(raw_bytes(tensor))
        return digest.hexdigest()
