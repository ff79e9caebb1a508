"""Interval arithmetic: bounds on what each integer of a traced function can be, whatever the call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qgen.ir.dtypes import INTEGERS
from qgen.ir.expr import Node
from qgen.ir.options import MAX_LENGTH, MAX_POSITION


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high


LIMITS = {"bool": Range(0, 1)} | {name: Range(np.iinfo(name).min, np.iinfo(name).max) for name in INTEGERS}
_COUNT, _POSITION = Range(0, MAX_LENGTH), Range(-MAX_POSITION - MAX_LENGTH, MAX_POSITION + MAX_LENGTH)
_INPUTS = {"b": _COUNT, "h": _COUNT, "q_pos": _POSITION, "kv_pos": _POSITION}
FROM_ZERO = dict.fromkeys(_INPUTS, _COUNT)  # The inputs of a call that has no offsets.


def ranges_of(nodes: Sequence[Node]) -> list[Range | None]:
    """A range for each node, or None for a float. An integer that may have wrapped around can be anything."""
    ranges: list[Range | None] = []
    for node in nodes:
        ranges.append(next_range(node, ranges, _INPUTS))
    return ranges


def next_range(node: Node, earlier: Sequence[Range | None], inputs: Mapping[str, Range]) -> Range | None:
    limits = LIMITS.get(node.dtype)
    args = [known for arg in node.args if (known := earlier[arg])]
    if limits is None or len(args) < len(node.args):
        return limits
    found = inputs[str(node.attr)] if node.op == "input" else _unwrapped(node, args)
    return found if found and limits.holds(found) else limits


def _hull(*values: int) -> Range:
    return Range(min(values), max(values))


def _unwrapped(node: Node, args: list[Range]) -> Range | None:
    """The range that `node` would have if integers had no limit, where a rule gives one."""
    match node.op, args:
        case "size", []:
            return Range(0, LIMITS["int64"].high)
        case "const", []:
            return _hull(int(node.value))
        case "cast", [x]:
            return x
        case "where", [_, x, y]:
            return _hull(*x, *y)
        case "negative", [x]:
            return Range(-x.high, -x.low)
        case "invert", [x]:
            return Range(~x.high, ~x.low)
        case "absolute", [x]:
            return Range(max(x.low, -x.high, 0), max(-x.low, x.high))
        case "sign", [x]:
            return _hull(*((end > 0) - (end < 0) for end in x))
        case "add", [x, y]:
            return Range(x.low + y.low, x.high + y.high)
        case "subtract", [x, y]:
            return Range(x.low - y.high, x.high - y.low)
        case "multiply", [x, y]:
            return _hull(*(a * b for a in x for b in y))
        case "minimum", [x, y]:
            return Range(min(x.low, y.low), min(x.high, y.high))
        case "maximum", [x, y]:
            return Range(max(x.low, y.low), max(x.high, y.high))
        case "floor_divide", [x, y]:
            divisors = [d for d in (*y, -1, 0, 1) if y.low <= d <= y.high]
            return _hull(*(a // d if d else 0 for a in x for d in divisors))
        case "remainder", [_, y]:
            return Range(min(y.low + 1, 0), max(y.high - 1, 0))
        case "fmod", [x, _]:
            return _hull(*x, 0)
        case "bitwise_and", [x, y] if x.low >= 0 or y.low >= 0:
            return Range(0, min(side.high for side in (x, y) if side.low >= 0))
        case "bitwise_or" | "bitwise_xor", [x, y] if x.low >= 0 and y.low >= 0:
            return Range(0, 2 ** max(x.high, y.high).bit_length() - 1)
        case "right_shift", [x, y] if y.low >= 0:
            return _hull(*(a >> n for a in x for n in y))
        case "left_shift", [x, y] if y.low >= 0 and y.high < 64:
            return _hull(*(a << n for a in x for n in y))
        case "power", [x, y] if x.low >= 0 and y.low >= 0 and y.high < 64:
            return _hull(*(a**n for a in x for n in y))
    return None
