"""3×3 convolution by Winograd's F(4×4, 3×3) in torch's operators: 36 multiplications per tile instead of 144.

It gives the weights' gradient, and does all the work on an x86 machine that cannot compile `native/`.
"""

from .gradient import WinogradWithGradients
from .kernel import WinogradBands, WinogradStrips

__all__ = ["WinogradBands", "WinogradStrips", "WinogradWithGradients"]
