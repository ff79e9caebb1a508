"""SGLang's 4-bit floats."""

from typing import Any

from qgen.arrays.qtensor import QTensor
from qgen.compat.axes import shaped
from qgen.errors import ArgumentError
from qgen.ops.quantize import dequantize, quantize


class KVFP4QuantizeUtil:
    """SGLang's. Its blocks of 16 run over all of a token's heads."""

    @staticmethod
    def batched_quantize(x: Any, backend: str | None = None) -> tuple[Any, Any]:
        """From [B, M, N] to codes [B, M, N / 2] and scales [B, M * N / 16]."""
        view = shaped("x", x, "tokens", "heads", "head_dim")
        tokens, heads, width = view.shape
        if width % 2 or heads * width % 16:
            raise ArgumentError(f"x has shape {view.shape}; head_dim must be even, and 16 must divide heads * head_dim")
        packed = quantize(view.array.reshape(tokens, heads * width), "kvfp4", backend=backend)
        return packed.codes.reshape(tokens, heads, width // 2), packed.scales

    @staticmethod
    def batched_dequantize(codes: Any, scales: Any, dtype: Any = "bfloat16", backend: str | None = None) -> Any:
        view = shaped("codes", codes, "tokens", "heads", "head_dim / 2")
        tokens, heads, half = view.shape
        packed = QTensor("kvfp4", view.array.reshape(tokens, heads * half), scales)
        return dequantize(packed, dtype, backend=backend).reshape(tokens, heads, 2 * half)
