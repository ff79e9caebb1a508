"""`qgen.merge`."""

import math
from collections.abc import Sequence
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.codegen.merge import PARTS, plan_merge
from qgen.codegen.plan import Plan
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import FLOATS, ITEMSIZE, float_dtype
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Program, by_shape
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
    first = view_of("outs[0]", outs[0])
    parts = [
        (view_of(f"outs[{i}]", outs[i], first) if i else first, view_of(f"lses[{i}]", lses[i], first))
        for i in range(len(outs))
    ]
    _check(parts)
    machine = select_backend(backend, first)
    while len(parts) > PARTS:
        parts[:PARTS] = [_merged(parts[:PARTS], "float32", machine)]
    out, lse = _merged(parts, out_dtype or first.dtype, machine)
    return out.array, lse.array


def _check(parts: list[tuple[View, View]]) -> None:
    first = parts[0][0]
    if not first.shape:
        raise ArgumentError("outs[0] has shape (); it needs at least the axis of channels")
    for i, part in enumerate(parts):
        for name, view, shape in zip((f"outs[{i}]", f"lses[{i}]"), part, (first.shape, first.shape[:-1]), strict=True):
            if view.dtype not in FLOATS:
                float_dtype(f"{name}'s dtype", view.dtype)
            if view.shape != shape:
                raise ArgumentError(f"{name} has shape {view.shape}; with outs[0] of {first.shape} it must be {shape}")
            if view.device != first.device:
                raise ArgumentError(f"{name} is on {view.place} but outs[0] is on {first.place}")


def _merged(parts: list[tuple[View, View]], dtype: str, backend: Backend) -> tuple[View, View]:
    like = parts[0][0]
    operands = Operands(backend, like, {"parts": len(parts), "width": like.shape[-1]})
    out, lse = operands.new("out", like.shape, dtype), operands.new("lse", like.shape[:-1], "float32")
    for number, part in enumerate(parts):
        operands.values[f"out{number}"], operands.values[f"lse{number}"] = part
    operands.make_dense()
    for field, view in operands.values.items():
        if isinstance(view, View):
            operands.values[field] = view.reshaped((math.prod(view.shape),), (ITEMSIZE[view.dtype],))
    rows = operands.values["rows"] = math.prod(lse.shape)
    _program(dtype, backend, backend.processors, tuple(operands.values), rows).bind(operands).run_once()
    return out, lse


@by_shape
def _program(dtype: str, backend: Backend, processors: int, fields: tuple[str, ...], rows: int) -> Program:
    return Program(plan_merge(dtype, backend.target, rows) if rows else Plan(()), backend, processors, fields)
