"""What the rest of the package needs to know about a device. A question that the device refuses fails no call."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
FAULTY_CUDNN_VERSIONS = range(90800, 91500)
_OUT_OF_MEMORY = re.compile(r"out of (device )?memory|OUT_OF_DEVICE_MEMORY|_ALLOC_FAILED|Invalid buffer size")
"""Apple's and Intel's backends, CUDA's runtime, cuBLAS and cuDNN report a lack of memory as a plain RuntimeError."""


def _answer(question: Callable[[], T], default: T) -> T:
    """Allocators, drivers and builds of torch each lack some figures, and refuse them with errors of their own."""
    try:
        return question()
    except Exception:
        return default


def with_index(device: torch.device) -> torch.device:
    """The device that a tensor would report: `cuda` stands for the current card."""
    if device.index is not None or device.type in ("cpu", "meta"):
        return device
    return torch.empty(0, device=device).device


def best_device() -> torch.device:
    """This process's accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


def is_capturing(device: torch.device) -> bool:
    """True while a CUDA graph is recorded, when nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_park(device: torch.device) -> bool:
    """True if tensors can wait in the host's memory, and pass through `device` while it works."""
    return device.type == "cuda" and not is_capturing(device)


def free_memory(device: torch.device) -> int | None:
    """The bytes that an accelerator could still allocate, or None where that is not known."""
    if device.type in ("cpu", "meta") or is_capturing(device):
        return None
    return _answer(lambda: max(0, _free_memory(with_index(device))), None)


def _free_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    statistics: dict[str, int] = _answer(lambda: dict(module.memory_stats(device)), {})
    reserved = statistics.get("reserved_bytes.all.current", 0)
    allocated = statistics.get("allocated_bytes.all.current", 0)
    if device.type != "cuda":
        return free + reserved - allocated
    allowed = int(total * _answer(lambda: torch.cuda.get_per_process_memory_fraction(device), 1.0))
    idle = _idle_in_private_pools(device, reserved, statistics.get("num_device_alloc", 0))
    return min(free + reserved, allowed) - allocated - idle


def total_memory(device: torch.device) -> int | None:
    """The bytes that a CUDA device has in all, or None where that is not known."""
    return _answer(lambda: torch.cuda.mem_get_info(device)[1], None) if device.type == "cuda" else None


def is_out_of_memory(error: BaseException) -> bool:
    """True if `error` says that an accelerator had no room."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def release_cached_memory(device: torch.device) -> None:
    """Hand the allocator's idle blocks back to the driver, so that they can be joined into larger ones."""
    if device.type not in ("cpu", "meta"):
        _answer(lambda: torch.get_device_module(device).empty_cache(), None)


@functools.lru_cache(16)
def _idle_in_private_pools(device: torch.device, reserved: int, segments_made: int) -> int:
    """What CUDA graphs keep for their replays. Listing segments is slow, so it waits for the arguments to change."""
    segments: list[Any] = _answer(torch.cuda.memory_snapshot, [])  # Only torch's own allocator lists them.
    private = (s for s in segments if s["device"] == device.index and any(s["segment_pool_id"]))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in private)


def unfolds_convolutions(device: torch.device) -> bool:
    """True if cuDNN or MIOpen is switched off, as ComfyUI does on most AMD cards.

    torch then copies a convolution's input once for each tap of the kernel, and multiplies that by the weight.
    """
    return device.type == "cuda" and not torch.backends.cudnn.enabled


def why_not_channels_last(device: torch.device) -> str | None:
    """Why torch would copy such a tensor before and after each convolution, or None if it would not."""
    if unfolds_convolutions(device):
        return "torch copies channels-last tensors while cuDNN is switched off"
    is_rocm = device.type == "cuda" and torch.version.hip is not None
    if is_rocm and os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") != "1":
        return "ROCm copies channels-last tensors unless PYTORCH_MIOPEN_SUGGEST_NHWC=1 is set"
    return None


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return _answer(lambda: torch.xpu.get_device_properties(device).has_fp64, False)
    return device.type != "mps"


def distrusts_conv3d(device: torch.device, dtype: torch.dtype) -> bool:
    """cuDNN 9.8 to 9.14 has wrong or disabled half-precision 3-D kernels, and Apple's are slow."""
    if device.type == "cuda":
        return dtype.itemsize == 2 and _has_faulty_cudnn()
    return device.type == "mps"


def _has_faulty_cudnn() -> bool:
    # torch refuses to tell the version of a cuDNN that is older than the one that it was built for.
    return _answer(lambda: (torch.backends.cudnn.version() or 0) in FAULTY_CUDNN_VERSIONS, True)


def peak_since_reset(device: torch.device) -> int | None:
    """The most bytes that an accelerator's allocator has handed out since `reset_peak`, if it keeps that figure."""
    return _answer(lambda: torch.get_device_module(device).max_memory_allocated(device), None)


def reset_peak(device: torch.device) -> int | None:
    """Returns the bytes that an accelerator's allocator has handed out now, or None if it keeps no peak."""

    def reset() -> int:
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        return int(module.memory_allocated(device))

    return None if device.type == "mps" else _answer(reset, None)


def avoids_conv3d(device: torch.device, dtype: torch.dtype, with_gradients: bool) -> bool:
    """True if an accelerator's 3-D kernel is distrusted, or would unfold all frames at once for lack of cuDNN."""
    return distrusts_conv3d(device, dtype) or (unfolds_convolutions(device) and not with_gradients)


def stacks_frames(device: torch.device, dtype: torch.dtype, with_gradients: bool) -> bool:
    """True if a 3-D convolution may run as a 2-D one, on an input of three times the size."""
    return not with_gradients if device.type == "cpu" else avoids_conv3d(device, dtype, with_gradients)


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
