"""Sources and launch plans for quantizing and dequantizing. Rows that lie end to end can be passed as one."""

from functools import lru_cache

from qgen.codegen.conversion import CUDA_THREADS, Conversion, conversion_of
from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.render import render
from qgen.codegen.signature import Signature, array, scalar
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target

_CPU_STREAMED_ROW = 1 << 24  # values; an output this long would not stay in the cache anyway


def _signature(encodes: bool) -> Signature:
    of_call = (
        array("values", 3, "request, head, token", written=not encodes),
        array("codes", 3, written=encodes),
        array("scales", 3, "request, head, token / TOKEN_BLOCK", written=encodes, optional=True),
        array("biases", 3, "request, head, token / TOKEN_UNIT", written=encodes, optional=True),
        array("head_scales", 3, "float32, in place of tensor_scale; only one stride is not 0", optional=True),
        scalar("tensor_scale", "float"),
    )
    of_launch = (
        scalar("rows", "int64", "The tokens that are encoded together count as one."),
        scalar("heads", "int64"),
        scalar("tokens", "int64"),
        scalar("width", "int64"),
    )
    return Signature(of_call, of_launch)


@lru_cache(maxsize=1024)
def _module(conversion: Conversion, target: Target) -> Module:
    name, signature = "quantize" if conversion.encodes else "dequantize", _signature(conversion.encodes)
    source = render(
        f"cuda/{name}.cu" if target.is_cuda else f"cpu/{name}.cpp",
        target=target,
        signature=signature,
        conversion=conversion,
        conversions=[conversion],
        block_threads=CUDA_THREADS,
        streamed_row=_CPU_STREAMED_ROW,
    )
    return Module(name, source, signature, exact=True)


def plan_conversion(layout: RowLayout, dtype: str, target: Target, encodes: bool, shape: tuple[int, ...]) -> Plan:
    """Between `layout` and values of `dtype`, whose `shape` is [request, head, token, channel]."""
    requests, heads, tokens, width = shape
    conversion = conversion_of(layout, dtype, target, encodes)
    module, rows = _module(conversion, target), requests * heads * -(-tokens // conversion.row_tokens)
    scalars = {"rows": rows, "heads": heads, "tokens": tokens, "width": width}
    if not target.is_cuda:
        return Plan((Launch(module, module.name, scalars=scalars),))
    grid = conversion.cuda_blocks(rows, width), 1, 1
    return Plan((Launch(module, module.name, grid, CUDA_THREADS, scalars=scalars),))
