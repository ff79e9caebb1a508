"""Prints a traced Program as C++ or CUDA."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qgen.ir.dtypes import FLOAT8
from qgen.ir.expr import Node, Program

_LONGEST_INLINED = 40


@dataclass(frozen=True)
class Dialect:
    """An operation prints as `namespace::op(args)`, unless `operators` has a symbol for it."""

    namespace: str
    operators: Mapping[str, str]


_COMPARE = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
_ARITHMETIC = {"add": "+", "subtract": "-", "divide": "/"}

# Score and mask functions, over common/numpy.h.
SCALAR = Dialect("np", _COMPARE | _ARITHMETIC | {"logical_and": "&&", "logical_or": "||"})
# Encoders, in which each operation must be one correctly rounded instruction: see common/exact.h.
EXACT = Dialect("exact", _COMPARE | _ARITHMETIC | {"multiply": "*"})


def c_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, dtype)


def type_enum(dtype: str | None) -> str:
    return f"Type::{FLOAT8.get(dtype, dtype).upper()}" if dtype else "Type::NONE"


def float_literal(value: float) -> str:
    """The shortest text that C++ reads back as the same float32."""
    single = np.float32(value)
    if np.isfinite(single):
        with np.printoptions(legacy=False):  # The legacy mode drops digits.
            return f"{single!s}f"
    return "NOT_A_NUMBER" if np.isnan(single) else "INF" if single > 0 else "-INF"


def constant(node: Node) -> str:
    if node.dtype == "float32":
        return float_literal(node.value)
    if node.dtype == "float64":
        return repr(float(node.value)) if np.isfinite(node.value) else float_literal(node.value)
    if node.dtype == "bool":
        return "true" if node.value else "false"
    value = int(node.value)
    return f"{node.dtype}({value if abs(value) < 2**63 else f'{value % 2**64}ull'})"


def _operation(node: Node, args: list[str], dialect: Dialect, input_dtype: str) -> str:
    # Signed overflow wraps in NumPy and is undefined in C++, so integer arithmetic goes through functions.
    if node.op in dialect.operators and (node.op not in _ARITHMETIC or node.dtype == "float32"):
        return f"({args[0]} {dialect.operators[node.op]} {args[1]})"
    bare = ", ".join(_unwrapped(arg) for arg in args)
    if node.op == "param":
        return f"param{node.attr}(args{', ' if args else ''}{bare})"
    if node.op == "size":
        return f"args.{node.attr}"
    if node.op == "cast":
        return f"{dialect.namespace}::cast<{c_type(node.dtype)}>({bare})"
    if node.op == "round_to":
        dtype = input_dtype if node.attr == "input" else str(node.attr)
        return f"{dialect.namespace}::round_to<{type_enum(dtype)}>({bare})"
    return f"{dialect.namespace}::{node.op}({bare})"


def _unwrapped(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text


def print_program(
    program: Program,
    dialect: Dialect,
    outputs: Sequence[int] | None = None,
    known: Mapping[int, str] | None = None,
    input_dtype: str = "float32",
) -> tuple[list[str], list[str]]:
    """Declarations, then an expression for each of `outputs` (by default the program's).

    `known` gives the text of nodes that the caller has already computed, so a program can be printed in stages.
    """
    outputs = program.outputs if outputs is None else outputs
    text = dict(known or {})
    uses = Counter(outputs)
    for position in reversed(range(len(program.nodes))):
        if position in uses and position not in text:
            uses.update(program.nodes[position].args)

    declarations = []
    for position in sorted(uses.keys() - text.keys()):
        node = program.nodes[position]
        if node.op in ("input", "const"):
            text[position] = str(node.attr) if node.op == "input" else constant(node)
            continue
        expression = _operation(node, [text[arg] for arg in node.args], dialect, input_dtype)
        if uses[position] > 1 or (len(expression) > _LONGEST_INLINED and position not in outputs):
            declarations.append(f"const auto t{position} = {_unwrapped(expression)};")
            expression = f"t{position}"
        text[position] = expression
    return declarations, [_unwrapped(text[position]) for position in outputs]
