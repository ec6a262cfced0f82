"""LTX-2.3's encoder and the diffusion decoder, as one autoencoder."""

import numbers
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..._cache import Cache
from ..._errors import UsageError
from ..._ops import Carried, FeatureMap, mapped, run, run_with_cache
from ..._run.call import NOISE
from ..ltx.model import Encoder, WithLTXLatents
from .config import MAX_STEPS, LTX25Arch
from .decoder import Decoder


class LTX25(WithLTXLatents):
    arch: LTX25Arch
    _builds_encoder = True

    def __init__(self, arch: LTX25Arch) -> None:
        super().__init__(arch)
        self.encoder = Encoder(arch.of_encoder()) if self._builds_encoder else None
        self.decoder = Decoder(arch)

    def _encode_chunk(self, x: FeatureMap, cache: Cache | None, **_: Any) -> Carried:
        moments, cache = run_with_cache(self.encoder, x, cache=cache, flush_lookahead=None)
        logvar = self.arch.encoder_logvar
        if logvar is None:
            return moments, cache

        def with_constant_logvar(band: Tensor) -> Tensor:
            mean = band.chunk(2, 1)[0]
            return torch.cat([mean, torch.full_like(mean, logvar)], 1)

        return mapped(with_constant_logvar, moments, copies=0.5), cache

    def _decode_chunk(  # type: ignore[override]
        self, z: FeatureMap, cache: Cache | None, settings: int | None = None, conditions: Any = None, **_: Any
    ) -> Carried:
        return run(self.decoder, z, noise=(conditions or {}).get(NOISE), steps=settings), cache

    def _settings_for(self, steps: object) -> Hashable:
        if steps is None:
            return None
        if not isinstance(steps, int | numbers.Integral) or isinstance(steps, bool) or not 0 < int(steps) <= MAX_STEPS:
            raise UsageError(f"steps must be a whole number from 1 to {MAX_STEPS}, not {steps!r:.40}.")
        return int(steps)
