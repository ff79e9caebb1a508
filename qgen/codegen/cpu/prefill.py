"""The kernel for many rows."""

from functools import lru_cache

from qgen.codegen.plan import Module
from qgen.codegen.variant import SERVED_QUERIES, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

_TILE_BYTES = 256 << 10  # A row tile's q and sums then stay in the second-level cache.


@lru_cache(maxsize=1024)
def schedules(variant: Variant, target: Target) -> tuple[Schedule, ...]:
    has_dot = variant.spec.dtype == "bfloat16" and "bf16" in target.features
    row_bytes = 4 * (variant.k.width + variant.v.width)
    # Each is a whole number of fragments on every target.
    heights = sorted((240, 96, 48, 480), key=lambda rows: rows * row_bytes > _TILE_BYTES and rows)
    return tuple(
        Schedule(kernel="prefill", rows=rows, keys=keys, stages=1, method=method)
        for method in (("bfloat16", "float32") if has_dot else ("float32",))
        for rows in heights
        for keys in ((128, 64, 32, 256) if row_bytes <= 2048 else (64, 32, 128))
    )


@lru_cache(maxsize=1024)
def module(variant: Variant, target: Target, schedule: Schedule) -> Module:
    return variant.module("prefill", "cpu/prefill.cpp", target, *SERVED_QUERIES, schedule=schedule)
