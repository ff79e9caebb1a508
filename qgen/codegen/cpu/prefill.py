"""The kernel for many rows."""

from dataclasses import replace
from functools import lru_cache

from qgen.codegen.cpu.products import UNITS, may_round
from qgen.codegen.plan import Module
from qgen.codegen.variant import SERVED_QUERIES, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

_TILE_BYTES = 1 << 20  # of a row tile's q and sums, which each key tile goes through once
_LEAST_WORD_CHANNELS = 64  # With fewer in K and V together, rounding costs more than the products save.


def methods(variant: Variant, target: Target) -> tuple[str, ...]:
    """The best comes first."""
    if not any(may_round(variant, target)):
        return ("float32",)
    has_dot = variant.spec.dtype == "bfloat16" and "bf16" in target.features
    dot = ("bfloat16",) if has_dot and not variant.v.is_rotated_table else ()
    is_wide = variant.k.width + variant.v.width >= _LEAST_WORD_CHANNELS
    return (*dot, "words", "float32") if is_wide else (*dot, "float32", "words")


def _tile_lengths(variant: Variant, method: str, row_bytes: int) -> tuple[int, ...]:
    if method == "words" and variant.spec.dtype == "float16":
        return (64, 32)  # A tile's weights share 16 bits, so more of them would be too coarse.
    return (128, 64, 32, 256) if row_bytes <= 2048 else (64, 32, 128)


@lru_cache(maxsize=1024)
def schedules(variant: Variant, target: Target) -> tuple[Schedule, ...]:
    row_bytes = 4 * (variant.k.width + variant.v.width)
    # Each is a whole number of fragments on every target.
    heights = sorted((240, 96, 48, 480), key=lambda rows: rows * row_bytes > _TILE_BYTES and rows)
    return tuple(
        Schedule(kernel="prefill", rows=rows, keys=keys, stages=1, method=method)
        for method in methods(variant, target)
        for rows in heights
        for keys in _tile_lengths(variant, method, row_bytes)
    )


@lru_cache(maxsize=1024)
def module(variant: Variant, target: Target, schedule: Schedule) -> Module:
    qk, pv = ("Word" if schedule.method == "words" and may else "Float" for may in may_round(variant, target))
    products = {"QK": qk, "PV": pv}
    whole = variant.module("prefill", "cpu/prefill.cpp", target, *SERVED_QUERIES, schedule=schedule, products=products)
    return replace(whole, units=UNITS)
