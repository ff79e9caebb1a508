"""The stand-ins that FlexAttention's functions are called on. A tensor with axes is unrolled into its elements."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce
from typing import Any, NoReturn

import numpy as np
import torch

from qgen.errors import QgenError, TraceError
from qgen.integrations.torch.captures import CapturingGraph
from qgen.integrations.torch.elementwise import ELEMENTWISE, TORCH_DTYPES, cast, category, promote, traced_dtype
from qgen.ir.advice import refuse
from qgen.ir.trace import Traced

MAX_UNROLLED = 256
SUPPORTED = "it with indexing, elementwise operations and reductions over a short axis"
# attn-gym's operator for the GPU's quick tanh is the exact one in eager PyTorch.
_CUSTOM_OPERATORS = {"approx::tanh": "tanh"}
_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder",
    "pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift", "matmul": "matmul",
}  # fmt: skip
_SPECIAL_METHODS = {f"__{special}__": name for special, name in _OPERATORS.items()} | {
    "__lt__": "lt", "__le__": "le", "__gt__": "gt", "__ge__": "ge", "__eq__": "eq", "__ne__": "ne", "__neg__": "neg",
    "__pos__": "positive", "__abs__": "abs", "__invert__": "bitwise_not", "__getitem__": "getitem",
}  # fmt: skip


class TracedTensor:
    """`nodes` holds each element's position in the graph."""

    __array_ufunc__ = None  # NumPy's scalars leave an operator to this side.

    def __init__(self, graph: CapturingGraph, nodes: Any) -> None:
        self.graph, self.nodes = graph, np.asarray(nodes)
        self.shape = torch.Size(self.nodes.shape)
        if not self.nodes.size:
            raise TraceError("a tensor with no elements cannot be traced")
        self.dtype = TORCH_DTYPES[graph.nodes[self.nodes.item(0)].dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return self.graph.device

    @property
    def scalar(self) -> Traced:
        return Traced(self.graph, self.nodes.item())

    def where(self, condition: Any, other: Any) -> Any:
        return _apply(self.graph, "where", condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if name not in ELEMENTWISE and name not in _STRUCTURAL:
            refuse(f"Tensor.{name}", SUPPORTED)
        return partial(_apply, self.graph, name, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not args and "input" in kwargs and "condition" not in kwargs:
            args = (kwargs.pop("input"),)
        if kwargs.get("inplace") is False:
            del kwargs["inplace"]
        if function is torch.Tensor.where:
            args, function = (args[1], args[0], *args[2:]), torch.where
        return _apply(next(_stand_ins([*args, *kwargs.values()])).graph, _name_of(function), *args, **kwargs)

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError("len(), torch.tensor() and torch.as_tensor() do not take a traced value with no axes")
        return int(self.shape[0])

    def __iter__(self) -> Iterator["TracedTensor"]:
        if not self.shape:
            raise TraceError("a tensor with no axes cannot be iterated over")
        return (_getitem(self, at) for at in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        refuse(
            "a Python `if`, `and`, `or`, `not`, `min`, `max` or chained comparison on a traced value",
            "torch.where(condition, a, b), `&`, `|`, `~`, torch.minimum or torch.maximum",
        )

    def __float__(self) -> NoReturn:
        refuse("float() or a `math` function of a traced value", "x.float() or the PyTorch function")

    def __hash__(self) -> NoReturn:
        refuse("a traced value as the key of a dict or a set", "`(h == 1) | (h == 4)` or `tensor[h]`")

    def __index__(self) -> NoReturn:
        refuse("int() of a traced value, or its use as an index into a list or an array,", "x.long() or `tensor[x]`")


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *others: _apply(self.graph, name, self, *others)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: _apply(self.graph, name, other, self)


def _in_place(name: str) -> Callable[..., Any]:
    """Other names for the tensor, and its views, see the change."""

    def update(self: TracedTensor, other: Any) -> TracedTensor:
        if isinstance(self, _Captured):
            refuse("an in-place operator on a closed-over tensor", "`x = x + y`")
        result = _apply(self.graph, name, self, other)
        if result.shape != self.shape or not torch.can_cast(result.dtype, self.dtype):
            raise TraceError(f"an in-place {name} on {self.dtype} cannot hold its result; write `x = x + y`")
        self.nodes[...] = _to(result, self.dtype).nodes
        return self

    return update


for _special, _name in _SPECIAL_METHODS.items():
    setattr(TracedTensor, _special, _method(_name))
for _special, _name in _OPERATORS.items():
    setattr(TracedTensor, f"__r{_special}__", _reflected(_name))
    setattr(TracedTensor, f"__i{_special}__", _in_place(_name))


class _Captured(TracedTensor):
    """A closed-over tensor, with an index or None for each axis. It is not read until its elements are needed."""

    def __init__(self, graph: CapturingGraph, tensor: Any, indices: list[Any]) -> None:
        self.graph, self.tensor, self.indices = graph, tensor, indices
        self.shape = torch.Size([size for size, index in zip(tensor.shape, indices, strict=True) if index is None])
        self.dtype = TORCH_DTYPES[traced_dtype(tensor.dtype)]

    @cached_property
    def nodes(self) -> Any:  # type: ignore[override]
        return _unrolled(self.shape, lambda at: self.graph.element(self.tensor, self.filled(iter(at))))

    def filled(self, free: Iterator[Any]) -> list[Any]:
        return [next(free) if index is None else index for index in self.indices]


def _name_of(function: Any) -> str:
    function = getattr(function, "overloadpacket", function)
    if operator := getattr(function, "_qualified_op_name", None):
        return _CUSTOM_OPERATORS.get(operator) or str(operator).removeprefix("aten::")
    return _SPECIAL_METHODS.get(function.__name__) or str(function.__name__).removeprefix("special_")


def _stand_ins(values: Any) -> Iterator[TracedTensor]:
    for value in values:
        if isinstance(value, TracedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _stand_ins(value)


def traced(graph: CapturingGraph, value: Any) -> Any:
    """A stand-in for a real tensor, and a Python number for NumPy's. Anything else is returned as it is."""
    if isinstance(value, TracedTensor):
        if value.graph is not graph:
            raise TraceError("it uses a traced value kept from an earlier call; compute the value afresh")
        return value
    if isinstance(value, torch.Tensor):
        return _Captured(graph, value, [None] * value.ndim)
    if isinstance(value, np.ndarray):
        refuse("a NumPy array", "torch.as_tensor(array)")
    return value.item() if isinstance(value, np.generic) else value


def _apply(graph: CapturingGraph, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name not in ELEMENTWISE and name not in _STRUCTURAL:
        refuse(f"the operation {name}", SUPPORTED)
    operands, options = [traced(graph, x) for x in args], {key: traced(graph, x) for key, x in kwargs.items()}
    try:
        if name in _STRUCTURAL:
            return _STRUCTURAL[name](*operands, **options)
        return _map(graph, ELEMENTWISE[name], *_yielding(operands), **options)
    except QgenError:
        raise
    except (TypeError, ValueError, LookupError) as error:
        raise TraceError(f"{name} cannot be traced with these arguments ({error})") from error


def _unrolled(shape: tuple[int, ...], element: Callable[[tuple[int, ...]], Traced]) -> Any:
    if not shape:
        return np.asarray(element(()).position)
    if math.prod(shape) > MAX_UNROLLED:
        refuse(f"an operation on all of a {tuple(shape)} tensor", f"indices that leave at most {MAX_UNROLLED} elements")
    return np.array([element(at).position for at in np.ndindex(*shape)], int).reshape(shape)


def _map(graph: CapturingGraph, rule: Callable[..., Traced], /, *args: Any, **kwargs: Any) -> TracedTensor:
    """Applies `rule` to each element of the operands, which broadcast."""
    with_axes = [x for x in (*args, *kwargs.values()) if isinstance(x, TracedTensor) and x.shape]
    shape = np.broadcast_shapes(*(x.shape for x in with_axes)) if with_axes else ()

    def pick(x: Any, at: tuple[int, ...]) -> Any:
        if not isinstance(x, TracedTensor):
            return x
        return Traced(graph, int(np.broadcast_to(x.nodes, shape)[at])) if x.shape else x.scalar

    def element(at: tuple[int, ...]) -> Traced:
        return rule(*[pick(x, at) for x in args], **{key: pick(x, at) for key, x in kwargs.items()})

    return TracedTensor(graph, _unrolled(shape, element))


def _yielding(operands: list[Any]) -> list[Any]:
    """A tensor with no axes takes the type of those that have some, unless it is of a higher category."""
    dtypes = [traced_dtype(x.dtype) for x in operands if isinstance(x, TracedTensor) and x.shape]
    if not dtypes:
        return operands
    dtype = reduce(promote, dtypes)
    yields = [isinstance(x, TracedTensor) and category(traced_dtype(x.dtype)) == category(dtype) for x in operands]
    return [_to(x, TORCH_DTYPES[dtype]) if does else x for x, does in zip(operands, yields, strict=True)]


def _getitem(x: TracedTensor, key: Any) -> TracedTensor:
    graph = x.graph
    keys = [traced(graph, index) for index in (key if isinstance(key, tuple) else (key,))]
    tensors = [index for index in keys if isinstance(index, TracedTensor)]
    are_integers = all(category(traced_dtype(index.dtype)) == 1 for index in tensors)
    if not are_integers or any(isinstance(index, bool | float | list | tuple) for index in keys):
        refuse("an index that is a bool, a float or a list", "integers and slices")
    if not isinstance(x, _Captured) or any(index is None for index in keys):
        if tensors:
            refuse("a traced index into a computed tensor, or beside None,", "the index first, as in `f(table[i, j])`,")
        return TracedTensor(graph, x.nodes[tuple(keys) if Ellipsis in keys else (*keys, ...)])  # It stays a view.

    at = next((at for at, index in enumerate(keys) if index is Ellipsis), len(keys))
    given = keys[:at] + keys[at + 1 :]
    if len(given) > x.ndim:
        raise TraceError(f"a tensor with {x.ndim} axes is given {len(given)} indices")
    keys = [*given[:at], *[slice(None)] * (x.ndim - len(given)), *given[at:]]
    if not any(isinstance(index, slice) for index in keys):
        return _map(graph, lambda *indices: graph.element(x.tensor, x.filled(iter(indices))), *keys)
    if any(index.shape for index in tensors):
        refuse("an index that has axes, beside a slice,", "an index for every axis")
    indices = x.filled(index.scalar if isinstance(index, TracedTensor) else index for index in keys)
    view = x.tensor[tuple(index if isinstance(index, slice) else slice(None) for index in indices)]
    return _Captured(graph, view, [None if isinstance(index, slice) else index for index in indices])


def _to(x: TracedTensor, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> TracedTensor:
    for arg in args:
        if isinstance(arg, str) and arg.startswith("torch."):
            refuse(f"the type {arg!r}", "a dtype, as in `x.to(torch.int32)`,")
        dtype = arg if isinstance(arg, torch.dtype | type) else getattr(arg, "dtype", dtype)
    if dtype is None or (name := traced_dtype(dtype)) == traced_dtype(x.dtype):
        return x
    return _map(x.graph, lambda element: cast(x.graph, element, name), x)


def _full(x: TracedTensor, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> TracedTensor:
    fill = fill_value.scalar if isinstance(fill_value, TracedTensor) else fill_value
    return TracedTensor(x.graph, np.full(size, cast(x.graph, fill, traced_dtype(dtype or x.dtype)).position))


def _reduce(name: str, x: TracedTensor, dim: Any = None, keepdim: bool = False) -> TracedTensor:
    axes = range(x.ndim) if dim in (None, (), []) or not x.ndim else [dim] if isinstance(dim, int) else dim
    terms = np.moveaxis(x.nodes, axes, range(len(axes)))
    terms = terms.reshape(-1, *terms.shape[len(axes) :])
    result = reduce(partial(_apply, x.graph, name), (TracedTensor(x.graph, term) for term in terms))
    return TracedTensor(x.graph, np.expand_dims(result.nodes, tuple(axes) if keepdim else ()).copy())


def _accumulate(name: str, x: TracedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _reduce(name, _to(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)), dim, keepdim)


def _mean(x: TracedTensor, dim: Any = None, keepdim: bool = False) -> Any:
    total = _accumulate("add", x, dim, keepdim)
    return total / (x.shape.numel() // total.shape.numel())


def _extreme(name: str, x: TracedTensor, other: Any = None, **options: Any) -> Any:
    if options or not isinstance(other, TracedTensor | None):
        refuse(f"{name[:3]} along an axis, which also gives indices,", f"a{name[:3]}")
    return _reduce(name, x) if other is None else _apply(x.graph, name, x, other)


def _matmul(x: Any, other: Any) -> Any:
    if other.ndim != 1 or x.shape[-1:] != other.shape:
        refuse(f"a product of shapes {tuple(x.shape)} and {tuple(other.shape)}", "one with a vector that fits")
    return _reduce("add", x * other, -1)


def _stack(tensors: Any, dim: int = 0) -> TracedTensor:
    graph = next(_stand_ins(tensors)).graph
    parts = [traced(graph, x) for x in tensors]
    dtype = reduce(torch.promote_types, [x.dtype for x in parts])
    return TracedTensor(graph, np.stack([_to(x, dtype).nodes for x in parts], dim))


def _reshape(x: TracedTensor, *shape: Any) -> TracedTensor:
    return TracedTensor(x.graph, x.nodes.reshape(*shape))


def _squeeze(x: TracedTensor, dim: int | None = None) -> TracedTensor:
    return TracedTensor(x.graph, x.nodes.squeeze(dim)) if dim is None or (x.shape and x.shape[dim] == 1) else x


_CASTS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32,
    "long": torch.int64, **dict.fromkeys(("half", "bfloat16", "float", "double"), torch.float32),
}  # fmt: skip
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    **{name: partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _to),
    **dict.fromkeys(("contiguous", "detach"), lambda x: x),
    "clone": lambda x: TracedTensor(x.graph, x.nodes.copy()),
    **dict.fromkeys(("dot", "matmul"), _matmul),
    **dict.fromkeys(("reshape", "view"), _reshape),
    "getitem": _getitem,
    "index": lambda x, indices: _getitem(x, tuple(slice(None) if index is None else index for index in indices)),
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "flatten": lambda x: _reshape(x, -1),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: TracedTensor(x.graph, np.expand_dims(x.nodes, dim)),
    "stack": _stack,
    "new_full": _full,
    "new_ones": lambda x, size, **options: _full(x, size, 1, **options),
    "new_zeros": lambda x, size, **options: _full(x, size, 0, **options),
    "new_tensor": lambda x, data, dtype=None, device=None: torch.tensor(data, dtype=dtype or x.dtype, device=x.device),
    "full_like": lambda x, fill_value, **options: _full(x, x.shape, fill_value, **options),
    "ones_like": lambda x, **options: _full(x, x.shape, 1, **options),
    "zeros_like": lambda x, **options: _full(x, x.shape, 0, **options),
    "any": lambda x, *args, **options: _reduce("logical_or", _to(x, torch.bool), *args, **options),
    "all": lambda x, *args, **options: _reduce("logical_and", _to(x, torch.bool), *args, **options),
    "sum": partial(_accumulate, "add"),
    "prod": partial(_accumulate, "mul"),
    "mean": _mean,
    "amax": partial(_reduce, "maximum"),
    "amin": partial(_reduce, "minimum"),
    "max": partial(_extreme, "maximum"),
    "min": partial(_extreme, "minimum"),
}
