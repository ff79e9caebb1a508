"""`qgen.merge`."""

import math
from collections.abc import Sequence
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.shapes import by_shape
from qgen.arrays.view import View
from qgen.codegen.merge import PARTS, plan_merge
from qgen.codegen.plan import Plan
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, float_dtype
from qgen.runtime.backend import Backend
from qgen.runtime.executable import LoadedPlan
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend


def merge(
    outs: Sequence[Any], lses: Sequence[Any], *, out_dtype: Any = None, backend: str | None = None
) -> tuple[Any, Any]:
    """Joins the outputs and LSEs of attention over disjoint sets of keys into those over all of them.

    Sinks must have been given to exactly one part. A part whose LSE is -inf is ignored, whatever its output holds.
    The result has the first output's dtype unless `out_dtype` names another.
    """
    for name, given in (("outs", outs), ("lses", lses)):
        if not isinstance(given, Sequence) and not hasattr(given, "shape"):
            raise ArgumentTypeError(f"{name} is a {type(given).__name__}; it must be a list of arrays")
    if len(outs) != len(lses) or not len(outs):
        raise ArgumentError(f"there are {len(outs)} outs and {len(lses)} lses; they must be as many, and at least one")
    out_dtype = None if out_dtype is None else float_dtype("out_dtype", out_dtype)
    like = view_of("outs[0]", outs[0])
    views = [like, view_of("lses[0]", lses[0], like)]
    for i in range(1, len(outs)):
        views += view_of(f"outs[{i}]", outs[i], like), view_of(f"lses[{i}]", lses[i], like)
    machine = select_backend(backend, like)
    if len(outs) > PARTS:
        _check(views)
    while len(views) > 2 * PARTS:
        views[: 2 * PARTS] = _merged(views[: 2 * PARTS], "float32", machine)
    out, lse = _merged(views, out_dtype or like.dtype, machine)
    return out.array, lse.array


def _check(views: list[View]) -> None:
    """`views` are each part's output and LSE in turn."""
    first = views[0]
    if not first.shape:
        raise ArgumentError("outs[0] has shape (); it needs at least the axis of channels")
    for at, view in enumerate(views):
        name, shape = (f"lses[{at // 2}]", first.shape[:-1]) if at % 2 else (f"outs[{at // 2}]", first.shape)
        float_dtype(f"{name}'s dtype", view.dtype)
        if view.shape != shape:
            raise ArgumentError(f"{name} has shape {view.shape}; with outs[0] of {first.shape} it must be {shape}")
        if view.device != first.device:
            raise ArgumentError(f"{name} is on {view.place} but outs[0] is on {first.place}")


def _merged(views: list[View], dtype: str, backend: Backend) -> list[View]:
    like, processors = views[0], backend.processors
    loaded = _load_plan((dtype, backend, processors, *map(View.whole_form, views)), views, dtype, backend, processors)
    results = [like.empty(like.shape, dtype), like.empty(like.shape[:-1], "float32")]
    loaded.bind(views + results, (), like).run()
    return results


@by_shape
def _load_plan(views: list[View], dtype: str, backend: Backend, processors: int) -> LoadedPlan:
    _check(views)
    operands, (*leading, width) = Operands(backend, processors), views[0].shape
    for at, view in enumerate(views):
        field, strides = f"{('out', 'lse')[at % 2]}{at // 2}", (ITEMSIZE[view.dtype],)
        operands.elements(field, view, strides, view.dtype, must_copy=not view.is_dense)
    operands.result("out", len(leading) + 1, dtype, (ITEMSIZE[dtype],))
    operands.result("lse", len(leading), "float32", (4,))
    rows = math.prod(leading)
    plan = plan_merge(dtype, backend.target, rows) if rows else Plan(())
    return LoadedPlan(plan, operands, (), {"rows": rows, "width": width, "parts": len(views) // 2})
