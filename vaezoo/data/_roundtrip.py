"""Sends a picture or a clip through a model and back."""

import collections
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .._errors import MediaError
from . import _images
from ._codec import Codec
from ._media import with_channels
from ._options import Options
from ._pixels import Clip, is_clip
from ._sizing import Sizing


class RoundTrip:
    """Iterating gives pieces of the input beside their reconstruction, each (C, T, H, W). A picture is one frame.

    Afterwards, `size` is the input's, `latent_shape` the latents', and `seconds` the time spent in the model.
    """

    def __init__(self, codec: Codec, path: Path, name: str, options: Options, sizing: Sizing | None = None) -> None:
        self._codec, self._path, self._name, self._options = codec, path, name, options
        self._padding = codec.sizing(Options(), codec.vae.spatial_factor)
        self._sizing = sizing or self._padding
        self.clip = Clip(path, options.max_pixels, options.fps) if is_clip(path) else None
        self.size, self.latent_shape, self.seconds = list[int](), list[int](), 0.0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self.size, self.latent_shape, self.seconds = [], [], 0.0
        return self._picture() if self.clip is None else self._pieces(self.clip)

    def _fitted(self, values: Tensor) -> Tensor:
        return self._sizing.fit(with_channels(values, self._codec.vae.pixel_channels), self._name)

    def _picture(self) -> Iterator[tuple[Tensor, Tensor]]:
        x = self._fitted(_images.read(self._path, self._options.max_pixels))
        start = time.perf_counter()
        z = self._codec.encode(self._padding.pad(x[None])).mode()
        y = self._codec.decode(z)[0]
        self.size, self.latent_shape, self.seconds = list(x.shape[1:]), list(z.shape), time.perf_counter() - start
        yield x[:, None], _cropped(y, x)[:, None]

    def _pieces(self, clip: Clip) -> Iterator[tuple[Tensor, Tensor]]:
        waiting = collections.deque[Tensor]()  # Some decoders give their frames late.
        frames = map(self._fitted, clip.values(max(self._options.frames, default=None)))

        def chunks() -> Iterator[Tensor]:
            for seconds, x in _timed(self._codec.chunks(frames)):
                waiting.extend(x.unbind(1))
                self.size = [sum(self.size[:1]) + x.shape[1], *x.shape[2:]]
                self.seconds -= seconds
                yield self._padding.pad(x[None])

        def latents() -> Iterator[Tensor]:
            for z, _ in self._codec.encode_clip(chunks()):
                self.latent_shape = [*z.shape[:2], sum(self.latent_shape[2:3]) + z.shape[2], *z.shape[3:]]
                yield z

        for seconds, y in _timed(self._codec.decode_clip(self._codec.recut_for_decoding(latents()))):
            self.seconds += seconds
            if waiting:
                x = torch.stack([waiting.popleft() for _ in range(min(y.shape[2], len(waiting)))], 1)
                yield x, _cropped(y[0], x)


def _timed(items: Iterator[Tensor]) -> Iterator[tuple[float, Tensor]]:
    start = time.perf_counter()
    for item in items:
        yield time.perf_counter() - start, item
        start = time.perf_counter()


def _cropped(y: Tensor, x: Tensor) -> Tensor:
    if len(y) != len(x):
        raise MediaError(f"the model turns {len(x)} channels into {len(y)}, so there is nothing to compare")
    return y[tuple(slice(size) for size in x.shape)].float()
