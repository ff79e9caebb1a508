"""Sources and launch plans for quantizing and dequantizing.

A kernel is made for one *span* of a row: a block, or a fixed number of channels where blocks do not run along the row.
How many spans a row has is a run-time argument, so rows that lie end to end can be passed as one.
"""

from dataclasses import dataclass
from functools import lru_cache

from qgen.codegen.encoder import print_encoder, table_steps
from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.render import render
from qgen.codegen.signature import Signature, array, scalar
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target

_CUDA_THREADS = 128
_CPU_SPAN = 256
_CPU_TOKEN_SPAN = 16  # one fragment of cpu/spans.h
_CPU_STREAMED_ROW = 1 << 24  # values; an output this long would not stay in the cache anyway


def _signature(encodes: bool) -> Signature:
    of_call = (
        array("values", 3, "request, head, token", written=not encodes),
        array("codes", 3, "request or page, head, token", written=encodes),
        array("scales", 3, "request or page, head, token / TOKEN_BLOCK", written=encodes, optional=True),
        array("biases", 3, written=encodes, optional=True),
        array("page_table", 2, "This and the next two are int32, and come together.", optional=True),
        array("starts", 1, "Each request's first token goes to this logical slot.", optional=True),
        array("counts", 1, "This many of its tokens are real.", optional=True),
        scalar("pages", "int64", optional=True),
        scalar("page_size", "int64", optional=True),
        scalar("max_pages", "int64", optional=True),
        scalar("tensor_scale", "float"),
    )
    of_launch = (
        scalar("rows", "int64", "The tokens that are encoded together count as one."),
        scalar("heads", "int64"),
        scalar("tokens", "int64"),
        scalar("width", "int64"),
    )
    return Signature(of_call, of_launch)


@dataclass(frozen=True)
class _Threads:
    """How CUDA threads share a span: each of `lanes` takes `pieces` runs of `piece` consecutive channels."""

    piece: int
    lanes: int = 1
    pieces: int = 1


def has_channel_blocks(layout: RowLayout) -> bool:
    return layout.format.block is not None and layout.format.axis == "channel"


def _cuda_threads(layout: RowLayout, encodes: bool) -> _Threads:
    if layout.record_bytes:
        return _Threads(layout.channel_block)
    if encodes and layout.token_block > 1:  # the pieces lie under each other, one for each token
        pieces = min(8, layout.token_block // 4)
        return _Threads(8, layout.token_block // pieces, pieces)
    if not has_channel_blocks(layout):
        return _Threads(16)
    needed = -(-layout.channel_block // 16)
    options = [_Threads(16, lanes, -(-needed // lanes)) for lanes in (32, 16, 8, 4, 2, 1)]
    in_registers = [option for option in options if option.pieces <= 4] or options[:1]
    return min(in_registers, key=lambda option: option.lanes * option.pieces)


@lru_cache(maxsize=1024)
def _module(span: RowLayout, dtype: str, target: Target, encodes: bool, threads: _Threads | None) -> Module:
    name, format, signature = "quantize" if encodes else "dequantize", span.format, _signature(encodes)
    source = render(
        f"cuda/{name}.cu" if target.is_cuda else f"cpu/{name}.cpp",
        target=target,
        signature=signature,
        span=span,
        dtype=dtype,
        encodes=encodes,
        ragged=format.ragged or not has_channel_blocks(span),
        statements=print_encoder(format.encoder, dtype),
        table_steps=table_steps(format.element),
        threads=threads,
        block_threads=_CUDA_THREADS,
        streamed_row=_CPU_STREAMED_ROW,
    )
    return Module(name, source, signature, exact=True)


def plan_conversion(layout: RowLayout, dtype: str, target: Target, encodes: bool, shape: tuple[int, ...]) -> Plan:
    """Between `layout` and values of `dtype`, whose `shape` is [request, head, token, channel]."""
    requests, heads, tokens, width = shape
    threads = _cuda_threads(layout, encodes) if target.is_cuda else None
    if has_channel_blocks(layout):
        span = layout.channel_block
    elif threads:
        span = threads.piece
    else:
        span = _CPU_TOKEN_SPAN if encodes and layout.token_block > 1 else _CPU_SPAN
    module = _module(RowLayout(layout.format, span, layout.scale_type), dtype, target, encodes, threads)
    rows = requests * heads * (-(-tokens // layout.token_block) if encodes else tokens)
    scalars = {"rows": rows, "heads": heads, "tokens": tokens, "width": width}
    if threads is None:
        return Plan((Launch(module, module.name, scalars=scalars),))
    blocks = -(-rows * -(-width // span) * threads.lanes // _CUDA_THREADS)
    return Plan((Launch(module, module.name, (blocks, 1, 1), _CUDA_THREADS, scalars=scalars),))
