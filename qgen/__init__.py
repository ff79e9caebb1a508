"""A compiler for attention kernels over quantized KV caches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qgen import formats, reference
from qgen.arrays.qtensor import QTensor
from qgen.errors import QgenError
from qgen.ir.format import Format
from qgen.ir.spec import AttentionSpec
from qgen.ops.attention import attention
from qgen.ops.kernel import Kernel, compile
from qgen.ops.merge import merge
from qgen.ops.quantize import dequantize, quantize

if TYPE_CHECKING:
    from qgen import sim as sim

__version__ = "0.1.0"

__all__ = [
    "AttentionSpec",
    "Format",
    "Kernel",
    "QTensor",
    "QgenError",
    "attention",
    "compile",
    "dequantize",
    "formats",
    "merge",
    "quantize",
    "reference",
]

_LAZY_MODULES = ("sim",)  # Slow to import, and most programs never use them.

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return import_module(f"qgen.{name}")
        raise AttributeError(f"module 'qgen' has no attribute {name!r}")
