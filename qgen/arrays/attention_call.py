"""The arguments of one attention call, checked. Back ends and the reference both start from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import packed_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.dtypes import FLOATS, float_dtype
from qgen.ir.layout import RowLayout
from qgen.ir.options import ARRAYS, MAX_LENGTH, OPTIONS, SCORES
from qgen.ir.spec import AttentionSpec, describe_params

_NUMBERS = (int, float, np.generic)


@dataclass(slots=True)
class AttentionCall:
    spec: AttentionSpec
    q: View
    k: Packed
    v: Packed
    batch: int
    kv_heads: int
    q_len: int  # With cu_seqlens_q, this counts the rows of q.
    kv_len: int  # With pages, this is as many as the table can name.
    return_lse: bool
    return_weights: str | None
    scalars: dict[str, Any]  # These and the arrays go by their fields of Args.
    arrays: dict[str, View]  # A mask and a bias still have their own shapes.
    params: dict[str, View]  # These are in the order of spec.params.

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.spec.v_head_dim)

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads * self.spec.gqa, self.q_len, self.kv_len


def check_attention(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> AttentionCall:
    """Checks all but what index arrays hold, which may change later: see `indices.check_contents`."""
    query = view_of("q", q)
    keys, values = packed_of("k", k, query), packed_of("v", v, query)
    if query.dtype not in FLOATS:
        float_dtype("q's dtype", query.dtype)

    settings: dict[str, Any] = {}
    scalars: dict[str, Any] = {}
    arrays: dict[str, View] = {}
    flags: dict[str, Any] = {}
    for name, value in options.items():
        option = OPTIONS.get(name) or _unknown(name)
        if value is option.default:
            continue
        if option.axes and not (option.check and isinstance(value, _NUMBERS)):
            view = view_of_values(name, value, query)
            if view.shape or view.device is not None or not option.check:
                arrays[option.field or name] = view
                if option.flag:
                    flags[option.flag] = True
                continue
            value = view.numpy()[()]
        if option.check and (value := option.check(name, value)) is None:
            continue
        (scalars if option.c_type else settings)[name] = value
        if option.flag:
            flags[option.flag] = True if option.c_type else value

    batch, heads, q_len, kv_len = _check_shapes(query, keys, values, arrays)
    weights, kv_heads = settings.get("return_weights"), keys.shape[1]
    if "cu_seqlens_q" in arrays:
        if weights or "mask" in arrays or "bias" in arrays:
            raise ArgumentError("mask, bias and return_weights do not go with cu_seqlens_q; use mask_mod and score_mod")
    elif q_len > scalars.get("max_query_len", q_len):
        raise ArgumentError(f"q has {q_len} queries for each request; max_query_len is {scalars['max_query_len']}")
    if arrays:
        _check_arrays(arrays, (batch, heads, q_len, kv_len), query)

    params: dict[str, View] = {}
    if "score_mod" in flags or "mask_mod" in flags or "params" in flags:
        # Functions are traced at every call, since what they close over may have changed.
        given = flags.pop("params", None)
        spec = _spec(query.dtype, keys.layout, values.layout, heads // kv_heads, params=describe_params(given), **flags)
        params = {param.name: _param(param.name, given[param.name], query) for param in spec.params}
    else:
        spec = _known_spec(query.dtype, keys.layout, values.layout, heads // kv_heads, **flags)

    if "scale" not in scalars:
        scalars["scale"] = 1 / math.sqrt(spec.head_dim)
    scalars["batch"], scalars["kv_heads"], scalars["q_len"], scalars["kv_len"] = batch, kv_heads, q_len, kv_len
    scalars["max_query_len"] = min(scalars.get("max_query_len", q_len), q_len)
    scalars["has_q_offset"] = "q_offset" in scalars or "q_offsets" in arrays
    scalars["k_tensor_scale"], scalars["v_tensor_scale"] = keys.tensor_scale or 1.0, values.tensor_scale or 1.0
    if spec.paged:
        scalars["pages"], _, scalars["page_size"], _ = keys.shape
    return AttentionCall(
        spec, query, keys, values, batch, kv_heads, q_len, kv_len, settings.get("return_lse", False), weights, scalars,
        arrays, params,
    )  # fmt: skip


def _unknown(name: str) -> Any:
    raise ArgumentTypeError(f"there is no argument {name!r}; the nearest are {validate.nearest(name, OPTIONS)}")


def _spec(dtype: str, k: RowLayout, v: RowLayout, gqa: int, **flags: Any) -> AttentionSpec:
    k_dtype, v_dtype = (layout.scale_type if layout.format.scale == "input" else None for layout in (k, v))
    return AttentionSpec(
        head_dim=k.width, v_head_dim=v.width, gqa=gqa, dtype=dtype, k_format=k.format, v_format=v.format,
        k_dtype=k_dtype, v_dtype=v_dtype, **flags,
    )  # fmt: skip


_known_spec = lru_cache(maxsize=1024)(_spec)


def _param(name: str, value: Any, q: View) -> View:
    argument = f"params[{name!r}]"
    view = view_of_values(argument, value, q)
    if 0 in view.shape:
        raise ArgumentError(f"{argument} has shape {view.shape}; an empty array has no element to index")
    if view.device is not None and not view.shape:
        raise ArgumentError(f"{argument} is a scalar on a GPU; pass a number, or shape [1] and index it with 0")
    _check_place(argument, view, q)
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
        batch, q_heads, q_len, head_dim = q.shape
        rows = batch * q_heads * q_len
    else:
        if len(q.shape) != 3:
            raise ArgumentError(f"q has shape {q.shape}; with cu_seqlens_q it must be [total_queries, heads, head_dim]")
        if len(starts.shape) != 1 or starts.shape[0] == 0:
            raise ArgumentError(f"cu_seqlens_q has shape {starts.shape}; it must be [batch + 1]")
        batch, (q_len, q_heads, head_dim) = starts.shape[0] - 1, q.shape
        rows = q_heads * q_len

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
    pages, kv_heads, kv_len, k_dim = k.shape
    if (pages, kv_heads, kv_len) != v.shape[:3]:
        raise ArgumentError(f"k has shape {k.shape} and v {v.shape}; they must agree on all axes but the last")
    if k_dim != head_dim:
        raise ArgumentError(f"k has head size {k_dim} but q has {head_dim}; they must be equal")
    if kv_heads == 0 or q_heads == 0 or q_heads % kv_heads:
        raise ArgumentError(f"q has {q_heads} heads; that must be a positive multiple of k's {kv_heads} heads")

    if table is None:
        if pages != batch:
            raise ArgumentError(f"k has batch size {pages} but q has {batch}; they must be equal")
    else:
        if len(table.shape) != 2 or table.shape[0] != batch:
            raise ArgumentError(f"page_table has shape {table.shape}; it must be [{batch}, max_pages]")
        if "seq_lens" not in arrays:
            raise ArgumentError("page_table needs seq_lens, to say how much of each request's pages is in use")
        kv_len *= table.shape[1]
    if (most := max(kv_len, rows, batch, pages)) > MAX_LENGTH:
        what = {pages: "pages", batch: "requests", rows: "query rows", kv_len: "keys"}[most]
        raise ArgumentError(f"the call has {most} {what}; at most 2**30 are allowed")
    return batch, q_heads, q_len, kv_len


def check_broadcast(argument: str, shape: tuple[int, ...], full: tuple[int, ...]) -> None:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    if len(shape) > len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ArgumentError(f"{argument} has shape {shape}; it must broadcast to {full}")


def _check_arrays(arrays: dict[str, View], scores: tuple[int, ...], q: View) -> None:
    """The shapes of the page table and of cu_seqlens_q have settled the call's sizes, and need no check here."""
    for field, view in arrays.items():
        argument, option = ARRAYS[field]
        if view.device != q.device:
            _check_place(argument, view, q)
        contents, axes = option.contents, option.axes
        if view.dtype not in contents.native and view.dtype not in contents.converted:
            raise ArgumentTypeError(f"{argument} has dtype {view.dtype}; it must be {contents.description}")
        if axes is SCORES:
            check_broadcast(argument, view.shape, scores)
        elif axes == ("batch",) and view.shape != scores[:1]:
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{scores[0]}], one for each request")
        elif axes == ("heads",) and view.shape != scores[1:2]:
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{scores[1]}], one for each query head")
