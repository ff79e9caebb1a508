"""Refuses what a function does to real tensors that one trace, for all queries and keys, cannot hold."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from qgen.errors import ArgumentError, TraceError
from qgen.integrations.torch.captures import Captures

_RANDOM = frozenset({
    "rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "bernoulli", "bernoulli_",
    "multinomial", "poisson", "normal", "normal_", "uniform_", "random_", "exponential_", "dropout",
})  # fmt: skip
_IN_PLACE_OPERATORS = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"})


class PureFunction(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, captures: Captures) -> None:
        super().__init__()
        self._captures = captures

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _RANDOM:
            raise TraceError(f"{name} would give all scores the same numbers; index a tensor drawn beforehand")
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if is_in_place else kwargs.get("out")
        if isinstance(written, torch.Tensor) and self._captures.shares_memory(written):
            # A TraceError is a TypeError, which PyTorch's operators swallow.
            raise ArgumentError(f"a function's {name} changes a tensor that the kernel reads later; write `x = x + y`")
        return function(*args, **kwargs)
