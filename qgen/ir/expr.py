"""Traced functions, as straight-line programs.

A program is a tuple of nodes in which each refers to earlier ones by position. Unlike a tree it hashes in linear time,
and two functions that compute the same thing the same way give equal programs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qgen.ir.dtypes import ITEMSIZE, NUMPY

MAX_NODES = 1024

COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
# Elementwise operations carry their NumPy (or SciPy) ufunc's name. These give the same bits on every machine, so
# encoders may use them...
EXACT_OPS = COMPARISONS | {
    "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "sign", "copysign", "minimum", "maximum",
    "floor", "ceil", "trunc", "rint", "logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf",
    "isfinite",
}  # fmt: skip
# ...and score and mask functions may use these as well.
ELEMENTWISE_OPS = EXACT_OPS | {
    "floor_divide", "remainder", "fmod", "power", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh",
    "sin", "cos", "erf", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift",
}  # fmt: skip
REDUCTIONS = frozenset({"block_max", "block_min", "block_sum", "block_mean", "first_largest"})


class Node(NamedTuple):
    """One operation. Besides the sets above, `op` is one of:

    input     `attr` is the argument's name
    const     `attr` is the value's bit pattern, so that 1, 1.0 and True differ, and so do 0.0 and -0.0
    param     `attr` is the param's position in the spec, `args` are its indices
    size      the length of an axis of a param; `attr` is its field of Args
    cast      converts `args[0]` to `dtype`; no other node converts, so an operation's operands share one dtype
    where     `args` are a condition and two values
    round_to  rounds `args[0]` to the scale type `attr`, or to the input's dtype if that is "input"
    """

    op: str
    dtype: str  # "bool", an integer type or "float32"; "float64" only to compare an integer with a float
    args: tuple[int, ...] = ()
    attr: str | int | None = None

    @property
    def value(self) -> Any:
        """A const's value, as a NumPy scalar."""
        assert isinstance(self.attr, int)
        return np.frombuffer(self.attr.to_bytes(ITEMSIZE[self.dtype], "little"), NUMPY[self.dtype])[0]


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
