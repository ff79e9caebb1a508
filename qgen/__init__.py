"""A compiler for attention kernels over quantized KV caches."""

from qgen import formats, reference
from qgen.arrays.qtensor import QTensor
from qgen.errors import QgenError
from qgen.ir.format import Format
from qgen.ir.spec import AttentionSpec

__version__ = "0.1.0"

__all__ = ["AttentionSpec", "Format", "QTensor", "QgenError", "formats", "reference"]
