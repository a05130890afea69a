"""Weights of 4 or 8 bits for 16-bit tokens: from their makers' layouts, or from 16 bits."""

from tilemoe.quantization import layouts
from tilemoe.quantization.matrix import PLAIN, Packing, Quantized
from tilemoe.quantization.rounding import empty_stack, round_to_nearest

__all__ = ["PLAIN", "Packing", "Quantized", "empty_stack", "layouts", "round_to_nearest"]
