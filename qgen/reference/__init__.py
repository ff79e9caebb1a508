"""The ground truth in plain NumPy: dense, float64, bit by bit, with the user's own functions and not their traces."""

from qgen.reference.dense_attention import attention, merge
from qgen.reference.quantization import dequantize, quantize

__all__ = ["attention", "dequantize", "merge", "quantize"]
