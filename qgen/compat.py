"""Other libraries' calls, with their shapes and conventions, on qgen's kernels. docs/compat.md lists them."""

from functools import cache
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import QTensor
from qgen.arrays.view import View
from qgen.errors import ArgumentError
from qgen.formats import get
from qgen.ir import validate
from qgen.ir.format import BLOCKS, Format
from qgen.ops.attention import attention
from qgen.ops.quantize import dequantize, quantize

__all__ = [
    "KVFP4QuantizeUtil",
    "gqa_attention",
    "gqa_attention_with_weights",
    "grouped_query_attention_reference",
    "per_token_quant",
    "per_token_quant_padding",
    "quantized_scaled_dot_product_attention",
]


def _shaped(argument: str, array: Any, *axes: str) -> View:
    view = view_of(argument, array)
    if len(view.shape) != len(axes):
        raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{', '.join(axes)}]")
    return view


def quantized_scaled_dot_product_attention(
    q: Any,
    k: Any,
    k_scales: Any,
    k_biases: Any,
    v: Any,
    v_scales: Any,
    v_biases: Any,
    *,
    scale: float,
    mask: Any = None,
    group_size: int = 64,
    bits: int = 4,
    backend: str | None = None,
) -> Any:
    """Attention over what `mlx.core.quantize` returns. `mask` is None, "causal", a bool array or an additive one."""
    format = f"affine{validate.integer('bits', bits, 2, 8)}_g{validate.integer('group_size', group_size, 16, 128)}"
    options: dict[str, Any] = {}
    if isinstance(mask, str):
        validate.one_of("mask", mask, ("causal",))
        options["causal"] = True
    elif mask is not None:
        options["mask" if view_of("mask", mask).dtype == "bool" else "bias"] = mask
    keys, values = QTensor(format, k, k_scales, k_biases), QTensor(format, v, v_scales, v_biases)
    return attention(q, keys, values, scale=scale, backend=backend, **options)


def gqa_attention(
    q: Any, k: Any, v: Any, num_q: int, head_dim: int, reps: int, scale: float, seq_len: int, backend: str | None = None
) -> Any:
    """Causal attention of q [seq_len, num_q * head_dim] over k and v [seq_len, num_q / reps * head_dim]."""
    return gqa_attention_with_weights(q, k, v, num_q, head_dim, reps, scale, seq_len, False, None, backend)[0]


def gqa_attention_with_weights(
    q: Any,
    k: Any,
    v: Any,
    num_q: int,
    head_dim: int,
    reps: int,
    scale: float,
    seq_len: int,
    capture: bool = False,
    softcap: float | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """As `gqa_attention`, and with `capture` also the last query's weights [num_q, seq_len].

    Only None means no cap: under a cap of 0 every score is 0.
    """
    for name, count in (("num_q", num_q), ("head_dim", head_dim), ("reps", reps), ("seq_len", seq_len)):
        validate.integer(name, count, name != "seq_len", 2**30)
    if num_q % reps:
        raise ArgumentError(f"num_q is {num_q}; it must be a multiple of reps, {reps}")

    def by_head(argument: str, array: Any, heads: int) -> Any:
        view = view_of(argument, array)
        if view.shape != (seq_len, heads * head_dim):
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be {(seq_len, heads * head_dim)}")
        return view.library.permute(view.array.reshape(1, seq_len, heads, head_dim), (0, 2, 1, 3))

    tensors = by_head("q", q, num_q), by_head("k", k, num_q // reps), by_head("v", v, num_q // reps)
    like = view_of("q", q)
    out = like.empty(like.shape, like.dtype).array
    cap = None if softcap is None else abs(validate.real("softcap", softcap))
    result = attention(
        *tensors, scale=0 if cap == 0 else scale, causal=True, softcap=cap, out=by_head("out", out, num_q),
        return_weights="last" if validate.flag("capture", capture) else None, backend=backend,
    )  # fmt: skip
    return out, result[1][0] if capture else None


def grouped_query_attention_reference(
    queries: Any, k_pages: Any, v_pages: Any, seq_lens: Any, soft_cap: float | None = None, backend: str | None = None
) -> Any:
    """JAX's: queries [B, Hq, D] over k and v [B, Hkv, L, D], at scale 1. Each is an array or int8 (weight, scales)."""
    q = _shaped("queries", queries, "batch", "heads", "head_dim").array
    k, v = (_int8_or_plain(name, pages) for name, pages in (("k_pages", k_pages), ("v_pages", v_pages)))
    return attention(q[:, :, None], k, v, scale=1.0, seq_lens=seq_lens, softcap=soft_cap, backend=backend)[:, :, 0]


def _int8_or_plain(argument: str, pages: Any) -> Any:
    if not isinstance(pages, tuple | list):
        return pages
    if len(pages) != 2:
        raise ArgumentError(f"{argument} has {len(pages)} parts; it must be an array or a pair (weight, scales)")
    return QTensor("int8", *pages)


class KVFP4QuantizeUtil:
    """SGLang's. Its blocks of 16 run over all of a token's heads."""

    @staticmethod
    def batched_quantize(x: Any, backend: str | None = None) -> tuple[Any, Any]:
        """From [B, M, N] to codes [B, M, N / 2] and scales [B, M * N / 16]."""
        view = _shaped("x", x, "tokens", "heads", "head_dim")
        tokens, heads, width = view.shape
        if width % 2 or heads * width % 16:
            raise ArgumentError(f"x has shape {view.shape}; head_dim must be even, and 16 must divide heads * head_dim")
        packed = quantize(view.array.reshape(tokens, heads * width), "kvfp4", backend=backend)
        return packed.codes.reshape(tokens, heads, width // 2), packed.scales

    @staticmethod
    def batched_dequantize(codes: Any, scales: Any, dtype: Any = "bfloat16", backend: str | None = None) -> Any:
        view = _shaped("codes", codes, "tokens", "heads", "head_dim / 2")
        tokens, heads, half = view.shape
        packed = QTensor("kvfp4", view.array.reshape(tokens, heads * half), scales)
        return dequantize(packed, dtype, backend=backend).reshape(tokens, heads, 2 * half)


def per_token_quant(x: Any, block_size: int, backend: str | None = None) -> tuple[Any, Any]:
    """FastDeploy's: from [n, D] to float8_e4m3fn codes [n, D] and float32 scales [n, ceil(D / block_size)]."""
    view = _shaped("x", x, "tokens", "channels")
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
    else:  # as rows of their own: the whole blocks, then the short one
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
