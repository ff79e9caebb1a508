"""FastDeploy's float8 blocks."""

from functools import cache
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import QTensor
from qgen.compat.axes import shaped
from qgen.errors import ArgumentError
from qgen.formats import get
from qgen.ir import validate
from qgen.ir.format import BLOCKS, Format
from qgen.ops.quantize import quantize


def per_token_quant(x: Any, block_size: int, backend: str | None = None) -> tuple[Any, Any]:
    """FastDeploy's: from [n, D] to float8_e4m3fn codes [n, D] and float32 scales [n, ceil(D / block_size)]."""
    view = shaped("x", x, "tokens", "channels")
    if validate.integer("block_size", block_size, 16, 2**30) % 16:
        raise ArgumentError(f"block_size is {block_size}; it must be a multiple of 16")
    tokens, width = view.shape
    codes, scales = (
        view.empty(view.shape, "uint8").array,
        view.empty((tokens, -(-width // block_size)), "float32").array,
    )
    if block_size in BLOCKS:
        format = _fp8_format(int(block_size))
        quantize(view.array, format, out=QTensor(format, codes, scales), backend=backend)
    else:  # Each block is quantized as a row of its own: the whole ones, and then the short one.
        format, whole = _fp8_format("row"), width // block_size
        for first, count, size in ((0, whole, block_size), (whole, 1, width % block_size)):
            if count * size:
                columns = slice(first * block_size, first * block_size + count * size)
                values, its_codes = (array[:, columns].reshape(tokens, count, size) for array in (view.array, codes))
                out = QTensor(format, its_codes, scales[:, first : first + count, None])
                quantize(values, format, out=out, backend=backend)
    return codes.view(view.library.dtype("float8_e4m3fn")), scales


def per_token_quant_padding(x: Any, block_size: int, backend: str | None = None) -> tuple[Any, Any]:
    """As `per_token_quant`, but the scales are column-major, and have rows of zeros up to a multiple of 4."""
    codes, scales = per_token_quant(x, block_size, backend)
    view = view_of("scales", scales)
    tokens, blocks = view.shape
    padded = view.library.permute(
        view.library.upload(np.zeros((blocks, tokens + -tokens % 4), np.float32), view), (1, 0)
    )
    padded[:tokens] = scales
    return codes, padded


@cache
def _fp8_format(block: int | str) -> Format:
    encode = get("fp8_block128").encode
    return Format(element="e4m3", block=block, ragged=block != "row", scale="float32", encode=encode)
