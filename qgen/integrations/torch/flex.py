"""FlexAttention's call, over qgen's kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from qgen.arrays.qtensor import QTensor
from qgen.errors import ArgumentError, ArgumentTypeError, TraceError
from qgen.integrations.torch.block_mask import mask_function
from qgen.integrations.torch.captures import Captures, CapturingGraph
from qgen.integrations.torch.effects import PureFunction
from qgen.integrations.torch.tensors import SUPPORTED, TracedTensor, traced
from qgen.ir.advice import explain_failures
from qgen.ir.expr import Program
from qgen.ir.mods import Pretraced, call_mod, inputs_of, output_of
from qgen.ops.attention import attention


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *,
    backend: str | None = None,
) -> Any:
    """PyTorch's `flex_attention`, for inference. `key` and `value` may be QTensors.

    `block_mask` is a BlockMask or a bare mask function. The tensors that the functions close over become the kernel's
    arguments, so new values and sizes compile nothing.
    """
    _check_tensors(query, key, value, enable_gqa)
    batch = query.shape[0]
    if isinstance(block_mask, BlockMask):
        block_mask = mask_function(block_mask, (*query.shape[:3], key.shape[2]))
    elif block_mask is not None and not callable(block_mask):
        raise ArgumentTypeError(f"block_mask is a {type(block_mask).__name__}; it must be a BlockMask or a function")
    captures = Captures()
    functions = {
        role: trace(role, function, CapturingGraph(captures, query.device))
        for role, function in (("score_mod", score_mod), ("mask_mod", block_mask))
        if function is not None
    }
    return attention(
        query, _broadcast(key, batch), _broadcast(value, batch), scale=scale, q_offset=0, return_lse=return_lse,
        params=captures.params or None, backend=backend, **functions,
    )  # fmt: skip


def _check_tensors(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor if name == "query" else (torch.Tensor, QTensor)):
            wanted = "a tensor" if name == "query" else "a tensor or a QTensor"
            raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}; it must be {wanted}")
        if tensor.ndim != 4:
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, tokens, channels]")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ArgumentError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True")


def _broadcast(tensor: Any, batch: int) -> Any:
    """A view in which one request's K or V serves the whole batch."""
    if tensor is None or tensor.shape[0] != 1 or batch == 1:
        return tensor
    if isinstance(tensor, QTensor):
        codes, scales, biases = (_broadcast(part, batch) for part in (tensor.codes, tensor.scales, tensor.biases))
        return QTensor(tensor.format, codes, scales, biases, tensor.tensor_scale, tensor.dtype)
    shape = (batch, *tensor.shape[1:])
    return tensor.expand(shape) if isinstance(tensor, torch.Tensor) else np.broadcast_to(tensor, shape)


def trace(role: str, function: Callable[..., Any], graph: CapturingGraph) -> Pretraced:
    """Every call does this, since what the function closes over may have changed."""

    def run() -> Program:
        inputs = [TracedTensor(graph, each.position) for each in inputs_of(role, graph)]
        with PureFunction(graph.captures):
            result = traced(graph, call_mod(role, function, inputs, {}))
        if isinstance(result, TracedTensor):
            if result.shape.numel() != 1:
                raise TraceError(f"it returns a tensor of shape {tuple(result.shape)}; it must return one value")
            result = result.scalar
        return graph.finish([output_of(role, graph, result)])

    return Pretraced(explain_failures(role, run, f"write {SUPPORTED}"))
