"""What the rest of the package needs to know about a device."""

import os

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
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def distrusts_conv3d(device: torch.device, dtype: torch.dtype) -> bool:
    """cuDNN 9.8 to 9.14 has wrong or disabled half-precision 3-D kernels, and Apple's are slow."""
    if device.type == "cuda":
        return dtype.itemsize == 2 and 90800 <= (torch.backends.cudnn.version() or 0) < 91500
    return device.type == "mps"


def stacks_frames(device: torch.device, dtype: torch.dtype) -> bool:
    """True if a 3-D convolution may run as a 2-D one, on an input of three times the size."""
    return not torch.is_grad_enabled() if device.type == "cpu" else distrusts_conv3d(device, dtype)


def keep_until_used(tensor: torch.Tensor) -> None:
    """Stop an offloader's side stream from reusing the memory of `tensor` before the kernels queued so far have run."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
