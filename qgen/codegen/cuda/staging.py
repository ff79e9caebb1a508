"""How the decode kernel keeps packed keys in shared memory, and unpacks them: see cuda/decode_staging.h."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qgen.codegen.cuda.limits import WARP_SIZE, ceil_div
from qgen.codegen.variant import Problem, Variant
from qgen.ir.dtypes import NUMPY
from qgen.ir.layout import RowLayout

_ROLES = ("codes", "scales", "biases")
_MAX_HELD = 8  # Where cp.async cannot move an array, a lane keeps up to this many vectors of it in registers.

# One copy moves this many bytes, for each array of K and of V, source by source.
VectorBytes = tuple[tuple[int, ...], ...]


class StagedArray(NamedTuple):
    offset: int
    bytes: int
    pitch: int
    vector: int
    lanes: int
    tokens: int


@dataclass(frozen=True)
class Staged:
    route: str
    divisor: float
    fields: int
    matrices: int
    steps: int
    in_runs: bool
    arrays: dict[str, StagedArray]
    level_bytes: list[list[int]]


@dataclass(frozen=True)
class Staging:
    k: Staged
    v: Staged
    bytes: int
    reads_padding: bool


def _row_bytes(layout: RowLayout) -> list[int]:
    return [size for size in (layout.row_bytes, layout.scale_row_bytes, layout.bias_row_bytes) if size]


def vector_bytes(variant: Variant, problem: Problem) -> VectorBytes:
    """A cache's pages are as aligned as their rows allow, and only its new tokens are the caller's."""
    sizes = tuple(
        tuple(
            math.gcd(size, problem.alignment.get(f"{name}_{role}", 16))
            for role, size in zip(_ROLES, _row_bytes(layout), strict=False)
        )
        for name, layout in (("k", variant.k), ("v", variant.v))
    )
    if not (cache := variant.cache):
        return sizes
    new = {"k_new": cache.residual_k, "v_new": cache.residual_v}
    return sizes + tuple((math.gcd(layout.row_bytes, problem.alignment.get(name, 16)),) for name, layout in new.items())


def _is_readable(layout: RowLayout) -> bool:
    """Rotated elements must stay bare: scaled, they could pass float16's range, and would err more than plain ones."""
    can_stay_bare = layout.scales_per_row == 1 and not layout.format.bias
    return layout.bits <= 16 and (can_stay_bare or not layout.format.rotate)


def _route(layout: RowLayout, dtype: str) -> str:
    format = layout.format
    if format.rotate:
        return "rotated"
    if layout.scale_type is None:
        return "widened" if format.is_plain and format.element.name != dtype else "unscaled"
    if format.element.is_integer and layout.scale_type == dtype and format.gain == 1:
        return "stored"
    # Rounding both a scale and a bias would err by several times a value's own rounding. A level that is rounded before
    # it is scaled would err alike in every token.
    return "widened" if format.bias or format.element.levels or format.element.name == "e5m2" else "converted"


def _key_route(layout: RowLayout, dtype: str, step_channels: int) -> str:
    """K is exact, or rounded once. `step_channels` is the run of channels that whole mma steps take together."""
    format, route = layout.format, _route(layout, dtype)
    if layout.scale_type is None or format.bias or format.rotate:
        return route
    if layout.token_block == 1 and (layout.scales_per_row == 1 or layout.channel_block % step_channels == 0):
        return "factored"
    is_exact = layout.scale_bytes == 1 and layout.bits <= 4 and format.gain == 1
    return "widened" if route == "converted" and not is_exact else route


def _divisor(layout: RowLayout, route: str, dtype: str) -> float:
    """A power of two that brings the largest element near 2, so that a scale fits float16 whenever its values do."""
    element = layout.format.element
    if element.levels:
        return 2.0 ** (math.frexp(max(map(abs, element.levels)))[1] - 2)
    if route != "converted" or dtype != "float16":
        return 1
    return 2.0 ** max(element.bits - 2, 0) if element.is_integer else {"e2m1": 2, "e4m3": 256}[element.name]


def _level_bytes(layout: RowLayout, divisor: float, dtype: str, with_remainders: bool) -> list[list[int]]:
    """The low bytes of sixteen levels as four words, then the high bytes; then the same of what rounding took off."""
    if not (levels := layout.format.element.levels):
        return []
    exact = np.resize(np.array(levels) / divisor, 16)
    parts = [exact.astype(NUMPY[dtype])]
    if with_remainders and (parts[0] != exact).any():
        parts.append((exact - parts[0]).astype(NUMPY[dtype]))
    return [plane.copy().view("<u4").tolist() for part in parts for plane in part.view(np.uint8).reshape(16, 2).T]


def _array(offset: int, size: int, reach: int, vector: int, tokens: int, keys: int) -> StagedArray:
    """`reach` is how far into a row the kernel reads."""
    pitch = 4 if reach <= 4 else 8 if reach <= 8 else 16 * (ceil_div(reach, 16) | 1)
    least_lanes = max(WARP_SIZE // ceil_div(keys, tokens), 1)
    # Whole sectors for each row, and then as few passes as will do, since each computes an address.
    lanes = min(1 << (size // vector).bit_length() - 1, 8 if vector == 16 else 4)
    return StagedArray(offset, size, pitch, vector, max(lanes, least_lanes), tokens)


@lru_cache(maxsize=1024)
def stage(
    layouts: tuple[RowLayout, RowLayout], dtype: str, keys: int, sizes: VectorBytes, v_in_k: bool = False
) -> Staging | None:
    """The layout of one warp's `keys` of K and V, or None if the decode kernel cannot read them."""
    staged: list[Staged] = []
    end, reads_padding = 0, False
    for is_key, layout, its_sizes in zip((True, False), layouts, sizes, strict=True):
        if not _is_readable(layout):
            return None
        fields = min(1 << (16 // layout.bits).bit_length() - 1, 8)
        steps = ceil_div(layout.width, max(8 * fields, 16)) * max(fields // 2, 1)
        matrices, column_bits = 2 * steps // fields, fields * layout.bits
        in_runs = layout.format.rotate and column_bits == 12 and matrices % 4 == 0
        # Other columns of fewer than 16 bits are cut from two words.
        codes_reach = max(matrices * column_bits + 4 * (column_bits < 16 and not in_runs), layout.row_bytes)
        is_shared = v_in_k and not is_key
        arrays = staged[0].arrays if is_shared else {}
        for role, size, vector in () if is_shared else zip(_ROLES, _row_bytes(layout), its_sizes, strict=False):
            reach, tokens = max(codes_reach, 16) if role == "codes" else size + -size % 4, layout.part_tokens(role)
            array = arrays[role] = _array(end, size, reach, vector, tokens, keys)
            rows = ceil_div(keys, tokens)
            if vector < 4 and rows * array.lanes // WARP_SIZE * ceil_div(size, array.lanes * vector) > _MAX_HELD:
                return None
            end += ceil_div(rows * array.pitch, 16) * 16
            reads_padding |= reach > size
        route = _key_route(layout, dtype, max(8 * fields, 16)) if is_key else _route(layout, dtype)
        divisor = _divisor(layout, route, dtype)
        is_rotated_key = route == "rotated" and is_key
        operand = "float16" if route == "widened" or is_rotated_key else dtype
        has_remainders = not is_key or (is_rotated_key and dtype == "float16")
        levels = _level_bytes(layout, divisor, operand, has_remainders)
        staged.append(Staged(route, divisor, fields, matrices, steps, in_runs, arrays, levels))
    return Staging(staged[0], staged[1], end, reads_padding)
