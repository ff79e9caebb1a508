"""PyTorch's elementwise operations, on one traced value at a time. An operand may also be a Python number."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from qgen.errors import TraceError
from qgen.ir.dtypes import INTEGERS
from qgen.ir.ranges import LIMITS
from qgen.ir.trace import ON_BOOLS, Graph, Traced

TORCH_DTYPES = {name: getattr(torch, name) for name in ("bool", *INTEGERS, "float32")}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_DEFAULTS = {bool: "bool", int: "int64", float: "float32"}
_ON_BITS = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"})


def traced_dtype(dtype: Any) -> str:
    """The type that values of PyTorch's `dtype` have in a program: every float is a float32."""
    if name := _NAMES.get(dtype) or _DEFAULTS.get(dtype):
        return name
    if dtype.is_floating_point and dtype.itemsize > 1:
        return "float32"
    raise TraceError(f"values of type {dtype} cannot be traced; use bools, integers and floats of 16 bits or more")


def category(dtype: str) -> int:
    return 0 if dtype == "bool" else 2 if dtype == "float32" else 1


def promote(first: str, second: str) -> str:
    return first if first == second else _NAMES[torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second])]


def _common_dtype(*operands: Any) -> str:
    """A Python number takes its partner's type, unless it is of a higher category."""
    dtype = reduce(promote, [x.node.dtype for x in operands if isinstance(x, Traced)] or ["bool"])
    return max([dtype, *(_DEFAULTS[type(x)] for x in operands if not isinstance(x, Traced))], key=category)


def _graph_of(*operands: Any) -> Graph:
    return next(x.graph for x in operands if isinstance(x, Traced))


def cast(graph: Graph, x: Any, dtype: str) -> Traced:
    """An integer that `dtype` cannot hold wraps around, even if it is a Python number."""
    if isinstance(x, Traced) and x.node.op == "const" and x.node.dtype not in (dtype, "float32"):
        x = x.node.value.item()
    if type(x) is int and dtype in INTEGERS:
        low, high = LIMITS[dtype]
        x = (x - low) % (high - low + 1) + low
    return graph.lift(x, dtype)


def _record(op: str, dtype: str, operands: tuple[Any, ...]) -> Traced:
    graph = _graph_of(*operands)
    args = [cast(graph, x, dtype) for x in operands]
    if op in ("logical_and", "logical_or"):  # `and_masks` and `or_masks` start from a constant.
        for constant, other in (args, args[::-1]):
            if constant.node.op == "const":
                return other if bool(constant.node.value) == (op == "logical_and") else constant
    return graph.add(op, dtype, args)


def _promoting(op: str, *operands: Any) -> Traced:
    dtype = _common_dtype(*operands)
    if (dtype == "bool" and op not in ON_BOOLS) or (dtype == "float32" and op in _ON_BITS):
        raise TraceError(f"PyTorch has no {op} of {dtype}")
    return _record(ON_BOOLS[op] if dtype == "bool" else op, dtype, operands)


def _in_type(dtype: str, op: str, *operands: Any) -> Traced:
    return _record(op, dtype, operands)


_real, _logical = partial(_in_type, "float32"), partial(_in_type, "bool")


def _float(x: Traced) -> Any:
    """On floats, NumPy's operators agree with PyTorch's, so formulas can use them."""
    return cast(x.graph, x, "float32")


def _compare(op: str, x: Any, y: Any) -> Traced:
    graph, dtype = _graph_of(x, y), _common_dtype(x, y)
    widest = dtype if dtype in ("float32", "uint64") else "int64"
    return graph.add(op, "bool", [cast(graph, cast(graph, side, dtype), widest) for side in (x, y)])


def _whole(op: str, x: Traced) -> Traced:
    return _real(op, x) if x.node.dtype == "float32" else x


def _classify(op: str, x: Traced) -> Traced:
    return x.graph.add(op, "bool", [_float(x)])


def _add(op: str, x: Any, other: Any, *, alpha: Any = 1) -> Traced:
    if isinstance(alpha, Traced) or alpha != 1:
        other = _promoting("multiply", cast(_graph_of(x, other), other, _common_dtype(x, other)), alpha)
    return _promoting(op, x, other)


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is None:
        return _real("divide", x, other)
    if rounding_mode == "floor":
        return _promoting("floor_divide", x, other)
    if rounding_mode != "trunc":
        raise TraceError(f"div's rounding_mode is {rounding_mode!r}; it must be None, 'trunc' or 'floor'")
    if _common_dtype(x, other) == "float32":
        return _real("trunc", _real("divide", x, other))
    return _promoting("floor_divide", _promoting("subtract", x, _promoting("fmod", x, other)), other)


def _pow(x: Any, exponent: Any) -> Traced:
    dtype = _common_dtype(x, exponent)
    if not isinstance(exponent, Traced):
        x = cast(x.graph, x, dtype)
        if exponent < 0 and dtype != "float32":
            raise TraceError("PyTorch has no pow of an integer to a negative power; use a float base")
        if exponent in (2, 3):
            return reduce(partial(_promoting, "multiply"), [x] * int(exponent))  # type: ignore[no-any-return]
        if exponent in (0.5, -0.5):
            return _real("sqrt", x) if exponent > 0 else _real("divide", 1, _real("sqrt", x))
    return _promoting("power", x, exponent)


def _where(condition: Traced, input: Any, other: Any) -> Traced:
    if condition.node.dtype != "bool":
        raise TraceError(f"the condition of where is {condition.node.dtype}; it must be a bool")
    graph, dtype = condition.graph, _common_dtype(input, other)
    return graph.add("where", dtype, [condition, cast(graph, input, dtype), cast(graph, other, dtype)])


def _clamp(x: Traced, min: Any = None, max: Any = None) -> Traced:
    x = cast(x.graph, x, _common_dtype(x, *(bound for bound in (min, max) if bound is not None)))
    for bound in (min, max):
        if type(bound) is int and (limits := LIMITS.get(x.node.dtype)) and not limits.low <= bound <= limits.high:
            raise TraceError(f"clamp's bound {bound} does not fit {x.node.dtype}; widen the tensor with `.long()`")
    x = x if min is None else _promoting("maximum", x, min)
    return x if max is None else _promoting("minimum", x, max)


def _sign(x: Any) -> Traced:
    """NaN has the sign 0."""
    dtype = x.node.dtype
    return x if dtype == "bool" else _record("subtract", dtype, (x > 0, x < 0))


def _round(x: Traced, *, decimals: int = 0) -> Any:
    if decimals == 0:
        return _whole("rint", x)
    power = 10.0 ** abs(decimals)
    return np.rint(_float(x) * power) / power if decimals > 0 else np.rint(_float(x) / power) * power


def _sigmoid(x: Traced) -> Any:
    return 1 / (1 + np.exp(-_float(x)))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        raise TraceError(f"gelu's approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return 0.5 * x * (1 + _real("erf", x * math.sqrt(0.5)))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Traced:
    return _where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _logaddexp(x: Any, other: Any) -> Traced:
    larger = np.maximum(x, other)
    return _where(np.isinf(larger), larger, larger + np.log1p(np.exp(-abs(x - other))))


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if x.node.dtype != "float32":
        return x
    largest = torch.finfo(torch.float32).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return _where(np.isnan(x), nan or 0.0, _where(np.isinf(x), _where(x > 0, high, low), x))


def _each(rule: Callable[..., Traced], names: str) -> dict[str, Callable[..., Any]]:
    """A name is the IR's, or `theirs:ours`."""
    return {name.partition(":")[0]: partial(rule, name.rpartition(":")[2]) for name in names.split()}


def _binary(rule: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda op, x, other: rule(op, x, other)


def _unary(rule: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda op, x: rule(op, x)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_each(_add, "add sub:subtract"),
    **_each(_binary(_promoting), "mul:multiply floor_divide remainder fmod minimum maximum bitwise_and bitwise_or"),
    **_each(_binary(_promoting), "bitwise_xor bitwise_left_shift:left_shift bitwise_right_shift:right_shift"),
    **_each(_unary(_promoting), "neg:negative abs:absolute bitwise_not:invert"),
    **_each(_binary(_compare), "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal"),
    **_each(_binary(_logical), "logical_and logical_or logical_xor"),
    **_each(_unary(_logical), "logical_not"),
    **_each(_unary(_real), "sqrt exp exp2 expm1 log log2 log10 log1p tanh sin cos erf"),
    **_each(_binary(_real), "copysign"),
    **_each(_whole, "floor ceil trunc"),
    **_each(_classify, "isnan isinf isfinite"),
    "div": _div,
    "pow": _pow,
    "where": _where,
    "clamp": _clamp,
    "sign": _sign,
    "round": _round,
    "sigmoid": _sigmoid,
    "gelu": _gelu,
    "softplus": _softplus,
    "logaddexp": _logaddexp,
    "nan_to_num": _nan_to_num,
    "positive": lambda x: x,
    "rsub": lambda x, other: _promoting("subtract", other, x),
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "masked_fill": lambda x, mask, value: _where(mask, cast(x.graph, value, x.node.dtype), x),
    "square": lambda x: _pow(x, 2),
    "reciprocal": lambda x: 1 / _float(x),
    "rsqrt": lambda x: 1 / _real("sqrt", x),
    "frac": lambda x: x - np.trunc(x),
    "tan": lambda x: _real("sin", x) / _real("cos", x),
    "lerp": lambda x, end, weight: x + _promoting("multiply", weight, end - x),
    "isneginf": lambda x: _compare("equal", x, -math.inf),
    "isposinf": lambda x: _compare("equal", x, math.inf),
    "log_sigmoid": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
    "softsign": lambda x: x / (1 + abs(x)),
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: _where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: _where(x > 0, x, alpha * np.expm1(x)),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(_softplus(x)),
}
_SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg", "absolute": "abs",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "clip": "clamp",
    "fix": "trunc", "sgn": "sign", "expit": "sigmoid",
}  # fmt: skip
ELEMENTWISE |= {synonym: ELEMENTWISE[name] for synonym, name in _SYNONYMS.items()}
