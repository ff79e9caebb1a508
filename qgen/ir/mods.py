"""The user's `score_mod` and `mask_mod`: how they are called, and their traces."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from qgen.errors import ArgumentError, ArgumentTypeError, TraceError
from qgen.ir.advice import explain_failures
from qgen.ir.dtypes import NAMES, NUMPY
from qgen.ir.expr import REDUCTIONS, Program
from qgen.ir.trace import Graph, Traced, TracedArray, dtype_of, traced_dtype

POSITIONS = ("b", "h", "q_pos", "kv_pos")
LEADING = {"score_mod": ("score", *POSITIONS), "mask_mod": POSITIONS}
MAX_PARAMS = 32
MAX_PARAM_AXES = 6
_MAX_REVIEWED = 1024
_reviewed: set[tuple[Any, Program]] = set()


class Param(NamedTuple):
    """What a kernel knows of an entry of `params` when it is compiled. A scalar has no axes."""

    name: str
    dtype: str
    ndim: int


def describe_params(params: Any) -> tuple[Param, ...]:
    """The name, dtype and rank of each entry of `params`, sorted by name."""
    if params is None or (isinstance(params, tuple) and all(isinstance(param, Param) for param in params)):
        return params or ()
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentTypeError(f"params is a {type(params).__name__}; it must be a dict with string keys")
    if len(params) > MAX_PARAMS:
        raise ArgumentError(f"params has {len(params)} entries; at most {MAX_PARAMS} are allowed")
    return tuple(_describe(name, params[name]) for name in sorted(params))


def _describe(name: str, value: Any) -> Param:
    if not hasattr(value, "dtype"):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(f"params[{name!r}] is not a rectangular array: {error}") from None
    dtype = NAMES.get(value.dtype) if isinstance(value.dtype, np.dtype) else str(value.dtype).rpartition(".")[2]
    if dtype not in NUMPY or dtype.startswith("float8"):
        raise ArgumentTypeError(f"params[{name!r}] has dtype {value.dtype}; it must hold bools, integers or floats")
    ndim = len(value.shape)
    if ndim > MAX_PARAM_AXES:
        raise ArgumentError(f"params[{name!r}] has {ndim} axes; at most {MAX_PARAM_AXES} are allowed")
    # A scalar is converted on the host, so one kernel serves every kind of float.
    return Param(name, "float32" if ndim == 0 and "float" in dtype else dtype, ndim)


class Pretraced(NamedTuple):
    """Stands for a function that another library's tracer has recorded, over the call's params."""

    program: Program


def call_mod(role: str, function: Callable[..., Any], leading: list[Any], params: Mapping[str, Any]) -> Any:
    """Calls `function` on `leading`, with its further arguments looked up in `params` by name."""
    if not callable(function):
        raise ArgumentTypeError(f"{role} is {function!r}; it must be a function")
    parameters = list(inspect.signature(function).parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(leading)]
    if len(positional) < len(leading) and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        raise ArgumentTypeError(f"{role} takes {len(positional)} arguments; it must take ({', '.join(LEADING[role])})")
    named: dict[str, Any] = {}
    for parameter in parameters[len(positional) :]:
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= params
        elif parameter.name in params:
            named[parameter.name] = params[parameter.name]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise ArgumentError(f"{role} takes {parameter.name!r}, which is not in params ({sorted(params)})")
    return function(*leading, **named)


def inputs_of(role: str, graph: Graph) -> list[Traced]:
    return [graph.add("input", "float32" if name == "score" else "int64", attr=name) for name in LEADING[role]]


def output_of(role: str, graph: Graph, result: Any) -> Traced:
    if result is None:
        raise TraceError("it returns None; return the value")
    if (dtype_of(result) == "bool") != (role == "mask_mod"):
        wanted = "a bool, true to keep the key" if role == "mask_mod" else "the new score"
        raise TraceError(f"it returns {dtype_of(result)}; it must return {wanted}")
    return graph.lift(result, "bool" if role == "mask_mod" else "float32")


def trace_mod(role: str, function: Callable[..., Any] | Pretraced, params: tuple[Param, ...]) -> Program:
    """Every eager call does this, so a function is reviewed, by a second trace, only when its program is new."""
    if isinstance(function, Pretraced):
        return function.program

    def run(graph: Graph) -> Program:
        leading = inputs_of(role, graph)
        stand_ins = {
            name: TracedArray(graph, name, slot, dtype, ndim)
            if ndim
            else graph.add("param", traced_dtype(NUMPY[dtype]), attr=slot)
            for slot, (name, dtype, ndim) in enumerate(params)
        }
        program = graph.finish([output_of(role, graph, call_mod(role, function, leading, stand_ins))])
        if any(node.op in REDUCTIONS or node.op == "round_to" for node in program.nodes):
            raise TraceError("it sees one query and one key at a time; reductions and round_to are for encoders")
        return program

    program = explain_failures(role, lambda: run(Graph()))
    if (key := (getattr(function, "__code__", type(function)), program)) not in _reviewed:
        if explain_failures(role, lambda: run(Graph(reviews=True))) != program:
            raise TraceError(
                f"{role} computes something else each time it is called, but a kernel holds one trace for all "
                "queries and keys; pass counters and random numbers in `params`"
            )
        if len(_reviewed) >= _MAX_REVIEWED:
            _reviewed.clear()
        _reviewed.add(key)
    return program
