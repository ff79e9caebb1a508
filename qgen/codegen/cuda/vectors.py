"""How wide the loads of cuda/vectors.h may be."""

import math
from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.variant import Problem, Variant
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.layout import RowLayout

VECTOR = 8


class Widths(NamedTuple):
    """The bytes in one load."""

    codes: int
    scales: int


def widths(layout: RowLayout, aligned: bool) -> Widths:
    """With `aligned`, what rows allow as an allocator leaves them; without, what every operand is sure to allow."""
    scale = max(1, layout.scale_bytes)
    if layout.record_bytes:
        return Widths(math.gcd(layout.record_bytes, layout.header_bytes) if aligned else scale, scale)
    if not aligned:
        return Widths(math.gcd(layout.bits, ITEMSIZE[layout.code_dtype]), scale)
    along_tokens = math.gcd(16, VECTOR * scale, layout.width * scale)
    return Widths(math.gcd(16, layout.bits, layout.row_bytes), along_tokens if layout.token_block > 1 else scale)


def registers(layout: RowLayout, aligned: bool = True) -> int:
    """How many registers a vector takes before it is decoded."""
    width = widths(layout, aligned)
    code_bytes = VECTOR if layout.record_bytes else layout.bits
    scale_bytes = layout.scale_bytes * (VECTOR if layout.token_block > 1 else 1)
    scales_and_biases = scale_bytes // min(width.scales, 4) * (1 + layout.format.bias) + 3 * bool(layout.mean_block)
    return code_bytes // min(width.codes, 4) + scales_and_biases


def sources(variant: Variant, aligned: bool) -> list[tuple[tuple[RowLayout, RowLayout], bool]]:
    """K and V of each source of keys, and whether they allow the wide loads. A cache's pages always do."""
    if cache := variant.cache:
        return [((cache.k, cache.v), True), ((cache.residual_k, cache.residual_v), aligned)]
    return [((variant.k, variant.v), aligned)]


def source_widths(variant: Variant, aligned: bool) -> list[list[Widths]]:
    return [[widths(layout, is_wide) for layout in layouts] for layouts, is_wide in sources(variant, aligned)]


@lru_cache(maxsize=1024)
def _wanted_alignment(variant: Variant) -> dict[str, int]:
    if cache := variant.cache:
        return {
            "k_new": widths(cache.residual_k, aligned=True).codes,
            "v_new": widths(cache.residual_v, aligned=True).codes,
        }
    wanted: dict[str, int] = {}
    for name, layout in (("k", variant.k), ("v", variant.v)):
        codes, scales = widths(layout, aligned=True)
        wanted |= {f"{name}_codes": codes, f"{name}_scales": scales, f"{name}_biases": scales}
    return wanted


def is_aligned(variant: Variant, problem: Problem) -> bool:
    """Whether the caller's K and V allow the wide loads."""
    return all(problem.alignment.get(name, 16) >= width for name, width in _wanted_alignment(variant).items())
