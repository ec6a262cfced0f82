"""The loss and the scores of `vaezoo finetune`, for people who write their own loop."""

from ._loss import Loss
from ._scores import psnr, ssim

__all__ = ["Loss", "psnr", "ssim"]
