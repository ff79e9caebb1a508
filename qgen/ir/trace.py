"""Turns a NumPy function into a Program, by calling it on stand-ins that record what is done to them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from qgen.errors import TraceError
from qgen.ir.advice import USE_PARAMS, refuse, warn
from qgen.ir.dtypes import INTEGERS, NAMES, NUMPY
from qgen.ir.expr import COMPARISONS, ELEMENTWISE_OPS, MAX_NODES, Node, Program
from qgen.ir.ranges import LIMITS, Range, ranges_of

# What NumPy's and PyTorch's operators mean when every operand is a bool.
ON_BOOLS = {
    "bitwise_and": "logical_and", "multiply": "logical_and", "minimum": "logical_and", "bitwise_xor": "logical_xor",
    "bitwise_or": "logical_or", "add": "logical_or", "maximum": "logical_or", "invert": "logical_not",
}  # fmt: skip
_REWRITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "square": lambda x: x.astype(np.int8) if x.node.dtype == "bool" else x * x,
    "fabs": lambda x: abs(x.astype(np.float32)),
    "reciprocal": lambda x: 1 / x if x.node.dtype == "float32" else refuse("np.reciprocal of an integer", "1 / x"),
    "divmod": lambda x, y: (x // y, x % y),
}


def traced_dtype(dtype: Any) -> str:
    """The type that values of `dtype` have in a program: every float is a float32."""
    name = NAMES.get(np.dtype(dtype))
    if name is None:
        raise TraceError(f"values of type {np.dtype(dtype)} cannot be traced; use bools, integers and floats")
    return name if name == "bool" or name in INTEGERS else "float32"


class Graph:
    """The nodes recorded so far. Equal nodes are stored once.

    One that `reviews` also judges integers by their ranges, which is too slow to do at every call.
    """

    def __init__(self, reviews: bool = False) -> None:
        self.reviews = reviews
        self._positions: dict[Node, int] = {}
        self.nodes: list[Node] = []

    def add(self, op: str, dtype: str, args: Sequence["Traced"] = (), attr: str | int | None = None) -> "Traced":
        node = Node(op, dtype, tuple([arg.position for arg in args]), attr)
        if (position := self._positions.get(node)) is None:
            if len(self.nodes) == MAX_NODES:
                raise TraceError(f"it has more than {MAX_NODES} operations; move tables and long chains into `params`")
            position = self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return Traced(self, position)

    def lift(self, value: Any, dtype: str) -> "Traced":
        """`value`, traced or constant, as a node of type `dtype`."""
        if isinstance(value, Traced):
            if value.graph is not self:
                raise TraceError("it uses a traced value kept from an earlier call; compute the value afresh")
            return value if value.node.dtype == dtype else self.add("cast", dtype, [value])
        _operand_type(value)
        if type(value) is int and dtype in INTEGERS and not _fits(value, dtype):
            refuse(f"{value} as {dtype}, which cannot hold it,", "a float, or widen the other operand with `astype`")
        with np.errstate(over="ignore"):
            bits = np.array(value, NUMPY[dtype]).tobytes()
        return self.add("const", dtype, attr=int.from_bytes(bits, "little"))

    def range_of(self, integer: "Traced") -> Range:
        found = ranges_of(self.nodes[: integer.position + 1])[-1]
        assert found is not None
        return found

    def finish(self, outputs: Sequence["Traced"]) -> Program:
        """The program that computes `outputs`, without the nodes that they do not need."""
        live = {output.position for output in outputs}
        for position in reversed(range(len(self.nodes))):
            if position in live:
                live.update(self.nodes[position].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        kept = (self.nodes[old] for old in renumbered)
        nodes = [Node(op, dtype, tuple([renumbered[a] for a in args]), attr) for op, dtype, args, attr in kept]
        return Program(tuple(nodes), tuple(renumbered[output.position] for output in outputs))


def _fits(value: int, dtype: str) -> bool:
    return LIMITS[dtype].low <= value <= LIMITS[dtype].high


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
    if isinstance(value, list | tuple) or hasattr(value, "shape"):
        refuse("an array or a tensor that the function closes over", USE_PARAMS)
    raise TraceError(f"a {type(value).__name__} is not a number that can be traced")


def dtype_of(value: Any) -> str:
    return traced_dtype(_operand_type(value))


def _common_dtype(*values: Any) -> str:
    return traced_dtype(np.result_type(*(x if type(x) in (int, float) else _operand_type(x) for x in values)))


def _compare(graph: Graph, ufunc: np.ufunc, x: Any, y: Any, dtypes: list[str]) -> Any:
    """Compares operands that NumPy would take as `dtypes`. An integer is never wrapped."""
    dtype = "uint64" if "uint64" in dtypes else "int64"
    if "float32" in dtypes:
        # A computed float has been rounded, so an integer that meets it must be too, or `n <= n + 0.5` would fail.
        is_exact = all(side.node.dtype in INTEGERS for side in (x, y) if isinstance(side, Traced))
        dtype = "float64" if is_exact else "float32"
    elif any(type(side) is int and not _fits(side, dtype) for side in (x, y)):
        # Such a literal lies on one side of all that its partner can be, 0 included.
        return graph.lift(ufunc(*((1 if side > 0 else -1) if type(side) is int else 0 for side in (x, y))), "bool")
    elif set(dtypes) == {"int64", "uint64"}:
        x, y = (graph.lift(side, own) for side, own in zip((x, y), dtypes, strict=True))
        signed, if_negative = (x, ufunc(-1, 0)) if dtypes[0] == "int64" else (y, ufunc(0, -1))
        return np.where(signed < 0, if_negative, ufunc(x.astype(dtype), y.astype(dtype)))
    return graph.add(ufunc.__name__, "bool", [graph.lift(x, dtype), graph.lift(y, dtype)])


def _power(graph: Graph, base: Any, exponent: Any, dtype: str) -> Any:
    x = graph.lift(base, dtype)
    if type(exponent) is int and exponent == 2:
        return x * x
    n = graph.lift(exponent, dtype)
    if dtype == "float32":
        if n.node.op == "const" and n.node.value == 0.5:
            return np.sqrt(x)  # NumPy does the same, which shows at -inf.
    elif graph.reviews and not (x.node.op == "const" and x.node.value in (1, -1)):
        low, high = graph.range_of(n)
        if low < 0 and high <= 0:
            refuse("an integer to a negative power", "a float base, as in `2.0 ** n`,")
        if low < 0:
            warn(
                "this integer's exponent may be negative, which NumPy refuses and a kernel truncates to 0; write a "
                "float base, as in `2.0 ** n`, or `np.maximum(n, 0)` if that is never used"
            )
    return graph.add("power", dtype, [x, n])


def _clip(graph: Graph, a: Any, min: Any = None, max: Any = None) -> Any:
    dtype = dtype_of(a)
    if dtype in INTEGERS:  # NumPy drops a literal bound that no value of the type could pass.
        min = None if type(min) is int and min <= LIMITS[dtype].low else min
        max = None if type(max) is int and max >= LIMITS[dtype].high else max
    a = graph.lift(a, dtype)
    dtype = _common_dtype(a, *(bound for bound in (min, max) if bound is not None))
    raised = a if min is None else np.maximum(graph.lift(a, dtype), graph.lift(min, dtype))
    return raised if max is None else np.minimum(graph.lift(raised, dtype), graph.lift(max, dtype))


class _StandIn(NDArrayOperatorsMixin):
    """Routes operators to `__array_ufunc__`, and explains the Python constructs that need a real value."""

    graph: Graph

    def __bool__(self) -> NoReturn:
        refuse(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison on a traced value",
            "np.where(condition, a, b), `&`, `|`, `~`, np.minimum or np.maximum",
        )

    def __float__(self) -> NoReturn:
        refuse("float() or a `math` function of a traced value", "x.astype(np.float32) or the NumPy function")

    def __int__(self) -> NoReturn:
        refuse("int() of a traced value", "x.astype(np.int64)")

    def __index__(self) -> NoReturn:
        refuse("a traced index into a list, a range or a closed-over array", USE_PARAMS)

    def __hash__(self) -> NoReturn:
        refuse("a traced value as the key of a dict or a set", f"`(h == 1) | (h == 4)`, or {USE_PARAMS}")

    def __str__(self) -> str:
        if self.graph.reviews:
            warn("a traced value has no number yet, so its text is the same for every query and key")
        return "<traced>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("np.array() of a traced value, or a traced index into a closed-over array", "an array in `params`")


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
            refuse(f"astype({np.dtype(dtype)})", "float32 arithmetic (in an encoder, qgen.formats.round_to)")
        return self.graph.lift(self, traced_dtype(dtype))

    def __pow__(self, exponent: Any) -> Any:
        # As on arrays. The two differ in the type of a bool's square.
        return np.square(self) if type(exponent) is int and exponent == 2 else np.power(self, exponent)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self.graph, self, min, max)

    def round(self, decimals: int = 0) -> "Traced":
        if decimals:
            refuse("rounding to decimals", "np.rint(x * 100) / 100")
        return self if self.node.dtype in INTEGERS else self.graph.add("rint", "float32", [self.astype(np.float32)])

    def max(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduce("block_max", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._reduce("block_min", axis, keepdims)

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self.astype(np.float32)._reduce("block_sum", axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self.astype(np.float32)._reduce("block_mean", axis, keepdims)

    def _reduce(self, op: str, axis: Any, keepdims: bool) -> "Traced":
        if axis != -1 or not keepdims:
            refuse("this reduction", "np.maximum(a, b) or, over an encoder's block, x.max(axis=-1, keepdims=True)")
        return self.graph.add(op, self.node.dtype, [self])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        op = ufunc.__name__
        if "out" in kwargs:
            # On real arrays, which the reference uses, these would change aliases and fail to broadcast.
            refuse("an in-place operator or `out=`", "`x = x + y`")
        if method != "__call__" or kwargs:
            refuse(f"np.{op}.{method} with {sorted(kwargs)}", f"a plain call of np.{op}")
        if op in _REWRITES:
            return _REWRITES[op](*inputs)
        if op not in ELEMENTWISE_OPS:
            refuse(f"np.{op}", f"it with operators, np.where, np.clip or {', '.join(sorted(ELEMENTWISE_OPS))}")
        types = [_operand_type(value) for value in inputs]
        *operands, result = (traced_dtype(t) for t in ufunc.resolve_dtypes((*types, None)))
        if op in COMPARISONS:
            return _compare(self.graph, ufunc, inputs[0], inputs[1], operands)
        if op == "power":
            return _power(self.graph, inputs[0], inputs[1], result)
        if op.startswith("logical_"):
            operands = ["bool"] * len(inputs)
        elif (operands[0] != "float32" and op in ("floor", "ceil", "trunc")) or (result, op) == ("bool", "absolute"):
            return self
        elif result == "bool":
            op = ON_BOOLS.get(op, op)
        if op in ("isnan", "isinf", "isfinite"):
            operands = ["float32"]
        return self.graph.add(op, result, [self.graph.lift(x, t) for x, t in zip(inputs, operands, strict=True)])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name == "where" and len(args) == 3:
            dtype, lift = _common_dtype(*args[1:]), self.graph.lift
            return self.graph.add("where", dtype, [lift(args[0], "bool"), lift(args[1], dtype), lift(args[2], dtype)])
        if name == "clip":
            return _clip(self.graph, *args, **{key.removeprefix("a_"): bound for key, bound in kwargs.items()})
        if name in ("max", "amax", "min", "amin", "sum", "mean", "round", "around", "astype"):
            return getattr(self, name if name == "astype" else name.removeprefix("a"))(*args[1:], **kwargs)
        if name == "norm":
            refuse("np.linalg.norm", "qgen.formats.norm(x), in an encoder,")
        if name not in ("zeros_like", "ones_like") or len(args) != 1 or kwargs:
            refuse(f"np.{name}", "it with operators, ufuncs, np.where and np.clip")
        return self.graph.lift(int(name == "ones_like"), self.node.dtype)


class TracedArray(_StandIn):
    """An array in `params`. All that can be done with it is to index it down to one element."""

    def __init__(self, graph: Graph, name: str, slot: int, dtype: str, ndim: int, indices: tuple[Traced, ...] = ()):
        self.graph, self._name, self._slot, self._dtype, self._ndim = graph, name, slot, dtype, ndim
        self._indices = indices

    def refuse_whole(self) -> NoReturn:
        refuse(f"the whole of the {self._ndim}-dimensional param {self._name!r}", "one integer index for each axis")

    def __getitem__(self, key: Any) -> "Traced | TracedArray":
        indices = self._indices
        for index in key if isinstance(key, tuple) else (key,):
            if isinstance(index, slice) or index is None or index is Ellipsis or dtype_of(index) not in INTEGERS:
                refuse(f"this index into param {self._name!r}", "one integer index for each axis")
            indices += (self._index(index),)
        if len(indices) > self._ndim:
            raise TraceError(f"param {self._name!r} has {self._ndim} axes but is given {len(indices)} indices")
        if len(indices) < self._ndim:
            return TracedArray(self.graph, self._name, self._slot, self._dtype, self._ndim, indices)
        return self.graph.add("param", traced_dtype(NUMPY[self._dtype]), indices, self._slot)

    def _index(self, index: Any) -> Traced:
        """`index` as an int64. One that is too large for that saturates, so that the clamp still takes the far end."""
        low, high = LIMITS["int64"]
        if not isinstance(index, Traced):
            index = min(max(int(index), low), high)
        elif index.node.dtype == "uint64":
            index = np.minimum(index, high)
        lifted = self.graph.lift(index, "int64")
        if self.graph.reviews and (found := self.graph.range_of(lifted)).low < 0 and found.high <= 0:
            warn(f"a negative index into param {self._name!r} is clamped to 0; it does not count from the end")
        return lifted

    def __iter__(self) -> NoReturn:
        self.refuse_whole()

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse_whole()

    def __array_function__(self, *args: Any) -> NoReturn:
        self.refuse_whole()
