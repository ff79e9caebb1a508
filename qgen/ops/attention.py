"""`qgen.attention`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qgen.arrays import indices
from qgen.arrays.attention_call import AttentionCall, check_attention
from qgen.arrays.outputs import check_out
from qgen.arrays.view import View
from qgen.codegen.attention import plan_attention
from qgen.codegen.plan import Plan
from qgen.codegen.variant import Problem, variant_of
from qgen.ir.options import ARRAYS, INDICES, SCORES
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.runtime import tunings
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Executable, Program, by_shape
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend

K_FIELDS, V_FIELDS = (tuple(f"{tensor}_{part}" for part in ("codes", "scales", "biases")) for tensor in "kv")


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
    options = locals()
    del options["q"], options["k"], options["v"], options["out"], options["backend"]
    call = check_attention(q, k, v, options)
    executable, results = bind_attention(call, select_backend(backend, call.q), out)
    executable.run_once()
    return results


def bind_attention(
    call: AttentionCall, backend: Backend, out: Any = None, preferred: Sequence[Schedule] = ()
) -> tuple[Executable, Any]:
    """The call's executable, and what `attention` returns once that has run. `preferred` overrules tunings."""
    spec, q = call.spec, call.q
    operands = Operands(backend, q, call.scalars)
    values, is_ragged = operands.values, "cu_seqlens_q" in call.arrays
    alignments = operands.rows("q", q), operands.packed(K_FIELDS, call.k), operands.packed(V_FIELDS, call.v)
    check = _bind_options(call, operands) if call.arrays else None
    if call.params:
        _bind_params(call, operands)

    if out is None:
        results = operands.new("out", call.out_shape, spec.out_dtype).array
        out_alignment = values["out"].row_alignment()
    else:
        given = check_out(out, call.out_shape, spec.out_dtype, q)
        inputs = [view for view in values.values() if isinstance(view, View)]
        results, out_alignment = given.array, operands.output("out", given, inputs)
    if call.return_lse or call.return_weights:
        results = results, *_bind_other_results(call, operands)
    if is_ragged:
        for field in ("q", "out", "lse")[: 2 + call.return_lse]:
            values[field] = _by_head(values[field])

    program = _program(
        spec, backend, backend.processors, preferred, tuple(values), call.batch, call.kv_heads, call.q_len,
        values["max_query_len"], _bound(call.kv_len), _bound(values.get("window", 0)), values.get("page_size", 0),
        call.return_weights, (*alignments, out_alignment) if operands.is_cuda else None,
    )  # fmt: skip
    return program.bind(operands, check), results


def _bound(keys: int) -> int:
    """Plans take the next power of two, so that a growing cache seldom needs a new one."""
    return keys and 1 << (keys - 1).bit_length()


def _bind_options(call: AttentionCall, operands: Operands) -> Callable[[Mapping[str, Any]], None] | None:
    """Returns the check of what index arrays hold, if any of them lies on the host."""
    check = None
    for field, view in call.arrays.items():
        option = ARRAYS[field][1]
        native = option.contents.native
        seen = operands.elements(field, view, view.dtype if view.dtype in native else native[0])
        if option.axes is SCORES:
            operands.values[field] = seen.broadcast(call.scores_shape)
        if view.device is None and option.contents is INDICES:
            check = indices.check_contents
    return check


def _bind_params(call: AttentionCall, operands: Operands) -> None:
    for slot, (param, view) in enumerate(zip(call.spec.params, call.params.values(), strict=True)):
        if param.ndim:
            operands.elements(f"param{slot}", view, view.dtype)
            operands.values.update({f"param{slot}_size{axis}": size for axis, size in enumerate(view.shape)})
        else:
            number = view.numpy().astype("float32" if param.dtype == "float32" else "int64").item()
            operands.values[f"param{slot}"] = number


def _bind_other_results(call: AttentionCall, operands: Operands) -> list[Any]:
    """The LSE and the weights, whichever are asked for."""
    results = [operands.new("lse", call.q.shape[:-1], "float32")] if call.return_lse else []
    if call.return_weights == "all":
        results.append(operands.new("weights", call.scores_shape, "float32"))
    elif call.return_weights:  # Kernels see these with an axis of queries too.
        batch, heads, _, keys = call.scores_shape
        results.append(weights := operands.new("weights", (batch, heads, keys), "float32"))
        operands.values["weights"] = weights.reshaped((batch, heads, 1, keys), (*weights.strides[:2], 0, 4))
    return [view.array for view in results]


def _by_head(view: View) -> View:
    """Packed [query, head, ...] as [request, head, query, ...], in which every request sees all queries."""
    shape, strides = view.shape, view.strides
    return view.reshaped((1, shape[1], shape[0], *shape[2:]), (0, strides[1], strides[0], *strides[2:]))


@by_shape
def _program(
    spec: AttentionSpec,
    backend: Backend,
    processors: int,
    preferred: Sequence[Schedule],
    fields: tuple[str, ...],
    batch: int,
    kv_heads: int,
    q_len: int,
    max_query_len: int,
    kv_len: int,
    window: int,
    page_size: int,
    weights: str | None,
    alignments: tuple[int, tuple[int, ...], tuple[int, ...], int] | None,
) -> Program:
    """The arguments are the call's shape. Nothing else of a call reaches the planner."""
    is_ragged, alignment = "cu_seqlens_q" in fields, {}
    if not (batch or is_ragged) or not (q_len or (weights in ("last", "sum") and kv_len)):
        return Program(Plan(()), backend, processors, fields)
    if alignments:
        q, k, v, out = alignments
        alignment = {"q": q, **dict(zip(K_FIELDS, k, strict=False)), **dict(zip(V_FIELDS, v, strict=False)), "out": out}
    variant = variant_of(spec)
    problem = Problem(
        batch, kv_heads, q_len, kv_len, processors, is_ragged, page_size, window, weights, alignment, max_query_len
    )
    plan = plan_attention(variant, problem, backend.target, preferred or tunings.preferred(variant, backend))
    return Program(plan, backend, processors, fields)
