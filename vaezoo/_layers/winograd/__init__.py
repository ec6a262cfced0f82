"""3×3 convolution by Winograd's F(4×4, 3×3): 36 multiplications per tile instead of 144. For float32 on x86."""

from .gradient import convolve
from .kernel import Winograd, held_bytes, scratch_bytes, suits, table_bytes
from .tiles import TILE

__all__ = ["TILE", "Winograd", "convolve", "held_bytes", "scratch_bytes", "suits", "table_bytes"]
