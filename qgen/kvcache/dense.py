"""A cache's tokens as dense float32 arrays."""

from collections.abc import Iterator
from typing import Any

from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor
from qgen.arrays.view import View, dense_strides
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.layout import RowLayout
from qgen.kvcache.allocator import runs_of
from qgen.kvcache.place import part
from qgen.kvcache.request import Request
from qgen.kvcache.state import State
from qgen.ops.quantize import dequantize


def dequantized(state: State, requests: list[Request], like: View) -> tuple[Any, Any]:
    place, layout = state.place, state.geometry.layout
    shape = len(requests), state.geometry.heads, max((request.length for request in requests), default=0)
    with place.on_stream():
        k, v = results = [like.empty((*shape, each.width), "float32") for each in (layout.k, layout.v)]
        arrays = [place.array(result) for result in results]
        for array in arrays:
            array.fill(0)
        for b, request in enumerate(requests):
            for first, tensors in _stretches(state, request):
                for array, tensor in zip(arrays, tensors, strict=True):
                    dequantize(tensor, "float32", array[b, :, first : first + tensor.shape[1]], place.backend.name)
            for array in arrays:
                array[b, :, request.hidden_begin : request.hidden_end] = 0
    return k.array, v.array


def _stretches(state: State, request: Request) -> Iterator[tuple[int, list[QTensor]]]:
    """The first position, and K and V [KV head, token, channel], of each page and each stretch of the residual."""
    layout, table = state.geometry.layout, request.filled
    for number, run in runs_of(state.chunks, table["address"]):
        for i, (_, first, count) in enumerate(table[number : number + run.shape[0]].tolist()):
            page = part(run, i * run.strides[0], run.shape[1:])
            both = (layout.k, 0), (layout.v, layout.page_v_offset)
            yield first, [_of_page(each, page, start, layout.page_tokens, count) for each, start in both]
    for first, slot, count in state.geometry.unquantized(request.quantized_end, request.length):
        assert request.residual
        start = slot * layout.slot_bytes
        both = (layout.residual_k, start), (layout.residual_v, start + layout.slot_v_offset)
        yield first, [_of_residual(each, request.residual, start, count) for each, start in both]


def _of_page(layout: RowLayout, page: View, start: int, page_tokens: int, count: int) -> QTensor:
    offsets, heads = layout.buffer_offsets((page_tokens,)), page.shape[0]
    parts = {
        name: part(page, start + offsets[name], (heads, *shape), (page.strides[0], *dense_strides(shape, dtype)), dtype)
        for name, (shape, dtype) in layout.parts((count,)).items()
    }
    return QTensor._of(Packed(layout, (heads, count, layout.width), parts, None, "float32"))


def _of_residual(layout: RowLayout, residual: View, start: int, count: int) -> QTensor:
    shape, dtype = (residual.shape[0], count, layout.width), layout.code_dtype
    codes = part(residual, start, shape, (*residual.strides[:2], ITEMSIZE[dtype]), dtype)
    return QTensor._of(Packed(layout, shape, {"codes": codes}, None, "float32"))
