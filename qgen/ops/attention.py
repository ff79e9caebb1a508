"""`qgen.attention`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from qgen.arrays.attention_call import AttentionCall, check_attention
from qgen.arrays.outputs import check_out
from qgen.arrays.view import View
from qgen.codegen.attention import plan_attention
from qgen.codegen.signature import Value
from qgen.codegen.variant import Problem, variant_of
from qgen.ir.dtypes import FLOATS, float_dtype
from qgen.ops import operands
from qgen.ops.replay import Record, Replays
from qgen.runtime import tunings
from qgen.runtime.backend import Backend
from qgen.runtime.select import select_backend

_ROW_ARRAYS = ("q", "out", *(f"{tensor}_{part}" for tensor in "kv" for part in ("codes", "scales", "biases")))
_replays = Replays()


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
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
    out: Any = None,
    backend: str | None = None,
    max_query_len: int | None = None,
) -> Any:
    """Fused attention of q [B, Hq, Lq, D] over k [B, Hkv, Lk, D] and v [B, Hkv, Lk, Dv], arrays or QTensors.

    Returns out [B, Hq, Lq, Dv], or a tuple of it, then the LSE and the weights, whichever are asked for.

    A score is `scale * q.k` (by default 1/sqrt(D)), capped at `softcap` by tanh, plus `bias`, less
    `alibi_slopes[h] * |q_pos - kv_pos|`, then passed through `score_mod(score, b, h, q_pos, kv_pos, ...)`. A key is
    seen if it lies in [`kv_start`, `seq_lens`) and `causal`, `window`, `mask` and `mask_mod(b, h, q_pos, kv_pos, ...)`
    all keep it. Unless `q_offset` says otherwise, the queries are the newest tokens. A row that sees no key gives
    zeros. docs/attention.md describes every option.
    """
    options = {
        "scale": scale, "causal": causal, "window": window, "softcap": softcap, "seq_lens": seq_lens,
        "kv_start": kv_start, "q_offset": q_offset, "kv_offset": kv_offset, "mask": mask, "bias": bias,
        "alibi_slopes": alibi_slopes, "sinks": sinks, "score_mod": score_mod, "mask_mod": mask_mod, "params": params,
        "page_table": page_table, "cu_seqlens_q": cu_seqlens_q, "return_lse": return_lse,
        "return_weights": return_weights, "batch_invariant": batch_invariant, "max_query_len": max_query_len,
        "out_dtype": None if out_dtype is None else float_dtype("out_dtype", out_dtype),
    }  # fmt: skip
    arguments = {"q": q, "k": k, "v": v, "out": out, "backend": backend, **options}
    if (result := _replays.attempt(arguments)) is not None:
        return result
    call = check_attention(q, k, v, **options)
    return execute(call, select_backend(backend, call.q), out, record=partial(_replays.record, arguments))


def execute(
    call: AttentionCall,
    backend: Backend,
    out: Any = None,
    preferred: Any = None,
    record: Record | None = None,
) -> Any:
    """Runs a checked call, by default under the stored tunings."""
    q, out_dtype = call.q, call.spec.out_dtype
    values = _inputs(call, backend)
    if out is None:
        result = written = q.empty(call.out_shape, out_dtype)
    else:
        result = check_out(out, call.out_shape, out_dtype, q)
        written = operands.output_for(result, backend, (view for view in values.values() if isinstance(view, View)))
    values["out"] = _by_head(call, written)
    results = [result.array]
    if call.return_lse:
        lse = q.empty(q.shape[:-1], "float32")
        values["lse"] = _by_head(call, lse)
        results.append(lse.array)
    if call.return_weights:
        values["weights"] = weights = _new_weights(call)
        results.append(weights.array)

    if (call.batch or call.is_ragged) and (call.q_len or (call.return_weights in ("last", "sum") and call.kv_len)):
        variant, problem = variant_of(call.spec), _problem(call, backend, values)
        plan = plan_attention(variant, problem, backend.target, preferred or tunings.preferred(variant, backend))
        backend.run(plan, values, q)
        operands.deliver(written, result)
        if record:
            record(backend, plan, values)
    return results[0] if len(results) == 1 else tuple(results)


def _new_weights(call: AttentionCall) -> View:
    """Kernels see [request, head, query, key], with one query for "last" and "sum"."""
    batch, heads, _, keys = call.scores_shape
    if call.return_weights == "all":
        return call.q.empty(call.scores_shape, "float32")
    weights = call.q.empty((batch, heads, keys), "float32")
    return weights.reshaped((batch, heads, 1, keys), (*weights.strides[:2], 0, 4))


def _by_head(call: AttentionCall, view: View) -> View:
    """Packed [query, head, ...] as [request, head, query, ...], in which every request sees all queries."""
    if not call.is_ragged:
        return view
    (queries, heads, *rest), (query_stride, head_stride, *rest_strides) = view.shape, view.strides
    return view.reshaped((1, heads, queries, *rest), (0, head_stride, query_stride, *rest_strides))


def _inputs(call: AttentionCall, backend: Backend) -> dict[str, Value]:
    values: dict[str, Value] = {
        "q": _by_head(call, operands.dense_rows(call.q, backend)),
        "batch": call.batch,
        "kv_heads": call.kv_heads,
        "q_len": call.q_len,
        "kv_len": call.kv_len,
        "max_query_len": call.q_len if call.max_query_len is None else min(call.q_len, call.max_query_len),
        "scale": call.scale,
        "softcap": call.softcap,
        "window": call.window,
        "q_offset": call.q_offset or 0,
        "has_q_offset": call.q_offset is not None or "q_offsets" in call.arrays,
        "kv_offset": call.kv_offset,
    }
    if call.spec.paged:
        values["pages"], _, values["page_size"], _ = call.k.shape
    for name, tensor in (("k", call.k), ("v", call.v)):
        values[f"{name}_tensor_scale"] = tensor.tensor_scale or 1.0
        for part, view in operands.packed_rows(tensor, backend).items():
            values[f"{name}_{part}"] = view

    for name, view in call.arrays.items():
        # Kernels read 32- and 64-bit signed integers, and floats of every size.
        if name in ("alibi_slopes", "sinks"):
            dtype = None if view.dtype in (*FLOATS, "float64") else "float32"
        else:
            dtype = None if name in ("mask", "bias") or view.dtype == "int32" else "int64"
        view = operands.elementwise(view, backend, call.q, dtype)
        values[name] = operands.broadcast(view, call.scores_shape) if name in ("mask", "bias") else view

    for slot, (param, view) in enumerate(zip(call.spec.params, call.params, strict=True)):
        if param.ndim:
            values[f"param{slot}"] = operands.elementwise(view, backend, call.q)
            values.update({f"param{slot}_size{axis}": size for axis, size in enumerate(view.shape)})
        else:
            values[f"param{slot}"] = view.numpy().astype("float32" if param.dtype == "float32" else "int64").item()
    return values


def _problem(call: AttentionCall, backend: Backend, values: Mapping[str, Value]) -> Problem:
    rows = _ROW_ARRAYS if backend.target.is_cuda else ()
    alignment = {name: view.alignment for name in rows if isinstance(view := values.get(name), View)}
    page_size = call.k.shape[2] if call.spec.paged else 0
    return Problem(
        call.batch, call.kv_heads, call.q_len, call.kv_len and 1 << (call.kv_len - 1).bit_length(), backend.processors, call.is_ragged, page_size, call.window,
        call.return_weights, alignment, call.max_query_len,
    )  # fmt: skip
