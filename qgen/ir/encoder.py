"""A format's encoding rule: the helpers it may call beyond NumPy's, and its trace.

The helpers take real arrays (for the reference) and traced values (for kernels) alike.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from qgen.errors import TraceError
from qgen.ir import validate
from qgen.ir.advice import explain_failures
from qgen.ir.dtypes import FLOAT8, LARGEST, NUMPY
from qgen.ir.expr import EXACT_OPS, REDUCTIONS, Program
from qgen.ir.trace import Graph, Traced

_ALLOWED_OPS = EXACT_OPS | REDUCTIONS | {"input", "const", "where", "round_to", "cast"}


def amax(x: Any) -> Any:
    """The largest magnitude in each block."""
    return np.abs(x).max(axis=-1, keepdims=True)


def norm(x: Any) -> Any:
    """Each block's Euclidean norm. No square overflows or underflows on the way."""
    return _root_of_squares(x, "sum")


def rms(x: Any) -> Any:
    """Each block's root mean square, as safely."""
    return _root_of_squares(x, "mean")


def _root_of_squares(x: Any, reduction: str) -> Any:
    power = round_to(amax(x), "e8m0")
    return np.sqrt(getattr(np.square(x * (1 / power)), reduction)(axis=-1, keepdims=True)) * power


def first_largest(x: Any) -> Any:
    """Each block's first element of largest magnitude, with its sign; +0 for a block of zeros."""
    if isinstance(x, Traced):
        return x.graph.add("first_largest", "float32", [x])
    return np.take_along_axis(x, np.abs(x).argmax(axis=-1, keepdims=True), axis=-1) + np.float32(0)


def round_to(x: Any, dtype: str) -> Any:
    """`x` as it would read back after being stored as a scale of type `dtype`, in float32.

    It saturates at the type's largest finite value and rounds to nearest even, except that "e8m0" rounds the magnitude
    up to a power of two.
    """
    if isinstance(x, Traced):
        validate.one_of("round_to's dtype", dtype, (*LARGEST, "input"))
        return x.graph.add("round_to", "float32", [x.astype(np.float32)], dtype)
    validate.one_of("round_to's dtype", dtype, LARGEST)
    x = np.clip(np.asanyarray(x, np.float32), -LARGEST[dtype], LARGEST[dtype])
    if dtype == "e8m0":
        fraction, exponent = np.frexp(np.maximum(np.abs(np.asarray(x)), np.float32(2.0**-127)))
        return np.where(np.isnan(x), x, np.ldexp(np.float32(1), exponent - (fraction == 0.5)))
    return x.astype(NUMPY[FLOAT8.get(dtype, dtype)]).astype(np.float32)


def call_encoder(encode: Callable[..., Any], x: Any, dtype: str) -> tuple[Any, ...]:
    """(elements, scale, bias), as many as `encode` returns. It is told the input's dtype if it asks for `dtype`."""
    result = encode(x, dtype=dtype) if "dtype" in inspect.signature(encode).parameters else encode(x)
    return result if isinstance(result, tuple) else (result,)


def per_element_nodes(program: Program) -> frozenset[int]:
    """The nodes that have a value for each element. The others have one for each block."""
    varying: set[int] = set()
    for position, node in enumerate(program.nodes):
        if node.op == "input" or (node.op not in REDUCTIONS and varying.intersection(node.args)):
            varying.add(position)
    return frozenset(varying)


def trace_encoder(encode: Callable[..., Any], outputs: tuple[str, ...]) -> Program:
    def run() -> Program:
        graph = Graph()
        results = call_encoder(encode, graph.add("input", "float32", attr="x"), "input")
        if len(results) != len(outputs):
            raise TraceError(f"it returns {len(results)} values; this format needs ({', '.join(outputs)})")
        program = graph.finish([graph.lift(result, "float32") for result in results])
        for node in program.nodes:
            if node.op not in _ALLOWED_OPS or node.dtype not in ("float32", "bool"):
                raise TraceError(
                    f"{node.op} in {node.dtype} would not give the same bytes on every machine; keep to float32 and "
                    f"use np.where, np.clip, block reductions, round_to and {', '.join(sorted(EXACT_OPS))}"
                )
            if node.op in REDUCTIONS and (len(outputs) == 1 or node.dtype == "bool"):
                raise TraceError("only the float32 values of a format with blocks can be reduced")
        varying = per_element_nodes(program)
        if any(node.op in ("block_sum", "block_mean") and node.args[0] not in varying for node in program.nodes):
            raise TraceError("it sums a value that is the same throughout a block; sum something of x")
        for name, position in zip(outputs[1:], program.outputs[1:], strict=True):
            if position in varying:
                raise TraceError(f"its {name} varies within a block; reduce it, as in x.max(axis=-1, keepdims=True)")
        return program

    return explain_failures("encode", run)


def encoder_of(program: Program) -> Callable[..., Any]:
    """An encoder that does what `program` records. Tracing it validates a program that was read from a file."""
    operations: dict[str, Callable[..., Any]] = {op: getattr(np, op) for op in (*EXACT_OPS, "where")} | {
        "block_max": lambda x: x.max(axis=-1, keepdims=True),
        "block_min": lambda x: x.min(axis=-1, keepdims=True),
        "block_sum": lambda x: x.sum(axis=-1, keepdims=True),
        "block_mean": lambda x: x.mean(axis=-1, keepdims=True),
        "first_largest": first_largest,
    }

    def encode(x: Any, dtype: str) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in program.nodes:
            args = [values[position] for position in node.args]
            if node.op == "input":
                values.append(x)
            elif node.op == "const":
                values.append(x.graph.lift(node.value, node.dtype) if isinstance(x, Traced) else node.value)
            elif node.op == "cast":
                values.append(args[0].astype(node.dtype))
            elif node.op == "round_to":
                values.append(round_to(args[0], dtype if node.attr == "input" else str(node.attr)))
            else:
                values.append(operations[node.op](*args))
        return tuple(values[position] for position in program.outputs)

    return encode
