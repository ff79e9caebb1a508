"""What a standalone file tells its caller: the arrays' shapes, what their bytes mean, and the statuses."""

import textwrap

from qgen.codegen.standalone.arguments import Rows, rows_of
from qgen.codegen.variant import Variant
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target

# Programs store these numbers, and files of several releases share the enum, so a new status goes last.
STATUSES = {
    "QGEN_OK": "The call has run, or on a GPU has been queued.",
    "QGEN_NULL_POINTER": "A required array or argument is missing.",
    "QGEN_BAD_SIZE": "A size, a stride or the number of threads is out of range, or a page cuts a block.",
    "QGEN_TOO_MANY_QUERIES": "A request is longer than this kernel serves.",
    "QGEN_BAD_OPTION": "A scale, the window, the softcap, an offset or max_query_len is unset or out of range.",
    "QGEN_MISALIGNED": "On a GPU, an address or a stride is not the multiple that it must be.",
    "QGEN_OVERLAP": "What is written overlaps itself or another array.",
    "QGEN_BAD_INDICES": "On a CPU, a length, an offset or a page number in an array is out of range.",
    "QGEN_OUT_OF_MEMORY": "On a CPU, there is no memory for scratch.",
    "QGEN_SMALL_WORKSPACE": "On a GPU, the workspace is smaller than these arguments need.",
    "QGEN_CANNOT_RUN": "The CPU lacks the instructions, or the GPU's code was built with too few registers.",
    "QGEN_CUDA_ERROR": "A CUDA call failed, and cudaGetLastError says why.",
}


def describe_arrays(variant: Variant, target: Target) -> list[str]:
    """Lines that give each array's type and shape, and then how K and V decode."""
    lines = []
    for rows in rows_of(variant):
        if rows.source == rows.field:
            line = f"{rows.field:9} {rows.dtype:9} [{_axes(rows, variant.spec.paged)}, {rows.width}]"
            lines.append(f"{line:72} rows at multiples of {rows.alignment} bytes" if target.is_cuda else line)
    v = f"V is K's first {variant.v.width} channels." if variant.spec.v_in_k else _values("V", variant.v)
    return [*lines, "", *textwrap.wrap(_values("K", variant.k), 112), "", *textwrap.wrap(v, 112)]


def _axes(rows: Rows, is_paged: bool) -> str:
    if not rows.tokens:
        return "batch, heads, q_len"
    if is_paged:
        return "pages, kv_heads, page_size" + (f" / {rows.tokens}" if rows.tokens > 1 else "")
    return "batch, kv_heads, " + (f"ceil(kv_len / {rows.tokens})" if rows.tokens > 1 else "kv_len")


def _values(name: str, layout: RowLayout) -> str:
    format, bits = layout.format, layout.bits
    if format.is_plain:
        return f"{name} has plain {format.element.name} values."
    sentences = [f"{name} has {format.element.name} codes. A value is {_formula(layout)}, times the tensor scale."]
    if format.element.levels:
        sentences.append(f"A code stands for its entry of {name}Format::level, below.")
    if layout.record_bytes:
        header = f"a {layout.scale_type} scale{', a bias' * format.bias}"
        sentences.append(f"A row is records of {layout.record_bytes} bytes, each with {header} and then 32 codes.")
        if bits == 4:
            sentences.append("Byte j of a record's codes has code j in its low half, and code j + 16 in its high half.")
    else:
        sentences.append(f"Code i is the {bits} bits from bit {bits} * i of its row, a little-endian bit stream.")
        shared = f"one {layout.scale_type} scale{' and bias' * format.bias}"
        if layout.token_block > 1:
            sentences.append(f"Each {layout.token_block} tokens of a channel share {shared}.")
        elif layout.scale_type:
            sentences.append(f"Each {layout.channel_block} channels of a token share {shared}.")
    if layout.mean_block:
        sentences.append(
            f"A row of biases is the mean of {layout.mean_block} tokens as {layout.width} int8, and then step and unit "
            f"as float32."
        )
    if format.rotate:
        sentences.append(
            "These are the values after the rotation in qgen's docs/formats.md. q and out are not rotated."
        )
    return " ".join(sentences)


def _formula(layout: RowLayout) -> str:
    format = layout.format
    formula = f"(code - {format.zero:g})" if format.zero else "code"
    if layout.mean_block:
        return f"{formula} * scale * |scale| * unit + mean * step"
    gain = f" * {format.gain:.9g}" if format.gain != 1 else ""
    return formula + " * scale" * bool(layout.scale_type) + gain + " + bias" * format.bias
