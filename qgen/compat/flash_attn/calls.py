"""The three calls."""

import math
from functools import partial
from typing import Any

import numpy as np

from qgen.arrays.libraries import selected_device, view_of
from qgen.arrays.view import View
from qgen.compat.axes import shaped
from qgen.compat.flash_attn.cache import Requests
from qgen.compat.flash_attn.rotary import Rotary
from qgen.compat.flash_attn.scores import attend, score_options, window_of
from qgen.compat.flash_attn.tensors import Arrays, Indices, check_block_table, keys_and_values
from qgen.errors import ArgumentError
from qgen.ir import validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.options import MAX_LENGTH
from qgen.ops.write_kv import write_kv

_BATCHED = "batch", "seqlen", "heads", "head_dim"
_PACKED = "total", "heads", "head_dim"
_PAGED = "blocks", "block_size", "heads", "head_dim"


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Attention of q [B, Lq, Hq, D] over k and v [B, Lk, Hkv, D], which are arrays or QTensors.

    `return_attn_probs` gives (out, the LSE [B, Hq, Lq], an empty array), as flash-attn does without dropout.
    """
    query, wants_lse = shaped("q", q, *_BATCHED), _check_flags(dropout_p, deterministic, return_attn_probs)
    k, v = keys_and_values("", k, v, query, *_BATCHED)
    arrays, window, (batch, queries, _, _) = Arrays(query), window_of(window_size, causal), query.shape
    with selected_device(query):
        options = score_options(
            arrays, batch, lambda: k.shape[2] - queries, window, softmax_scale, softcap, alibi_slopes
        )
        return _with_probs(query, *attend(arrays, query.array, k, v, options, wants_lse, backend))


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    *,
    backend: str | None = None,
) -> Any:
    """As `flash_attn_func`, for requests that lie end to end in q [total_q, Hq, D] and in k and v [total_k, Hkv, D].

    With `block_table`, k and v are [blocks, block_size, Hkv, D]. The LSE is [Hq, total_q].
    """
    query, wants_lse = shaped("q", q, *_PACKED), _check_flags(dropout_p, deterministic, return_attn_probs)
    axes = _PACKED if block_table is None else _PAGED
    k, v = keys_and_values("", k, v, query, *axes)
    arrays, window, (pages, _, page_size, _) = Arrays(query), window_of(window_size, causal), k.shape
    with selected_device(query):
        cu_q = arrays.indices("cu_seqlens_q", cu_seqlens_q, "batch + 1")
        if (batch := len(cu_q.array) - 1) < 0:
            raise ArgumentError("cu_seqlens_q is empty; it must be [batch + 1]")
        cu_k = arrays.indices("cu_seqlens_k", cu_seqlens_k, batch + 1)
        _lengths(cu_q, "max_seqlen_q", max_seqlen_q)
        lengths = _lengths(cu_k, "max_seqlen_k", max_seqlen_k)
        starts, ends = cu_k.array[:-1], cu_k.array[1:]
        options = {"cu_seqlens_q": cu_q.array, "max_query_len": int(max_seqlen_q)}
        if block_table is None:
            # All requests share one page, which is the whole of k, and each reads its own stretch of it.
            cu_k.check(page_size, f"as k has {page_size} tokens")
            options["kv_start"], ends = starts, arrays.xp.where(starts <= ends, ends, -1)
            if page_size:
                options["page_table"] = arrays.full((batch, 1), 0)
            else:  # A page cannot be empty, but a batch's rows can.
                k, v = k[[0] * batch], v[[0] * batch]
        else:
            table, ends = arrays.indices("block_table", block_table, batch, "max_blocks"), ends - starts
            capacity = page_size * table.array.shape[1]
            if lengths is not None and (longest := lengths.max(initial=0)) > capacity:
                raise ArgumentError(f"cu_seqlens_k gives a request {longest} keys; block_table holds {capacity}")
            check_block_table(table, 0, lengths, pages, page_size)
            options["page_table"] = table.array
        options["seq_lens"] = ends

        def first_query() -> Any:
            return arrays.cast(ends, "int64") - (cu_q.array[1:] - cu_q.array[:-1])

        options |= score_options(arrays, batch, first_query, window, softmax_scale, softcap, alibi_slopes)
        return _with_probs(query, *attend(arrays, query.array, k, v, options, wants_lse, backend))


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """Writes k and v [B, new, Hkv, D] into the caches at `cache_seqlens`, and then attends over the caches.

    Those are arrays or QTensors [rows, L, Hkv, D], or [blocks, block_size, Hkv, D] with `block_table`. The caller
    advances `cache_seqlens`. If the call raises, nothing was written.
    """
    query, wants_lse = shaped("q", q, *_BATCHED), validate.flag("return_softmax_lse", return_softmax_lse)
    validate.integer("num_splits", num_splits, -MAX_LENGTH, MAX_LENGTH)  # It is a hint, and schedulers have their own.
    axes = _BATCHED if block_table is None else _PAGED
    k_pool, v_pool = keys_and_values("_cache", k_cache, v_cache, query, *axes)
    arrays, window, (batch, queries, _, _) = Arrays(query), window_of(window_size, causal), query.shape
    tokens = _new_tokens(query, k, v, k_pool, v_pool)
    if tokens and cache_seqlens is None:
        raise ArgumentError("k and v need cache_seqlens, to say where in the cache they go")
    q, new = query.array, tokens[0].shape[1] if tokens else 0
    q_positions = queries if max(window) >= 0 else 1  # With no mask, all queries stand at the first new position.

    with selected_device(query):
        rotary = None
        if rotary_cos is not None or rotary_sin is not None:
            if not tokens:
                raise ArgumentError("rotary_cos and rotary_sin need the new tokens, k and v")
            rotary = Rotary(arrays, rotary_cos, rotary_sin, rotary_interleaved)
            if rotary.positions < max(new, q_positions):
                raise ArgumentError(f"rotary_cos has {rotary.positions} rows; {max(new, q_positions)} are needed")
        requests = Requests(
            arrays, k_pool.shape, new, rotary.positions - max(new, q_positions) if rotary else None,
            cache_seqlens, cache_batch_idx, cache_leftpad, block_table,
        )  # fmt: skip
        if rotary:
            q = rotary("q", query, requests.positions(q_positions))
        append = None
        if new:
            k = rotary("k", tokens[0], requests.positions(new)) if rotary else tokens[0].array
            k, v = (each.reshape(batch * new, *each.shape[2:]) for each in (k, tokens[1].array))
            append = partial(write_kv, k, v, k_pool, v_pool, requests.slots(), backend)
        if requests.table is None and k_pool.shape[0] > batch:
            k_pool, v_pool = k_pool[:batch], v_pool[:batch]

        def first_query() -> Any:
            return arrays.cast(requests.ends, "int64") - queries

        options = {"seq_lens": requests.ends, "kv_start": requests.starts, "page_table": requests.table}
        options |= score_options(arrays, batch, first_query, window, softmax_scale, softcap, alibi_slopes)
        out, lse = attend(arrays, q, k_pool, v_pool, options, wants_lse, backend, append)
    return (out, lse) if wants_lse else out


def _check_flags(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> bool:
    """Returns whether the LSE is wanted. `deterministic` concerns only the backward pass."""
    if validate.real("dropout_p", dropout_p):
        raise ArgumentError(f"dropout_p is {dropout_p}; qgen is for inference only, so it must be 0")
    validate.flag("deterministic", deterministic)
    return validate.flag("return_attn_probs", return_attn_probs)


def _with_probs(query: View, out: Any, lse: Any) -> Any:
    return out if lse is None else (out, lse, query.empty((0,), query.dtype).array)


def _lengths(starts: Indices, argument: str, promise: Any) -> np.ndarray[Any, Any] | None:
    """The requests' lengths, checked against the longest that was promised, or None if they lie on a GPU."""
    is_scalar = hasattr(promise, "shape") and math.prod(promise.shape) == 1
    most = validate.integer(argument, promise.item() if is_scalar else promise, 0, 2**63)
    if starts.host is None:
        return None
    lengths = np.diff(starts.host.astype(np.int64))
    if (lengths < 0).any():
        raise ArgumentError(f"{starts.argument} is {starts.host}; it must never fall")
    if (longest := int(lengths.max(initial=0))) > most:
        raise ArgumentError(f"{starts.argument} gives a request {longest} tokens; {argument} is {most}")
    return lengths


def _new_tokens(query: View, k: Any, v: Any, k_pool: Any, v_pool: Any) -> list[View]:
    if k is None or v is None:
        if k is not v:
            raise ArgumentError("k and v come together")
        return []
    views, batch = [view_of("k", k, query), view_of("v", v, query)], query.shape[0]
    for name, view, (_, heads, _, width) in zip("kv", views, (k_pool.shape, v_pool.shape), strict=True):
        float_dtype(f"{name}'s dtype", view.dtype)
        if view.shape != (batch, *views[0].shape[1:2], heads, width):
            raise ArgumentError(
                f"{name} has shape {view.shape}; it must be [{batch}, new, {heads}, {width}], with as many new "
                "tokens in k as in v"
            )
    return views
