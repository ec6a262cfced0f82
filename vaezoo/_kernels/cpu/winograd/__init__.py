"""3×3 convolution by Winograd's F(4×4, 3×3): 36 multiplications per tile instead of 144. For float32 on x86."""

from .gradient import WinogradWithGradients
from .kernel import WinogradBands, WinogradStrips

__all__ = ["WinogradBands", "WinogradStrips", "WinogradWithGradients"]
