"""`qgen.merge`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.codegen.merge import PARTS, plan_merge
from qgen.codegen.signature import Value
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, float_dtype
from qgen.ops import operands
from qgen.ops.replay import Record, Replays
from qgen.runtime.backend import Backend
from qgen.runtime.select import select_backend

_replays = Replays()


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
    arguments = {"out_dtype": out_dtype, "backend": backend}
    for i in range(len(outs)):
        arguments[f"out{i}"], arguments[f"lse{i}"] = outs[i], lses[i]
    if (result := _replays.attempt(arguments)) is not None:
        return result[0], result[1]
    parts = [(view_of(f"outs[{i}]", outs[i]), view_of(f"lses[{i}]", lses[i])) for i in range(len(outs))]
    _check(parts)
    first = parts[0][0]
    machine, dtype = select_backend(backend, first), out_dtype or first.dtype
    record = partial(_replays.record, arguments) if len(parts) <= PARTS else None
    while len(parts) > PARTS:
        parts[:PARTS] = [_merged(parts[:PARTS], "float32", machine)]
    out, lse = _merged(parts, dtype, machine, record)
    return out.array, lse.array


def _check(parts: list[tuple[View, View]]) -> None:
    first = parts[0][0]
    if not first.shape:
        raise ArgumentError("outs[0] has shape (); it needs at least the axis of channels")
    for i, part in enumerate(parts):
        for name, view, shape in zip((f"outs[{i}]", f"lses[{i}]"), part, (first.shape, first.shape[:-1]), strict=True):
            float_dtype(f"{name}'s dtype", view.dtype)
            if view.shape != shape:
                raise ArgumentError(f"{name} has shape {view.shape}; with outs[0] of {first.shape} it must be {shape}")
            if view.device != first.device:
                raise ArgumentError(f"{name} is on {view.place} but outs[0] is on {first.place}")


def _merged(
    parts: list[tuple[View, View]], dtype: str, backend: Backend, record: Record | None = None
) -> tuple[View, View]:
    like = parts[0][0]
    out, lse = like.empty(like.shape, dtype), like.empty(like.shape[:-1], "float32")
    rows, width = lse.nbytes // 4, like.shape[-1]
    if rows:
        values: dict[str, Value] = {"parts": len(parts), "rows": rows, "width": width}
        for name, (part_out, part_lse) in zip(("", *range(len(parts))), ((out, lse), *parts), strict=True):
            values[f"out{name}"], values[f"lse{name}"] = _flat(part_out, backend), _flat(part_lse, backend)
        plan = plan_merge(dtype, backend.target, rows)
        backend.run(plan, values, like)
        if record:
            record(backend, plan, values)
    return out, lse


def _flat(view: View, backend: Backend) -> View:
    view = operands.elementwise(view if view.is_dense else view.copy(), backend, view)
    size = ITEMSIZE[view.dtype]
    return view.reshaped((view.nbytes // size,), (size,))
