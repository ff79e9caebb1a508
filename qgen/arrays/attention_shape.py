"""The checks of an attention call, and what they establish. Back ends and the reference both start from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qgen.arrays.attention_arguments import AttentionArguments
from qgen.arrays.packed import Packed
from qgen.arrays.shapes import by_shape
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import float_dtype
from qgen.ir.options import ARRAYS, MAX_LENGTH, OPTIONS, SCORES, BlockLists
from qgen.ir.spec import AttentionSpec


@dataclass(frozen=True, eq=False)
class AttentionShape:
    """What holds for every call of one shape."""

    spec: AttentionSpec
    out_shape: tuple[int, ...]
    batch: int
    kv_heads: int
    q_len: int  # With cu_seqlens_q, this counts the rows of q.
    constants: Mapping[str, Any]  # These are the scalars of Args that the shape settles.
    return_lse: bool
    return_weights: str | None
    lists: BlockLists | None

    def scores_shape(self, kv_len: int) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads * self.spec.gqa, self.q_len, kv_len


def check_attention(arguments: AttentionArguments) -> AttentionShape:
    """Checks all but what index arrays hold, which may change later: see `indices.check_contents`."""
    q, k, v, arrays, scalars = arguments.q, arguments.k, arguments.v, arguments.arrays, arguments.scalars
    float_dtype("q's dtype", q.dtype)
    batch, heads, q_len, kv_len = _check_shapes(q, k, v, arrays)
    weights, most_queries = arguments.settings.get("return_weights"), scalars.get("max_query_len", q_len)
    if "cu_seqlens_q" in arrays:
        if weights or "mask" in arrays or "bias" in arrays:
            raise ArgumentError("mask, bias and return_weights do not go with cu_seqlens_q; use mask_mod and score_mod")
    elif q_len > most_queries:
        raise ArgumentError(f"q has {q_len} queries for each request; max_query_len is {most_queries}")
    _check_arrays(arrays, (batch, heads, q_len, kv_len), q)
    spec = _spec(arguments, heads // k.shape[1])

    constants: dict[str, Any] = {"batch": batch, "kv_heads": k.shape[1], "q_len": q_len}
    constants["max_query_len"] = min(most_queries, q_len)
    if lists := _check_lists(arguments, batch, constants["max_query_len"]):
        if (query_blocks := arrays["key_blocks"].shape[2]) > 1:  # The lists promise that no request is longer.
            constants["max_query_len"] = min(constants["max_query_len"], query_blocks * lists.block_queries)
        constants |= lists._asdict()
    constants["has_q_offset"] = "q_offset" in scalars or "q_offsets" in arrays
    if "scale" not in scalars:
        constants["scale"] = 1 / math.sqrt(spec.head_dim)
    if spec.paged:
        constants |= {"pages": k.shape[0], "page_size": k.shape[2]}
    for slot, param in enumerate(spec.params):
        if view := arrays.get(f"param{slot}"):
            _check_param(f"params[{param.name!r}]", view, q)
            constants |= {f"param{slot}_size{axis}": size for axis, size in enumerate(view.shape)}
    out_shape, wants_lse = (*q.shape[:-1], spec.v_head_dim), arguments.settings.get("return_lse", False)
    return AttentionShape(spec, out_shape, batch, k.shape[1], q_len, constants, wants_lse, weights, lists)


attention_shape = by_shape(check_attention)


def _spec(arguments: AttentionArguments, gqa: int) -> AttentionSpec:
    fields: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if option.flag and name in arguments.settings:
            fields[option.flag] = arguments.settings[name]
        elif option.flag and (name in arguments.scalars or name in arguments.arrays):
            fields[option.flag] = True
    for name, layout in (("k", arguments.k.layout), ("v", arguments.v.layout)):
        fields[f"{name}_format"] = layout.format
        fields[f"{name}_dtype"] = layout.scale_type if layout.format.scale == "input" else None
    fields["head_dim"], fields["v_head_dim"] = arguments.k.shape[3], arguments.v.shape[3]
    return AttentionSpec(gqa=gqa, dtype=arguments.q.dtype, v_in_k=arguments.v_in_k, **fields)


def _check_lists(arguments: AttentionArguments, batch: int, most_queries: int) -> BlockLists | None:
    view, size = arguments.arrays.get("key_blocks"), arguments.settings.get("block_size")
    if view is None or size is None:
        if view is not size:
            raise ArgumentError("key_blocks and block_size=(queries, keys) come together")
        return None
    (queries, keys), kv_heads = size, arguments.k.shape[1]
    full = batch, kv_heads, -(-most_queries // queries)
    # The host cannot see how long the longest packed request is.
    checked = 2 if "cu_seqlens_q" in arguments.arrays and view.shape[2:3] != (0,) else 3
    if len(view.shape) != 4 or any(view.shape[axis] not in (1, full[axis]) for axis in range(checked)):
        raise ArgumentError(
            f"key_blocks has shape {view.shape}; it must be [{batch}, {kv_heads}, {full[2]}, n], with a list for each "
            f"request, KV head and block of {queries} queries, or have 1 on an axis that shares its lists"
        )
    if view.shape[3] * keys > MAX_LENGTH:
        raise ArgumentError(f"key_blocks lists {view.shape[3]} blocks of {keys} keys; at most 2**30 keys are allowed")
    return BlockLists(max(min(queries, most_queries) if view.shape[2] > 1 else most_queries, 1), keys, view.shape[3])


def _check_param(argument: str, view: View, q: View) -> None:
    if 0 in view.shape:
        raise ArgumentError(f"{argument} has shape {view.shape}; an empty array has no element to index")
    _check_place(argument, view, q)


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
        if table is not None and (tensor.shape[2] == 0 or tensor.shape[2] % tensor.layout.token_unit):
            raise ArgumentError(
                f"{name} has pages of {tensor.shape[2]} tokens; {tensor.layout.format.name} needs a positive multiple "
                f"of {tensor.layout.token_unit}"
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
    for what, count in (("keys", kv_len), ("query rows", rows), ("requests", batch), ("pages", pages)):
        if count > MAX_LENGTH:
            raise ArgumentError(f"the call has {count} {what}; at most 2**30 are allowed")
    return batch, q_heads, q_len, kv_len


def check_broadcast(argument: str, shape: tuple[int, ...], full: tuple[int, ...]) -> None:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    if len(shape) > len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ArgumentError(f"{argument} has shape {shape}; it must broadcast to {full}")


def _check_arrays(arrays: dict[str, View], scores: tuple[int, ...], q: View) -> None:
    """The shapes of the page table and of cu_seqlens_q have settled the call's sizes, and need no check here."""
    for field, (argument, option) in ARRAYS.items():
        if (view := arrays.get(field)) is None:
            continue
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
