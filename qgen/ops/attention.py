"""`qgen.attention`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from qgen.arrays import indices
from qgen.arrays.attention_arguments import AttentionArguments, split_attention
from qgen.arrays.attention_shape import AttentionShape, attention_shape
from qgen.arrays.outputs import check_out
from qgen.arrays.shapes import bound, by_shape
from qgen.arrays.view import View
from qgen.codegen.attention import plan_attention
from qgen.codegen.plan import Plan
from qgen.codegen.signature import Axis
from qgen.codegen.variant import Problem, over_cache, variant_of
from qgen.ir.options import ARRAYS, INDICES, LISTS, OPTIONS, SCORES
from qgen.ir.schedule import Schedule
from qgen.runtime import tunings
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Executable, LoadedPlan
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend

_ROWS = (Axis(0), Axis(1), Axis(2))
_PACKED_ROWS = (0, Axis(1), Axis(0))  # Of [query, head, channel], every request sees all queries.


def attention(q: Any, k: Any, v: Any, *, out: Any = None, backend: str | None = None, **options: Any) -> Any:
    """Fused attention of q [B, Hq, Lq, D] over k [B, Hkv, Lk, D] and v [B, Hkv, Lk, Dv], arrays or QTensors.

    Returns out [B, Hq, Lq, Dv], or a tuple of it, then the LSE and the weights, whichever are asked for.

    A score is `scale * q.k` (by default 1/sqrt(D)), capped at `softcap` by tanh, plus `bias`, less
    `alibi_slopes[h] * |q_pos - kv_pos|`, then passed through `score_mod(score, b, h, q_pos, kv_pos, ...)`. A key is
    seen if it lies in [`kv_start`, `seq_lens`) and `causal`, `window`, `mask` and `mask_mod(b, h, q_pos, kv_pos, ...)`
    all keep it. Unless `q_offset` says otherwise, the queries are the newest tokens. A row that sees no key gives
    zeros. docs/attention.md describes every option.
    """
    arguments = split_attention(q, k, v, options)
    shape = attention_shape(arguments.shape, arguments)
    executable, results = bind_attention(arguments, shape, select_backend(backend, arguments.q), out)
    executable.run()
    return results


def spell_out_options(function: Callable[..., Any]) -> None:
    """Shows the options in `function`'s signature. Declared there, they would cost each call a launch's time."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    options = [inspect.Parameter(name, own[-1].kind, default=option.default) for name, option in OPTIONS.items()]
    function.__dict__["__signature__"] = signature.replace(parameters=[*own[:3], *options, *own[3:]])


spell_out_options(attention)


def bind_attention(
    arguments: AttentionArguments, shape: AttentionShape, backend: Backend, out: Any, preferred: Sequence[Schedule] = ()
) -> tuple[Executable, Any]:
    """The call's executable, and what `attention` returns once that has run. `preferred` overrules stored tunings."""
    q, processors = arguments.q, backend.processors
    views = [q, *arguments.k.views, *arguments.v.views, *arguments.arrays.values()]
    if out is None:
        result, out_form = q.library.empty(shape.out_shape, shape.spec.out_dtype, q), None
    else:
        result = check_out(out, shape.out_shape, shape.spec.out_dtype, q)
        out_form = result.row_alignment(), result.overlaps(views)
    key = shape, backend, processors, preferred, out_form
    loaded = _load_plan(key, arguments, shape, backend, processors, preferred, result, out_form)

    views.append(result)
    results = result.array
    if shape.return_lse or shape.return_weights:
        views += (others := _other_results(shape, arguments.scalars["kv_len"], q))
        results = results, *[view.array for view in others]
    return loaded.bind(views, arguments.scalars.values(), q), results


def _other_results(shape: AttentionShape, kv_len: int, q: View) -> list[View]:
    results = [q.empty(q.shape[:-1], "float32")] if shape.return_lse else []
    if shape.return_weights:
        batch, heads, _, _ = scores = shape.scores_shape(kv_len)
        results.append(q.empty(scores if shape.return_weights == "all" else (batch, heads, kv_len), "float32"))
    return results


@by_shape
def _load_plan(
    arguments: AttentionArguments,
    shape: AttentionShape,
    backend: Backend,
    processors: int,
    preferred: Sequence[Schedule],
    out: View,
    out_form: tuple[int, bool] | None,
) -> LoadedPlan:
    operands, is_ragged = Operands(backend, processors), "cu_seqlens_q" in arguments.arrays
    rows = _PACKED_ROWS if is_ragged else _ROWS
    alignment = {"q": operands.rows("q", arguments.q, rows)}
    for name, packed in (("k", arguments.k), ("v", arguments.v)):
        for (part, view), need in zip(packed.parts.items(), packed.layout.part_alignments, strict=False):
            alignment[f"{name}_{part}"] = operands.rows(f"{name}_{part}", view, _ROWS, need)
    has_host_indices = False
    for field, view in arguments.arrays.items():
        if field in ("k_new", "v_new"):
            alignment[field] = operands.rows(field, view, rows)
        else:
            has_host_indices |= _take_array(operands, field, view)
    if out_form is None:
        operands.result("out", len(out.shape), out.dtype, rows)
        alignment["out"] = out.row_alignment()
    else:
        alignment["out"] = operands.output("out", out, rows, must_copy=out_form[1])
    if shape.return_lse:
        operands.result("lse", len(shape.out_shape) - 1, "float32", rows)
    if shape.return_weights:  # Kernels see "last" and "sum" with an axis of queries too.
        is_whole = shape.return_weights == "all"
        operands.result("weights", 3 + is_whole, "float32", _ROWS if is_whole else (Axis(0), Axis(1), 0))

    plan, scalars, variant = Plan(()), arguments.scalars, variant_of(shape.spec)
    if arguments.cache:
        variant = over_cache(variant, arguments.cache)
    if shape.batch or is_ragged:
        problem = Problem(
            shape.batch, shape.kv_heads, shape.q_len, bound(scalars["kv_len"]), processors, is_ragged,
            shape.constants.get("page_size", 0), bound(scalars.get("window", 0)), shape.return_weights, alignment,
            scalars.get("max_query_len"), new_len=scalars.get("new_len", 0),
            padded=arguments.cache is not None and "seq_lens" in arguments.arrays, lists=shape.lists,
            mask_has_heads="mask" in arguments.arrays and arguments.arrays["mask"].shape[-3:-2] > (1,),
        )  # fmt: skip
        plan = plan_attention(variant, problem, backend.target, preferred or tunings.preferred(variant, backend))
    check = indices.check_contents if has_host_indices else None
    return LoadedPlan(plan, operands, tuple(arguments.scalars), shape.constants, check)


def _take_array(operands: Operands, field: str, view: View) -> bool:
    """Takes an option's array, a param or head scales. Returns whether it holds indices that the host can check."""
    strides: tuple[int, ...] = tuple(map(Axis, range(len(view.shape))))
    if field not in ARRAYS:
        operands.elements(field, view, strides, view.dtype)
        return False
    option = ARRAYS[field][1]
    if option.axes in (SCORES, LISTS):
        strides = (0, 0, 0, 0, *[0 if view.shape[axis] == 1 else axis for axis in strides])[-4:]
    native = option.contents.native
    operands.elements(field, view, strides, view.dtype if view.dtype in native else native[0])
    return option.contents is INDICES and view.device is None
