"""The arguments of one attention call, checked. Back ends and the reference both start from here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from qgen.arrays import indices
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.qtensor import Packed, packed_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.dtypes import FLOATS, INTEGERS, float_dtype
from qgen.ir.spec import AttentionSpec, describe_params

MAX_LENGTH = 2**30  # kernels count tokens, and query rows, in 32 bits
MAX_POSITION = 2**60
WEIGHT_FORMS = (None, "last", "all", "sum")


@dataclass(slots=True)
class AttentionCall:
    spec: AttentionSpec
    q: View
    k: Packed
    v: Packed
    batch: int
    kv_heads: int
    q_len: int  # with cu_seqlens_q, of all requests together
    kv_len: int  # with pages, as many as the table can name
    scale: float
    softcap: float  # 0 for none
    window: int  # 0 for none
    q_offset: int | None  # None where positions are the default, or are in `arrays`
    kv_offset: int
    # Those given of seq_lens, kv_start, q_offsets, kv_offsets, cu_seqlens_q, page_table, alibi_slopes and sinks, and
    # of mask and bias, which still have their own shapes.
    arrays: dict[str, View]
    params: list[View]  # in the order of spec.params
    return_lse: bool
    return_weights: str | None
    max_query_len: int | None

    @property
    def is_ragged(self) -> bool:
        return "cu_seqlens_q" in self.arrays

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.spec.v_head_dim)

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads * self.spec.gqa, self.q_len, self.kv_len


_plain_spec = lru_cache(maxsize=1024)(AttentionSpec)


def check_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any = None,
    causal: bool = False,
    window: Any = None,
    softcap: Any = None,
    seq_lens: Any = None,
    kv_start: Any = None,
    q_offset: Any = None,
    kv_offset: Any = 0,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    params: Mapping[str, Any] | None = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    return_lse: bool = False,
    return_weights: str | None = None,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    max_query_len: Any = None,
) -> AttentionCall:
    query, keys, values = view_of("q", q), packed_of("k", k), packed_of("v", v)
    float_dtype("q's dtype", query.dtype)
    validate.one_of("return_weights", return_weights, WEIGHT_FORMS)

    arrays: dict[str, View] = {}
    for name, given in (
        ("seq_lens", seq_lens), ("kv_start", kv_start), ("page_table", page_table), ("cu_seqlens_q", cu_seqlens_q),
        ("mask", mask), ("bias", bias), ("alibi_slopes", alibi_slopes), ("sinks", sinks),
    ):  # fmt: skip
        if given is not None:
            arrays[name] = view_of_values(name, given)
    q_offset = None if q_offset is None else _offset("q_offset", q_offset, arrays)
    kv_offset = _offset("kv_offset", kv_offset, arrays) or 0
    if cu_seqlens_q is not None and (mask is not None or bias is not None or return_weights):
        raise ArgumentError("mask, bias and return_weights do not go with cu_seqlens_q; use mask_mod and score_mod")
    batch, q_heads, q_len, kv_len = _check_shapes(query, keys, values, arrays)
    kv_heads, head_dim = keys.shape[1], query.shape[-1]

    softcap = 0.0 if softcap is None else validate.real("softcap", softcap)
    if softcap < 0 or 0 < softcap < 2.0**-100:
        raise ArgumentError(f"softcap is {softcap}; it must be positive (at least 2**-100), or None or 0 for no cap")
    window = 0 if window is None else min(validate.integer("window", window, 1, 2**64), 4 * MAX_POSITION)
    fields: dict[str, Any] = {
        "head_dim": head_dim,
        "v_head_dim": values.shape[-1],
        "gqa": q_heads // kv_heads,
        "dtype": query.dtype,
        "k_format": keys.layout.format,
        "v_format": values.layout.format,
        "k_dtype": keys.layout.scale_type if keys.layout.format.scale == "input" else None,
        "v_dtype": values.layout.scale_type if values.layout.format.scale == "input" else None,
        "out_dtype": None if out_dtype is None else float_dtype("out_dtype", out_dtype),
        "causal": validate.flag("causal", causal),
        "window": window > 0,
        "softcap": softcap > 0,
        "mask": mask is not None,
        "bias": bias is not None,
        "alibi": alibi_slopes is not None,
        "paged": page_table is not None,
        "batch_invariant": validate.flag("batch_invariant", batch_invariant),
    }
    param_views: list[View] = []
    if score_mod is None and mask_mod is None and not params:
        spec = _plain_spec(**fields)
    else:  # traced at every call, since what a function closes over may have changed
        spec = AttentionSpec(**fields, score_mod=score_mod, mask_mod=mask_mod, params=describe_params(params))
        param_views = [_param(param.name, (params or {})[param.name], query) for param in spec.params]

    scale = 1 / math.sqrt(head_dim) if scale is None else validate.real("scale", scale)
    call = AttentionCall(
        spec, query, keys, values, batch, kv_heads, q_len, kv_len, scale, softcap, window, q_offset, kv_offset, arrays,
        param_views, validate.flag("return_lse", return_lse), return_weights, max_query_len,
    )  # fmt: skip
    if arrays:
        _check_arrays(call)
        indices.check_contents(arrays, q_len, kv_len, keys.shape[0], keys.shape[2], MAX_POSITION)
    return call


def _offset(argument: str, offset: Any, arrays: dict[str, View]) -> int | None:
    """An offset that all requests share. One for each request goes into `arrays` instead."""
    if not isinstance(offset, int | float | np.generic):
        view = view_of_values(argument, offset)
        if view.shape or view.device is not None:
            arrays[f"{argument}s"] = view
            return None
        offset = view.numpy()[()]
    return validate.integer(argument, offset, -MAX_POSITION, MAX_POSITION)


def _param(name: str, value: Any, q: View) -> View:
    view = view_of_values(f"params[{name!r}]", value)
    if 0 in view.shape:
        raise ArgumentError(f"params[{name!r}] has shape {view.shape}; an empty array has no element to index")
    if view.device is not None and not view.shape:
        raise ArgumentError(f"params[{name!r}] is a scalar on a GPU; pass a number, or shape [1] and index it with 0")
    _check_place(f"params[{name!r}]", view, q)
    return view


def _check_place(argument: str, view: View, q: View) -> None:
    """Small arrays may stay on the host when q is on a GPU."""
    if view.device is not None and view.device != q.device:
        raise ArgumentError(f"{argument} is on {view.place} but q is on {q.place}")


def _check_shapes(q: View, k: Packed, v: Packed, arrays: dict[str, View]) -> tuple[int, int, int, int]:
    """The batch size, query heads, queries and keys."""
    starts, table = arrays.get("cu_seqlens_q"), arrays.get("page_table")
    if starts is None:
        if len(q.shape) != 4:
            raise ArgumentError(f"q has shape {q.shape}; it must be [batch, heads, queries, head_dim]")
        batch, q_heads, q_len, _ = q.shape
    else:
        if len(q.shape) != 3:
            raise ArgumentError(f"q has shape {q.shape}; with cu_seqlens_q it must be [total_queries, heads, head_dim]")
        if len(starts.shape) != 1 or starts.shape[0] == 0:
            raise ArgumentError(f"cu_seqlens_q has shape {starts.shape}; it must be [batch + 1]")
        batch, (q_len, q_heads, _) = starts.shape[0] - 1, q.shape

    for name, tensor in (("k", k), ("v", v)):
        if len(tensor.shape) != 4:
            axes = "batch, kv_heads, keys" if table is None else "pages, kv_heads, page_size"
            raise ArgumentError(f"{name} has shape {tensor.shape}; it must be [{axes}, head_dim]")
        if tensor.codes.device != q.device:
            raise ArgumentError(f"{name} is on {tensor.codes.place} but q is on {q.place}")
        if table is not None and (tensor.shape[2] == 0 or tensor.shape[2] % tensor.layout.token_block):
            raise ArgumentError(
                f"{name} has pages of {tensor.shape[2]} tokens; {tensor.layout.format.name} needs a positive multiple "
                f"of {tensor.layout.token_block}"
            )
    if k.shape[:3] != v.shape[:3]:
        raise ArgumentError(f"k has shape {k.shape} and v {v.shape}; they must agree on all axes but the last")
    if k.shape[3] != q.shape[-1]:
        raise ArgumentError(f"k has head size {k.shape[3]} but q has {q.shape[-1]}; they must be equal")
    if k.shape[1] == 0 or q_heads == 0 or q_heads % k.shape[1]:
        raise ArgumentError(f"q has {q_heads} heads; that must be a positive multiple of k's {k.shape[1]} heads")

    kv_len = k.shape[2]
    if table is None:
        if k.shape[0] != batch:
            raise ArgumentError(f"k has batch size {k.shape[0]} but q has {batch}; they must be equal")
    else:
        if len(table.shape) != 2 or table.shape[0] != batch:
            raise ArgumentError(f"page_table has shape {table.shape}; it must be [{batch}, max_pages]")
        if "seq_lens" not in arrays:
            raise ArgumentError("page_table needs seq_lens, to say how much of each request's pages is in use")
        kv_len *= table.shape[1]
    query_rows = q_heads * q_len * (batch if starts is None else 1)
    for what, count in (("keys", kv_len), ("query rows", query_rows), ("requests", batch), ("pages", k.shape[0])):
        if count > MAX_LENGTH:
            raise ArgumentError(f"the call has {count} {what}; at most 2**30 are allowed")
    return batch, q_heads, q_len, kv_len


def _check_arrays(call: AttentionCall) -> None:
    full = call.scores_shape
    for name, view in call.arrays.items():
        argument = name.removesuffix("s") if name.endswith("_offsets") else name
        _check_place(argument, view, call.q)
        if name == "mask":
            allowed, kind = view.dtype == "bool", "bool (true keeps a key; pass an additive mask as bias)"
        elif name == "bias":
            allowed, kind = view.dtype in (*FLOATS, "float64"), "a float (pass a bool array as mask)"
        elif name in ("alibi_slopes", "sinks"):
            allowed, kind = view.dtype in (*FLOATS, "float64", *INTEGERS), "a number"
        else:
            allowed, kind = view.dtype in INTEGERS, "an integer"
        if not allowed:
            raise ArgumentTypeError(f"{argument} has dtype {view.dtype}; it must be {kind}")

        if name in ("mask", "bias"):
            sizes = zip(view.shape[::-1], full[::-1], strict=False)
            if len(view.shape) > 4 or any(size not in (1, wanted) for size, wanted in sizes):
                raise ArgumentError(f"{name} has shape {view.shape}; it must broadcast to {full}")
        elif name in ("alibi_slopes", "sinks"):
            if view.shape != full[1:2]:
                raise ArgumentError(f"{name} has shape {view.shape}; it must be [{full[1]}], one for each query head")
        elif name not in ("page_table", "cu_seqlens_q") and view.shape != full[:1]:
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{full[0]}], one for each request")
