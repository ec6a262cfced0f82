"""Copies between the host's ordinary memory and a CUDA device, which overlap with the device's work.

Each copy passes through a slot: a pinned buffer, and a buffer on the device. A side stream copies between those two,
and touches nothing else, so torch's allocator need not know of it. Two events order each slot's users:

- `copied`: the side stream is done with both buffers.
- `used`: the computing stream is done with the device's buffer.
"""

import itertools
from collections.abc import Iterator
from types import TracebackType

import torch
from torch import Tensor

SLOTS = 4
"""In each direction. The host may run ahead of the device by this many copies."""


def staging_bytes(slot_bytes: int) -> int:
    """What `Transfers` takes on the device, and also in pinned memory."""
    return 2 * SLOTS * slot_bytes


class _Slot:
    def __init__(self, size: int, computing: torch.cuda.Stream) -> None:
        self._pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._on_device = torch.empty(size, dtype=torch.uint8, device=computing.device)
        self.copied = torch.cuda.Event()
        self.used = torch.cuda.Event()
        self.used.record(computing)  # Kernels that are still queued may use the memory that was just handed out.
        self.destination: Tensor | None = None
        """Where the download in this slot belongs, until it has landed there."""

    def buffers_like(self, part: Tensor) -> tuple[Tensor, Tensor]:
        """The pinned buffer and the device's, as contiguous tensors of that shape and dtype."""
        pinned = self._pinned[: part.nbytes].view(part.dtype).view(part.shape)
        on_device = self._on_device[: part.nbytes].view(part.dtype).view(part.shape)
        return pinned, on_device

    def land(self) -> None:
        """Waits for the download in this slot, and puts it where it belongs."""
        if self.destination is not None:
            self.copied.synchronize()
            self.destination.copy_(self.buffers_like(self.destination)[0])
            self.destination = None


class Transfers:
    """A context for the stream that is current on `device`. When it ends, every download has landed."""

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self._slot_bytes = slot_bytes
        self._computing = torch.cuda.current_stream(device)
        self._uploading = torch.cuda.Stream(device)
        self._downloading = torch.cuda.Stream(device)
        self._download_slots = [_Slot(slot_bytes, self._computing) for _ in range(SLOTS)]
        self._next_download = itertools.cycle(self._download_slots)
        self._next_upload = itertools.cycle([_Slot(slot_bytes, self._computing) for _ in range(SLOTS)])

    def __enter__(self) -> "Transfers":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._uploading.synchronize()  # The slots are about to be freed.
        self._downloading.synchronize()
        for slot in self._download_slots:
            slot.land()

    def upload(self, source: Tensor, destination: Tensor) -> None:
        """`source` has been read when this returns. Later kernels see the values in `destination`."""
        for slot in self._download_slots:
            if slot.destination is not None and _share_memory(slot.destination, source):
                slot.land()
        for host_part, device_part in self._parts(source, destination):
            slot = next(self._next_upload)
            pinned, on_device = slot.buffers_like(host_part)
            slot.copied.synchronize()
            pinned.copy_(host_part)
            self._copy_aside(self._uploading, slot, source=pinned, destination=on_device)
            self._computing.wait_event(slot.copied)
            device_part.copy_(on_device)
            slot.used.record(self._computing)

    def download(self, source: Tensor, destination: Tensor) -> None:
        """`source` may be freed when this returns. Inside the context, only `upload` may read `destination`."""
        for host_part, device_part in self._parts(destination, source):
            slot = next(self._next_download)
            pinned, on_device = slot.buffers_like(host_part)
            slot.land()
            on_device.copy_(device_part)
            slot.used.record(self._computing)
            self._copy_aside(self._downloading, slot, source=on_device, destination=pinned)
            slot.destination = host_part

    def _copy_aside(self, stream: torch.cuda.Stream, slot: _Slot, *, source: Tensor, destination: Tensor) -> None:
        stream.wait_event(slot.used)
        with torch.cuda.stream(stream):
            destination.copy_(source, non_blocking=True)
        slot.copied.record(stream)

    def _parts(self, on_host: Tensor, on_device: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views that fit a slot. Their axes are in the order of the host's memory, so the device does any transpose."""
        order = sorted(range(on_host.ndim), key=on_host.stride, reverse=True)
        return _cut(on_host.permute(order), on_device.permute(order), self._slot_bytes)


def _cut(first: Tensor, second: Tensor, most_bytes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Cuts two tensors of one shape alike, along their outer axes."""
    if first.nbytes <= most_bytes:
        yield first, second
    elif len(first) == 1:
        yield from _cut(first[0], second[0], most_bytes)
    else:
        length = max(1, most_bytes // first[0].nbytes)
        for parts in zip(first.split(length), second.split(length)):
            yield from _cut(*parts, most_bytes)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
