"""Turns a NumPy function into a Program, by calling it on stand-ins that record what is done to them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from qgen.errors import QgenError, TraceError
from qgen.ir.dtypes import INTEGERS, NAMES, NUMPY
from qgen.ir.expr import ELEMENTWISE_OPS, MAX_NODES, Node, Program

_COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
# What NumPy's operators mean when every operand is a bool.
_ON_BOOLS = {
    "bitwise_and": "logical_and", "multiply": "logical_and", "minimum": "logical_and", "bitwise_xor": "logical_xor",
    "bitwise_or": "logical_or", "add": "logical_or", "maximum": "logical_or", "invert": "logical_not",
}  # fmt: skip
_REWRITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "fabs": lambda x: abs(x.astype(np.float32)),
    "reciprocal": lambda x: 1 / x if x.node.dtype == "float32" else _refuse("np.reciprocal of an integer", "1 / x"),
    "divmod": lambda x, y: (x // y, x % y),
}


def _refuse(what: str, instead: str) -> NoReturn:
    raise TraceError(f"{what} cannot be traced; write {instead} instead")


def traced_dtype(dtype: Any) -> str:
    """The type that values of `dtype` have in a program: every float is a float32."""
    name = NAMES.get(np.dtype(dtype))
    if name is None:
        raise TraceError(f"values of type {np.dtype(dtype)} cannot be traced; use bools, integers and floats")
    return name if name == "bool" or name in INTEGERS else "float32"


class Graph:
    """The nodes recorded so far. Equal nodes are stored once."""

    def __init__(self) -> None:
        self._positions: dict[Node, int] = {}
        self.nodes: list[Node] = []

    def add(self, op: str, dtype: str, args: Sequence["Traced"] = (), attr: str | int | None = None) -> "Traced":
        node = Node(op, dtype, tuple(arg.position for arg in args), attr)
        if node not in self._positions:
            if len(self.nodes) == MAX_NODES:
                raise TraceError(f"it has more than {MAX_NODES} operations; move tables and long chains into `params`")
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return Traced(self, self._positions[node])

    def lift(self, value: Any, dtype: str) -> "Traced":
        """`value`, traced or constant, as a node of type `dtype`."""
        if isinstance(value, Traced):
            if value.graph is not self:
                raise TraceError("it uses a traced value kept from an earlier call; compute the value afresh")
            return value if value.node.dtype == dtype else self.add("cast", dtype, [value])
        _operand_type(value)
        with np.errstate(over="ignore"):
            bits = np.array(value, NUMPY[dtype]).tobytes()
        return self.add("const", dtype, attr=int.from_bytes(bits, "little"))

    def finish(self, outputs: Sequence["Traced"]) -> Program:
        """The program that computes `outputs`, without the nodes that they do not need."""
        live = {output.position for output in outputs}
        for position in reversed(range(len(self.nodes))):
            if position in live:
                live.update(self.nodes[position].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        nodes = (
            self.nodes[old]._replace(args=tuple(renumbered[a] for a in self.nodes[old].args)) for old in renumbered
        )
        return Program(tuple(nodes), tuple(renumbered[output.position] for output in outputs))


def _operand_type(value: Any) -> Any:
    """What NumPy's promotion sees of `value`: a dtype, or the Python type of a literal, which adapts to its partner."""
    if isinstance(value, Traced):
        return NUMPY[value.node.dtype]
    if type(value) in (int, float):
        return type(value)
    if isinstance(value, bool | np.generic | np.ndarray) and np.ndim(value) == 0:
        return NUMPY[traced_dtype(np.asarray(value).dtype)]
    if isinstance(value, TracedArray):
        value.refuse_whole()
    if isinstance(value, np.ndarray | list | tuple):
        _refuse("an array that the function closes over", "`table[h]`, with the array passed in `params`,")
    raise TraceError(f"a {type(value).__name__} is not a number that can be traced")


def dtype_of(value: Any) -> str:
    return traced_dtype(_operand_type(value))


class _StandIn(NDArrayOperatorsMixin):
    """Routes operators to `__array_ufunc__`, and explains the Python constructs that need a real value."""

    def __bool__(self) -> NoReturn:
        _refuse(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison on a traced value",
            "np.where(condition, a, b), `&`, `|`, `~`, np.minimum or np.maximum",
        )

    def __float__(self) -> NoReturn:
        _refuse("float() or a `math` function of a traced value", "x.astype(np.float32) or the NumPy function")

    def __int__(self) -> NoReturn:
        _refuse("int() of a traced value", "x.astype(np.int64)")

    def __index__(self) -> NoReturn:
        _refuse("a traced index into a list, a range or a closed-over array", "`table[h]`, with `table` in `params`,")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("np.array() of a traced value, or a traced index into a closed-over array", "an array in `params`")


class Traced(_StandIn):
    """One value of a function being traced."""

    def __init__(self, graph: Graph, position: int) -> None:
        self.graph = graph
        self.position = position

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.position]

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY[self.node.dtype]

    def astype(self, dtype: Any) -> "Traced":
        if traced_dtype(dtype) == "float32" and np.dtype(dtype).itemsize < 4:
            _refuse(f"astype({np.dtype(dtype)})", "float32 arithmetic (in an encoder, qgen.formats.round_to)")
        return self.graph.lift(self, traced_dtype(dtype))

    def clip(self, min: Any = None, max: Any = None) -> "Traced":
        raised: Any = self if min is None else np.maximum(self, min)
        clipped: Traced = raised if max is None else np.minimum(raised, max)
        return clipped

    def round(self, decimals: int = 0) -> "Traced":
        if decimals:
            _refuse("rounding to decimals", "np.rint(x * 100) / 100")
        return self.graph.add("rint", "float32", [self]) if self.node.dtype == "float32" else self

    def max(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduce("block_max", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduce("block_min", axis, keepdims)

    def _reduce(self, op: str, axis: Any, keepdims: bool) -> "Traced":
        if axis != -1 or not keepdims:
            _refuse("this reduction", "np.maximum(a, b) or, over an encoder's block, x.max(axis=-1, keepdims=True)")
        return self.graph.add(op, self.node.dtype, [self])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        op = ufunc.__name__
        if "out" in kwargs:
            # On real arrays, which the reference uses, these would change aliases and fail to broadcast.
            _refuse("an in-place operator or `out=`", "`x = x + y`")
        if method != "__call__" or kwargs:
            _refuse(f"np.{op}.{method} with {sorted(kwargs)}", f"a plain call of np.{op}")
        if op in _REWRITES:
            return _REWRITES[op](*inputs)
        if op not in ELEMENTWISE_OPS:
            _refuse(f"np.{op}", f"it with operators, np.where, np.clip or {', '.join(sorted(ELEMENTWISE_OPS))}")
        types = [_operand_type(value) for value in inputs]
        *operands, result = (traced_dtype(t) for t in ufunc.resolve_dtypes((*types, None)))
        if op.startswith("logical_"):
            operands = ["bool"] * len(inputs)
        elif op in _COMPARISONS and operands[0] != "float32" and set(operands) != {"uint64"}:
            operands = ["int64"] * 2  # holds a literal that the other side's type cannot
        elif (operands[0] != "float32" and op in ("floor", "ceil", "trunc")) or (result, op) == ("bool", "absolute"):
            return self
        elif result == "bool":
            op = _ON_BOOLS.get(op, op)
        if op in ("isnan", "isinf", "isfinite"):
            operands = ["float32"]
        if op == "power" and type(inputs[1]) is int and inputs[1] == 2:
            return self * self
        if op == "power" and result != "float32" and not isinstance(inputs[1], Traced) and inputs[1] < 0:
            _refuse("an integer to a negative power", "a float base")
        return self.graph.add(op, result, [self.graph.lift(x, t) for x, t in zip(inputs, operands, strict=True)])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name == "where" and len(args) == 3:
            literals = [x if type(x) in (int, float) else _operand_type(x) for x in args[1:]]
            dtype = traced_dtype(np.result_type(*literals))
            lift = self.graph.lift
            return self.graph.add("where", dtype, [lift(args[0], "bool"), lift(args[1], dtype), lift(args[2], dtype)])
        if name == "clip":
            return Traced.clip(*args, **{key.removeprefix("a_"): bound for key, bound in kwargs.items()})
        if name in ("max", "amax", "min", "amin", "round", "around", "astype"):
            return getattr(self, name if name == "astype" else name.removeprefix("a"))(*args[1:], **kwargs)
        if name in ("zeros_like", "ones_like") and len(args) == 1 and not kwargs:
            return self.graph.lift(int(name == "ones_like"), self.node.dtype)
        _refuse(f"np.{name}", "it with operators, ufuncs, np.where and np.clip")


class TracedArray(_StandIn):
    """An array in `params`. All that can be done with it is to index it down to one element."""

    def __init__(self, graph: Graph, name: str, slot: int, dtype: str, ndim: int, indices: tuple[Traced, ...] = ()):
        self._graph, self._name, self._slot, self._dtype, self._ndim = graph, name, slot, dtype, ndim
        self._indices = indices

    def refuse_whole(self) -> NoReturn:
        _refuse(f"the whole of the {self._ndim}-dimensional param {self._name!r}", "one integer index for each axis")

    def __getitem__(self, key: Any) -> "Traced | TracedArray":
        indices = self._indices
        for index in key if isinstance(key, tuple) else (key,):
            if isinstance(index, slice) or index is None or index is Ellipsis or dtype_of(index) not in INTEGERS:
                _refuse(f"this index into param {self._name!r}", "one integer index for each axis")
            indices += (self._graph.lift(index, "int64"),)
        if len(indices) > self._ndim:
            raise TraceError(f"param {self._name!r} has {self._ndim} axes but is given {len(indices)} indices")
        if len(indices) < self._ndim:
            return TracedArray(self._graph, self._name, self._slot, self._dtype, self._ndim, indices)
        return self._graph.add("param", traced_dtype(NUMPY[self._dtype]), indices, self._slot)

    def __iter__(self) -> NoReturn:
        self.refuse_whole()

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse_whole()

    def __array_function__(self, *args: Any) -> NoReturn:
        self.refuse_whole()


def explain_failures(role: str, run: Callable[[], Program]) -> Program:
    """`run()`, with whatever goes wrong in the user's function reported as a TraceError about `role`."""
    try:
        return run()
    except TraceError as error:
        raise TraceError(f"{role}: {error}") from error
    except QgenError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise TraceError(
            f"{role} failed while being traced ({type(error).__name__}: {error}); "
            "write it with operators, NumPy ufuncs, np.where, np.clip and indexing of params"
        ) from error
