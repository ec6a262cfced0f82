"""A model as the work on files uses it: on the best device, and streaming clips of any length in any family."""

import copy
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autoencoder import Autoencoder, checked_options
from .._errors import UsageError
from .._latents import Posterior
from .._loading import BOTH_HALVES, computing_device, floating_dtype, load, require_halves, shareable_name
from .._run.model import HALVES
from .._run.temporal_tiles import checked_window
from . import _fingerprints
from ._latent_files import Header
from ._options import Options
from ._sizing import Sizing

CHUNK = 8
"""Frames after a clip's first: CogVideoX needs this many, and the others do not mind."""


class Codec:
    """`model` must have the `halves`. It is a source for `vaezoo.load`, or the caller's model, which is not changed."""

    def __init__(
        self,
        model: Any,
        halves: Sequence[str],
        *,
        like: str | None = None,
        device: Any = None,
        dtype: Any = None,
        max_memory: int | str | None = None,
        compile: bool = False,
        window: Any = None,
        fingerprints: bool = False,
    ) -> None:
        budget = checked_options(max_memory).max_memory
        dtype = dtype and floating_dtype(getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype)
        if isinstance(model, Autoencoder):
            if like is not None:
                raise UsageError("like= is for a model that is given by its path. Pass it to vaezoo.load instead.")
            self.name = model._candidates[0] if len(model._candidates) == 1 else model.arch.config_class
            place, changes = device and computing_device(device), device or dtype or compile
            own = bool(changes or any(module.training for module in model.modules()))
            self.vae = copy.deepcopy(model).eval() if own else model
        else:
            place, own = computing_device(device), True
            self.vae, self.name = load(model, like=like), shareable_name(model)
        require_halves(self.name, halves, present=[h for h in BOTH_HALVES if getattr(self.vae, h) is not None])
        self.paths = [model] if isinstance(model, str | os.PathLike) else []
        weights = self.vae.state_dict() if fingerprints else {}
        self.fingerprint = _fingerprints.of_weights(weights)
        prefixes = tuple(f"{part}." for part in HALVES["encode"])
        self._uncast_encoder = {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}
        self._encoder_fingerprints = dict[torch.dtype, str]()
        if own:
            self.vae.requires_grad_(False).to(place, dtype)
            self.vae.prepack(budget is None)  # Packed weights are memory that a budget does not count.
        if compile:
            self.vae.compile()
        self.device = self.vae.device
        self.window = window or self.vae.arch.usual_window
        if self.window:
            checked_window(self.vae.arch, self.window)
        self._options: dict[str, Any] = {"max_memory": budget, "output_device": "cpu"}

    def sizing(self, options: Options, multiple: int) -> Sizing:
        return Sizing.of(options, multiple, least_side=self.vae.spatial_factor * self.vae.arch.least_latent_side)

    def encoder_fingerprint(self, dtype: torch.dtype) -> str:
        """Of all the weights that decide the latents, rounded to the `dtype` that it computes in."""
        if dtype not in self._encoder_fingerprints:
            rounded = {name: t.to(dtype) if t.is_floating_point() else t for name, t in self._uncast_encoder.items()}
            self._encoder_fingerprints[dtype] = _fingerprints.of_weights(rounded)
        return self._encoder_fingerprints[dtype]

    def has_encoder_of(self, header: Header) -> bool:
        if header.model_fingerprint == self.fingerprint:
            return True
        return header.encoder_fingerprint == self.encoder_fingerprint(getattr(torch, header.settings["dtype"]))

    @functools.cached_property
    def statistics(self) -> dict[str, Any] | None:
        """As JSON has them. None if they are unknown, or only assumed."""
        if self.vae._without_assumed_statistics():
            return None
        try:
            known = self.vae._known_statistics(conditioning=False)
        except UsageError:
            return None
        mean, std = (v.tolist() if isinstance(v, Tensor) else list(v) for v in (known.mean, known.std))
        return {"mean": mean, "std": std, "scale": known.scale, "patch": list(known.patch)}

    @torch.no_grad()
    def encode(self, images: Tensor) -> Posterior:
        return Autoencoder.encode(self.vae, images, **self._options)

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        return Autoencoder.decode(self.vae, z, generator=_seeded(), **self._options)

    def chunks(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Frames (..., H, W) joined to the runs (..., T, H, W) that `encode_clip` takes."""
        source, later = iter(frames), max(CHUNK, self.vae.temporal_factor) if self.vae.causal else 1
        size = later + self.vae.causal
        while chunk := list(itertools.islice(source, size)):
            yield torch.stack(chunk, -3)
            size = later

    @torch.no_grad()
    def encode_clip(self, chunks: Iterable[Tensor]) -> Iterator[Posterior]:
        """All are (B, C, T, H, W). The clip's last frame is repeated up to a valid length."""
        if not self.vae.causal:
            yield from (Posterior(*(part.unsqueeze(2) for part in self.encode(x.squeeze(2)))) for x in chunks)
            return
        cache, seen, x = dict[str, Tensor](), 0, None
        for x, following in itertools.pairwise(itertools.chain(chunks, [None])):
            assert x is not None
            seen += x.shape[2]
            missing = self.vae.arch.timing.next_safe(seen) - seen if following is None else 0
            x = torch.cat([x, x[:, :, -1:].expand(-1, -1, missing, -1, -1)], 2) if missing else x
            posterior, cache = self.vae.encode_step(x, cache, window=self.window, **self._options)
            yield from [posterior] if posterior.mean.shape[2] else ()
        if x is not None:
            posterior = self.vae.encode_step(x[:, :, :0], cache, last=True, window=self.window, **self._options)[0]
            yield from [posterior] if posterior.mean.shape[2] else ()

    @torch.no_grad()
    def decode_clip(self, chunks: Iterable[Tensor], window: Any = None) -> Iterator[Tensor]:
        """Latents as `recut_for_decoding` or `latent_chunks` cuts them, to pixels. All are (B, C, T, H, W)."""
        if self.vae.causal:
            yield from self.vae.decode_stream(
                chunks, window=window or self.window, generator=_seeded(), **self._options
            )
        else:
            yield from (self.decode(z.squeeze(2)).unsqueeze(2) for z in chunks)

    def recut_for_decoding(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """The latents that `encode_clip` gives, cut as `decode_clip` takes them. Some decoders take them in pairs."""
        timing, waiting = self.vae.arch.timing, list[Tensor]()
        size = timing.total("encode", timing.next_safe(2)) if self.vae.causal else 1
        for z in chunks:
            waiting += z.split(1, 2)
            if len(waiting) >= size:
                step = timing.later("decode")
                taken = size + (len(waiting) - size) // step * step
                yield torch.cat(waiting[:taken], 2)
                waiting, size = waiting[taken:], step
        if waiting:
            yield torch.cat(waiting, 2)

    def latent_chunks(self, z: Tensor) -> Iterable[Tensor]:
        return z.split(self.vae.arch.timing.sizes("decode", z.shape[2], True, 2) if self.vae.causal else 1, 2)


def _seeded() -> torch.Generator:
    """For the decoders that draw noise, so that a file gives the same pixels in each run and on each device."""
    return torch.Generator().manual_seed(0)
