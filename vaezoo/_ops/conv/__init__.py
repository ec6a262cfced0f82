"""Convolutions: `eager` computes one, `banded` records it in a graph, and `hooked` calls a layer that was changed."""

from .call import has_known_geometry
from .eager import conv, conv_with, stands_in_for

__all__ = ["conv", "conv_with", "has_known_geometry", "stands_in_for"]
