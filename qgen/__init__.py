"""A compiler for attention kernels over quantized KV caches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qgen import compat, formats, reference
from qgen.arrays.qtensor import QTensor
from qgen.errors import QgenError
from qgen.ir.format import Format
from qgen.ir.spec import AttentionSpec
from qgen.kvcache.cache import KVCache
from qgen.kvcache.policy import KVPolicy
from qgen.ops.attention import attention
from qgen.ops.kernel import Kernel, compile
from qgen.ops.merge import merge
from qgen.ops.prepared import prepare
from qgen.ops.quantize import dequantize, quantize
from qgen.ops.write_kv import write_kv

if TYPE_CHECKING:
    from qgen import sim

__version__ = "0.2.0"

__all__ = [
    "AttentionSpec",
    "Format",
    "KVCache",
    "KVPolicy",
    "Kernel",
    "QTensor",
    "QgenError",
    "attention",
    "compat",
    "compile",
    "dequantize",
    "formats",
    "merge",
    "prepare",
    "quantize",
    "reference",
    "sim",
    "write_kv",
]

_LAZY_MODULES = ("sim",)  # Slow to import, and most programs never use them.

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return import_module(f"qgen.{name}")
        raise AttributeError(f"module 'qgen' has no attribute {name!r}")
