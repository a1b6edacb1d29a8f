"""Weights in fewer bits, for inference."""

from moe_jax.quantization.formats import FORMATS, INT4, INT8, Format
from moe_jax.quantization.quantized import DType, Quantized, Weight, held_as, is_quantized

__all__ = [
    "FORMATS",
    "INT4",
    "INT8",
    "DType",
    "Format",
    "Quantized",
    "Weight",
    "held_as",
    "is_quantized",
]
