"""`qgen.write_kv`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.outputs import check_writable, share_bytes
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor, check_destination, packed_of
from qgen.arrays.shapes import by_shape
from qgen.arrays.view import View
from qgen.codegen.plan import Plan
from qgen.codegen.signature import Axis
from qgen.codegen.write_kv import plan_write_kv
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import FLOATS
from qgen.runtime.backend import Backend
from qgen.runtime.executable import LoadedPlan
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend

_AXES = Axis(0), Axis(1), Axis(2)


def write_kv(k: Any, v: Any, k_pool: Any, v_pool: Any, slots: Any, backend: str | None = None) -> None:
    """Quantizes k and v [T, Hkv, D] into pools [pages, Hkv, page_size, D], which are QTensors or plain arrays.

    Token t goes to page `slots[t] // page_size`, and a negative slot is skipped. A slot beyond the pools is an error,
    but where `slots` lies on a GPU it is skipped too. A slot that two tokens share gets an undefined mix of both.
    """
    keys = view_of("k", k)
    values, indices = view_of("v", v, keys), view_of_values("slots", slots, keys)
    k_packed, v_packed = packed_of("k_pool", k_pool, keys), packed_of("v_pool", v_pool, keys)
    machine, written = select_backend(backend, keys), (*k_packed.views, *v_packed.views)
    processors, overlaps = machine.processors, (keys.overlaps(written), values.overlaps(written))
    shape = (
        keys.whole_form(), values.whole_form(), k_packed.whole_form, v_packed.whole_form,
        indices.shape, indices.dtype, indices.device, indices.is_aligned(), overlaps, machine, processors,
    )  # fmt: skip
    loaded = _load_plan(shape, (keys, values), (k_packed, v_packed), indices, overlaps, machine, processors)
    _check_writable("k_pool", k_pool, k_packed)
    _check_writable("v_pool", v_pool, v_packed)
    if any(part.overlaps(v_packed.views) and share_bytes(part, v_packed.views) for part in k_packed.views):
        raise ArgumentError("k_pool and v_pool share memory")
    views = [keys, *k_packed.operands, values, *v_packed.operands, indices]
    loaded.bind(views, (k_packed.factor, v_packed.factor), keys).run()


@by_shape
def _load_plan(
    inputs: tuple[View, View],
    pools: tuple[Packed, Packed],
    slots: View,
    overlaps: tuple[bool, bool],
    backend: Backend,
    processors: int,
) -> LoadedPlan:
    operands = Operands(backend, processors)
    for name, values, pool, is_overwritten in zip("kv", inputs, pools, overlaps, strict=True):
        _check_pair(name, values, pool, inputs[0])
        operands.rows(name, values, _AXES[:2], must_copy=is_overwritten)
        for part, view in pool.parts.items():
            if not operands.has_usable_rows(view):
                raise ArgumentError(
                    f"{name}_pool's {part} have strides {view.strides}; a pool is never copied, so its last axis must "
                    "be dense and, for CUDA, its elements aligned"
                )
            operands.output(f"{name}_{part}", view, _AXES)
        if pool.head_scales:
            operands.elements(f"{name}_head_scales", pool.head_scales, _AXES[:1], "float32")
    _check_together(inputs, pools, slots)
    operands.elements("slots", slots, _AXES[:1], slots.dtype)

    (tokens, heads, _), (pages, _, page_size, _), plan = inputs[0].shape, pools[0].shape, Plan(())
    if tokens and heads and any(pool.layout.width for pool in pools):
        layouts, dtypes = [pool.layout for pool in pools], [values.dtype for values in inputs]
        plan = plan_write_kv(layouts, dtypes, backend.target, tokens, heads)
    sizes = {"page_size": page_size, "pool_slots": pages * page_size}
    check = _check_slots if slots.device is None else None
    return LoadedPlan(plan, operands, ("k_tensor_scale", "v_tensor_scale"), sizes, check)


def _check_pair(name: str, values: View, pool: Packed, like: View) -> None:
    if values.dtype not in FLOATS:
        raise ArgumentTypeError(f"{name} has dtype {values.dtype}; it must be float16, bfloat16 or float32")
    if len(pool.shape) != 4:
        raise ArgumentError(f"{name}_pool has shape {pool.shape}; it must be [pages, kv_heads, page_size, head_dim]")
    (_, heads, _, width), format = pool.shape, pool.layout.format
    if values.shape[1:] != (heads, width):
        raise ArgumentError(f"{name} has shape {values.shape}; {name}_pool takes [tokens, {heads}, {width}]")
    for argument, view in ((name, values), (f"{name}_pool", pool.codes)):
        if view.device != like.device:
            raise ArgumentError(f"{argument} is on {view.place} but k is on {like.place}")
    if format.spans_tokens:
        raise ArgumentError(
            f"{name}_pool has the format {format.name}, in which {pool.layout.token_unit} tokens share their "
            f"{'mean' if format.center else 'scales'}, so one cannot be written alone; use a KVCache, or quantize "
            "whole blocks"
        )
    if format.scale == "input" and pool.layout.scale_type != values.dtype:
        raise ArgumentTypeError(
            f"{name}_pool.scales has dtype {pool.layout.scale_type}; it must have {name}'s, {values.dtype}"
        )


def _check_together(inputs: tuple[View, View], pools: tuple[Packed, Packed], slots: View) -> None:
    (k, v), (k_pool, v_pool) = inputs, pools
    if k_pool.shape[:3] != v_pool.shape[:3]:
        raise ArgumentError(f"k_pool has shape {k_pool.shape} and v_pool {v_pool.shape}; only the last axis may differ")
    if k.shape[0] != v.shape[0]:
        raise ArgumentError(f"k has {k.shape[0]} tokens but v has {v.shape[0]}")
    if slots.dtype not in ("int32", "int64"):
        raise ArgumentTypeError(f"slots has dtype {slots.dtype}; it must be int32 or int64")
    if slots.shape != k.shape[:1]:
        raise ArgumentError(f"slots has shape {slots.shape}; it must have one entry for each of {k.shape[0]} tokens")
    if slots.device not in (None, k.device):
        raise ArgumentError(f"slots is on {slots.place} but k is on {k.place}")


def _check_writable(argument: str, pool: Any, packed: Packed) -> None:
    if not isinstance(pool, QTensor):
        check_writable(argument, packed.codes)
    elif pool._shared_scales:
        raise ArgumentError(f"{argument} is part of a tensor whose other channels share its scales, and would change")
    else:
        check_destination(argument, pool, packed)


def _check_slots(values: Mapping[str, Any]) -> None:
    slots, count = values["slots"].numpy(), values["pool_slots"]
    if slots.size and slots[at := int(np.argmax(slots))] >= count:
        raise ArgumentError(f"slots[{at}] is {slots[at]}; the pools have {count} slots")
