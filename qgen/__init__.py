"""A compiler for attention kernels over quantized KV caches."""

from qgen import formats, reference
from qgen.arrays.qtensor import QTensor
from qgen.errors import QgenError
from qgen.ir.format import Format
from qgen.ir.spec import AttentionSpec
from qgen.ops.attention import attention
from qgen.ops.kernel import Kernel, compile

__version__ = "0.1.0"

__all__ = ["AttentionSpec", "Format", "Kernel", "QTensor", "QgenError", "attention", "compile", "formats", "reference"]
