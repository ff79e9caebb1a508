"""Attention as a PyTorch operator."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from qgen.arrays.qtensor import QTensor
from qgen.errors import ArgumentTypeError
from qgen.ir import spec_json
from qgen.ir.dtypes import float_dtype
from qgen.ir.options import OPTIONS
from qgen.ops.attention import attention as eager_attention

_ARRAYS = (
    "seq_lens", "kv_start", "mask", "bias", "alibi_slopes", "sinks", "page_table", "cu_seqlens_q", "q_offset",
    "kv_offset",
)  # fmt: skip
_POSITIONAL = """
    Tensor q, Tensor[] k, str k_format, float? k_scale, Tensor[] v, str v_format, float? v_scale, SymInt v_head_dim,
    Tensor?[] arrays, float? scale, bool causal, SymInt? window, float? softcap, SymInt? q_offset, SymInt kv_offset,
    str? return_weights, bool batch_invariant, ScalarType out_dtype, str? backend, SymInt? max_query_len=None,
    Tensor? k_head_scales=None, Tensor? v_head_scales=None, Tensor? key_blocks=None, int[]? block_size=None
"""
_NAMES = [each.split()[1].partition("=")[0] for each in _POSITIONAL.split(",")]
# Any other scalar option follows from its row. It goes by keyword, so that no argument ever moves.
_KEYWORDS = {
    name: f"{'float' if row.c_type == 'float' else 'SymInt'}? {name}={row.default}"
    for name, row in OPTIONS.items()
    if row.c_type and name not in _NAMES
}
_SCHEMA = f"({', '.join([' '.join(_POSITIONAL.split()), *['*'] * bool(_KEYWORDS), *_KEYWORDS.values()])}) -> Tensor[]"
_format_from = lru_cache(maxsize=256)(spec_json.format_from_text)


def _options(arrays: Sequence[Any], values: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The operator's arguments from `arrays` on, by name. The dispatcher drops the last ones if they are defaults."""
    options = keywords | dict(zip(_NAMES[_NAMES.index("arrays") + 1 :], values, strict=False))
    # A program that an earlier release exported may have fewer arrays.
    return options | {
        name: array for name, array in zip(_ARRAYS[: len(arrays)], arrays, strict=True) if array is not None
    }


def _run(
    q: Any, k: Any, k_format: str, k_scale: Any, v: Any, v_format: str, v_scale: Any, v_head_dim: int, arrays: Any,
    *values: Any, **keywords: Any,
) -> list[Any]:  # fmt: skip
    options = _options(arrays, values, keywords)
    k_scale, v_scale = (
        scale if (each := options.pop(name, None)) is None else each
        for name, scale in (("k_head_scales", k_scale), ("v_head_scales", v_scale))
    )
    k, v = (
        QTensor(
            _format_from(format), **dict(zip(("codes", "scales", "biases"), parts, strict=False)), tensor_scale=scale
        )
        if format
        else parts[0]
        for parts, format, scale in ((k, k_format, k_scale), (v, v_format, v_scale))
    )
    return list(eager_attention(q, k, v, return_lse=True, **options))


def _shapes(
    q: Any, k: Any, k_format: str, k_scale: Any, v: Any, v_format: str, v_scale: Any, v_head_dim: int, arrays: Any,
    *values: Any, **keywords: Any,
) -> list[Any]:  # fmt: skip
    options = _options(arrays, values, keywords)
    results = [
        q.new_empty((*q.shape[:-1], v_head_dim), dtype=options["out_dtype"]),
        q.new_empty(q.shape[:-1], dtype=torch.float32),
    ]
    if form := options["return_weights"]:
        table = options.get("page_table")
        keys = k[0].shape[2] * (1 if table is None else table.shape[1])
        results.append(q.new_empty((*q.shape[: 3 if form == "all" else 2], keys), dtype=torch.float32))
    return results


_operator = torch.library.custom_op("qgen::attention", _run, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(_shapes)


def _taken_apart(tensor: Any) -> tuple[list[Any], str, float | None]:
    if not isinstance(tensor, QTensor):
        return [tensor], "", None
    parts = [part for part in (tensor.codes, tensor.scales, tensor.biases) if part is not None]
    return parts, tensor.format._text, tensor._packed.tensor_scale


def _head_scales(argument: str, tensor: Any) -> Any:
    if not isinstance(tensor, QTensor) or tensor._packed.head_scales is None:
        return None
    if not isinstance(tensor.tensor_scale, torch.Tensor):
        raise ArgumentTypeError(f"{argument}.tensor_scale is another library's array; give a tensor or a list")
    return tensor.tensor_scale


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    q_offset: Any = None,
    kv_offset: Any = 0,
    return_lse: bool = False,
    return_weights: str | None = None,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    backend: str | None = None,
    max_query_len: int | None = None,
    key_blocks: Any = None,
    block_size: tuple[int, int] | None = None,
    **others: Any,
) -> Any:
    """`qgen.attention` as the operator `torch.ops.qgen.attention`, which `torch.compile(fullgraph=True)` accepts.

    Every array must be a tensor. An operator cannot take `score_mod`, `mask_mod`, `params` or `out`.
    """
    keywords = {name: given for name, given in others.items() if name in _KEYWORDS}
    arrays = {name: given for name, given in others.items() if name not in _KEYWORDS}
    for name, given in arrays.items():
        if given is not None and (name not in _ARRAYS or not isinstance(given, torch.Tensor)):
            raise ArgumentTypeError(f"the operator takes no such {name}; its arrays are tensors: {', '.join(_ARRAYS)}")
    if key_blocks is not None and not isinstance(key_blocks, torch.Tensor):
        raise ArgumentTypeError(f"key_blocks is a {type(key_blocks).__name__}; the operator takes a tensor")
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (q, k, v)):
        raise ArgumentTypeError("a tensor requires grad, but qgen is for inference only; call it under torch.no_grad()")
    if isinstance(q_offset, torch.Tensor):
        arrays["q_offset"], q_offset = q_offset, None
    if isinstance(kv_offset, torch.Tensor):
        arrays["kv_offset"], kv_offset = kv_offset, 0
    if not isinstance(out_dtype, torch.dtype):
        out_dtype = q.dtype if out_dtype is None else getattr(torch, float_dtype("out_dtype", out_dtype))
    out, lse, *weights = torch.ops.qgen.attention(
        q, *_taken_apart(k), *_taken_apart(v), v.shape[-1], [arrays.get(name) for name in _ARRAYS], scale, causal,
        window, softcap, q_offset, kv_offset, return_weights, batch_invariant, out_dtype, backend, max_query_len,
        _head_scales("k", k), _head_scales("v", v), key_blocks, block_size, **keywords,
    )  # fmt: skip
    extras = ([lse] if return_lse else []) + weights
    return (out, *extras) if extras else out
