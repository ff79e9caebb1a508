"""The tensors that a call's functions close over, which become its params."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from qgen.errors import ArgumentError, TraceError
from qgen.integrations.torch.elementwise import ELEMENTWISE, cast, traced_dtype
from qgen.ir.advice import warn
from qgen.ir.mods import MAX_PARAMS
from qgen.ir.ranges import FROM_ZERO, Range, next_range
from qgen.ir.trace import Graph, Traced


class Captures:
    def __init__(self) -> None:
        self.params: dict[str, Any] = {}
        self._slots: dict[Hashable, int] = {}

    def slot_of(self, tensor: Any) -> int:
        """Views that are alike share a slot. `params` keeps them alive, so no address is used twice."""
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                "a function closes over a tensor that requires grad, but qgen is for inference only; call it under "
                "torch.no_grad() or detach the tensor"
            )
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        if key not in self._slots:
            if len(self._slots) == MAX_PARAMS:
                raise TraceError(f"a call may read at most {MAX_PARAMS} tensors and views of them; stack some")
            if tensor.dtype == torch.float64:
                warn("the kernel rounds this float64 tensor to float32; use tensor.float() if that is enough")
            self._slots[key] = slot = len(self._slots)
            self.params[f"tensor {slot:02}"] = tensor  # Params take their slots in the order of their names.
        return self._slots[key]

    def shares_memory(self, tensor: Any) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(each.untyped_storage().data_ptr() == address for each in self.params.values())


class CapturingGraph(Graph):
    """The graph of one function, which can read closed-over tensors."""

    def __init__(self, captures: Captures, device: Any) -> None:
        super().__init__()
        self.captures, self.device = captures, device
        self._ranges: list[Range | None] = []

    def element(self, tensor: Any, indices: Sequence[Any]) -> Traced:
        """There is an integer, traced or not, for each axis."""
        if not indices and not tensor.is_cpu:  # The kernel reads it, so the host need not wait for the GPU.
            tensor, indices = tensor[None], [0]
        dtype, slot = traced_dtype(tensor.dtype), self.captures.slot_of(tensor)
        wrapped = [self._wrapped(cast(self, index, "int64"), slot, axis) for axis, index in enumerate(indices)]
        return self.add("param", dtype, wrapped, slot)

    def _wrapped(self, index: Traced, slot: int, axis: int) -> Any:
        """A negative index counts from the end."""
        for node in self.nodes[len(self._ranges) : index.position + 1]:
            self._ranges.append(next_range(node, self._ranges, FROM_ZERO))
        found = self._ranges[index.position]
        if found and found.low >= 0:
            return index
        from_end = self.add("add", "int64", [index, self.add("size", "int64", attr=f"param{slot}_size{axis}")])
        return ELEMENTWISE["where"](ELEMENTWISE["lt"](index, 0), from_end, index)
