"""What the rest of the package needs to know about a device."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch


def best_device() -> torch.device:
    """This process's accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


def is_capturing(device: torch.device) -> bool:
    """True while a CUDA graph is recorded, when nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def free_memory(device: torch.device) -> int | None:
    """The bytes that an accelerator could still allocate, or None where that is not known."""
    if device.type in ("cpu", "meta") or is_capturing(device):
        return None
    if device.type == "mps":  # torch.accelerator has no memory figures for Apple GPUs.
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    free, total = torch.accelerator.get_memory_info(device)
    statistics = torch.accelerator.memory_stats(device)
    reserved, allocated = (statistics.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "allocated"))
    if device.type != "cuda":
        return free + reserved - allocated
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(0, min(free + reserved, allowed) - allocated - _idle_in_private_pools(device, reserved))


@functools.lru_cache(16)
def _idle_in_private_pools(device: torch.device, reserved: int) -> int:
    """What CUDA graphs keep for their replays. Listing segments is slow, so it is done once for each `reserved`."""
    index = torch.cuda.current_device() if device.index is None else device.index
    private = (s for s in torch.cuda.memory_snapshot() if s["device"] == index and any(s["segment_pool_id"]))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in private)


def takes_channels_last(device: torch.device) -> bool:
    """False where torch would copy such a tensor before and after each convolution."""
    is_rocm = device.type == "cuda" and torch.version.hip is not None
    return not is_rocm or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def distrusts_conv3d(device: torch.device, dtype: torch.dtype) -> bool:
    """cuDNN 9.8 to 9.14 has wrong or disabled half-precision 3-D kernels, and Apple's are slow."""
    if device.type == "cuda":
        return dtype.itemsize == 2 and _has_faulty_cudnn()
    return device.type == "mps"


def _has_faulty_cudnn() -> bool:
    try:
        return 90800 <= (torch.backends.cudnn.version() or 0) < 91500
    except RuntimeError:  # The cuDNN that was loaded is older than the one that torch was built for.
        return True


def stacks_frames(device: torch.device, dtype: torch.dtype, with_gradients: bool) -> bool:
    """True if a 3-D convolution may run as a 2-D one, on an input of three times the size."""
    return not with_gradients if device.type == "cpu" else distrusts_conv3d(device, dtype)


def keep_until_used(tensor: torch.Tensor) -> None:
    """Stop an offloader's side stream from reusing the memory of `tensor` before the kernels queued so far have run."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class RandomState(NamedTuple):
    """That of the CPU's generator, and of the device's."""

    device: torch.device
    cpu: torch.Tensor
    own: torch.Tensor | None

    @classmethod
    def of(cls, device: torch.device) -> "RandomState":
        own = None if device.type in ("cpu", "meta") else torch.get_device_module(device).get_rng_state(device)
        return cls(device, torch.get_rng_state(), own)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on from where the generators are now."""
        now = RandomState.of(self.device)
        self._set()
        try:
            yield
        finally:
            now._set()

    def _set(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.own is not None:
            torch.get_device_module(self.device).set_rng_state(self.own, self.device)
