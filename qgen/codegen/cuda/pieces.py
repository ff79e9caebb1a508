"""How wide the loads of cuda/pieces.h may be."""

import math
from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.variant import Problem, Variant
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.layout import RowLayout

PIECE = 8


class Units(NamedTuple):
    """The bytes in one load."""

    codes: int
    scales: int


def units(layout: RowLayout, aligned: bool) -> Units:
    """With `aligned`, what rows allow as an allocator leaves them; without, what every operand is sure to allow."""
    scale = max(1, layout.scale_bytes)
    if layout.record_bytes:
        return Units(math.gcd(layout.record_bytes, layout.header_bytes) if aligned else scale, scale)
    if not aligned:
        return Units(math.gcd(layout.bits, ITEMSIZE[layout.code_dtype]), scale)
    along_tokens = math.gcd(16, PIECE * scale, layout.width * scale)
    return Units(math.gcd(16, layout.bits, layout.row_bytes), along_tokens if layout.token_block > 1 else scale)


def registers(layout: RowLayout) -> int:
    """That hold one piece as it was loaded."""
    unit = units(layout, aligned=True)
    code_bytes = PIECE if layout.record_bytes else layout.bits
    scale_bytes = layout.scale_bytes * (PIECE if layout.token_block > 1 else 1)
    return code_bytes // min(unit.codes, 4) + scale_bytes // min(unit.scales, 4) * (1 + layout.format.bias)


@lru_cache(maxsize=1024)
def _wanted_alignment(variant: Variant) -> dict[str, int]:
    wanted: dict[str, int] = {}
    for name, layout in (("k", variant.k), ("v", variant.v)):
        codes, scales = units(layout, aligned=True)
        wanted |= {f"{name}_codes": codes, f"{name}_scales": scales, f"{name}_biases": scales}
    return wanted


def is_aligned(variant: Variant, problem: Problem) -> bool:
    """Whether K and V allow the wide loads."""
    return all(problem.alignment.get(name, 16) >= unit for name, unit in _wanted_alignment(variant).items())


def context(variant: Variant, aligned: bool) -> dict[str, Units]:
    """What cuda/pieces.h is rendered with."""
    return {"k_units": units(variant.k, aligned), "v_units": units(variant.v, aligned)}
