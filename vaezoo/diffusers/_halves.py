"""The bare encoders and decoders of the causal models, under the signatures that servers call in diffusers."""

from typing import Any

from .._errors import UsageError
from .._families.cogvideox import model as cogvideox
from .._families.wan import model as wan

_DIRECT: Any = object()
"""The default of `cache`, which our own steps always pass."""


class _WanHalf:
    def forward(
        self, x: Any, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False, *, cache: Any = _DIRECT
    ) -> Any:
        if feat_cache is not None:
            raise UsageError(
                "feat_cache is a list that is changed in place, which vaezoo never does. Stream with "
                "`y, cache = vae.decode_step(z, cache)` or vae.encode_step, starting from {}."
            )
        run = super().forward  # type: ignore[misc]
        return run(x)[0] if cache is _DIRECT else run(x, cache=cache)


class _CogVideoXHalf:
    def forward(self, sample: Any, temb: Any = None, conv_cache: Any = None, *, cache: Any = _DIRECT) -> Any:
        if temb is not None:
            raise UsageError("This autoencoder has no time embedding.")
        return super().forward(sample, cache=(conv_cache or {}) if cache is _DIRECT else cache)  # type: ignore[misc]


class WanEncoder(_WanHalf, wan.Encoder):  # type: ignore[misc]
    pass


class WanDecoder(_WanHalf, wan.Decoder):  # type: ignore[misc]
    pass


class CogVideoXEncoder(_CogVideoXHalf, cogvideox.Encoder):  # type: ignore[misc]
    pass


class CogVideoXDecoder(_CogVideoXHalf, cogvideox.Decoder):  # type: ignore[misc]
    pass
