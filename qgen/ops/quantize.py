"""`qgen.quantize` and `qgen.dequantize`."""

from functools import lru_cache
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.outputs import check_out, check_writable
from qgen.arrays.qtensor import Packed, QTensor, check_tensor_scale
from qgen.arrays.view import View
from qgen.codegen.plan import Plan
from qgen.codegen.quantize import plan_conversion
from qgen.codegen.signature import Value
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, row_layout
from qgen.ir.dtypes import FLOATS, float_dtype
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target
from qgen.ops import operands
from qgen.ops.folding import Folded, fold
from qgen.runtime.backend import Backend
from qgen.runtime.select import select_backend


def quantize(
    x: Any,
    format: str | Format,
    tensor_scale: float | None = None,
    out: QTensor | None = None,
    backend: str | None = None,
) -> QTensor:
    """`x / tensor_scale` in `format`, which is a Format or a name. docs/formats.md describes the bytes.

    `out` is filled and returned. It must have the result's format and shape, and its own tensor_scale applies.
    """
    format, tensor_scale = get(format), check_tensor_scale(tensor_scale)
    values = _float_view(x)
    if len(values.shape) < 1 + (format.axis == "token"):
        raise ArgumentError(f"x has shape {values.shape}, which is too few axes for {format.name}")
    layout, machine = row_layout(format, values.shape[-1], values.dtype), select_backend(backend, values)

    if out is None:
        parts = written = {
            name: values.empty(shape, layout.code_dtype if name == "codes" else str(layout.scale_dtype))
            for name, shape in layout.part_shapes(values.shape[:-1]).items()
        }
        arrays = {name: part.array for name, part in parts.items()}
        out = QTensor(format, **arrays, tensor_scale=tensor_scale, dtype=values.dtype)
    else:
        parts = _check_packed_out(out, layout, values, tensor_scale).parts
        written = {name: operands.output_for(part, machine, [values]) for name, part in parts.items()}

    if 0 not in values.shape:
        _convert(layout, True, operands.dense_rows(values, machine), written, out.tensor_scale, machine)
        for name, part in parts.items():
            operands.deliver(written[name], part)
    return out


def dequantize(tensor: QTensor, dtype: Any = None, out: Any = None, backend: str | None = None) -> Any:
    """The values that `tensor` stands for, computed in float32 and rounded once to `dtype`, by default its own."""
    if not isinstance(tensor, QTensor):
        raise ArgumentTypeError(f"tensor is a {type(tensor).__name__}; it must be a QTensor")
    packed = tensor.packed("tensor")
    dtype = packed.dtype if dtype is None else float_dtype("dtype", dtype)
    machine = select_backend(backend, packed.codes)
    if out is None:
        result = written = packed.codes.empty(packed.shape, dtype)
    else:
        result = check_out(out, packed.shape, dtype, packed.codes)
        written = operands.output_for(result, machine, packed.parts.values())

    if 0 not in packed.shape:
        parts = {name: operands.dense_rows(part, machine) for name, part in packed.parts.items()}
        _convert(packed.layout, False, written, parts, packed.tensor_scale, machine)
        operands.deliver(written, result)
    return result.array


def _float_view(x: Any) -> View:
    view = view_of("x", x)
    if view.dtype not in FLOATS:
        raise ArgumentTypeError(f"x has dtype {view.dtype}; it must be float16, bfloat16 or float32")
    return view


def _check_packed_out(out: Any, layout: RowLayout, values: View, tensor_scale: float | None) -> Packed:
    if not isinstance(out, QTensor):
        raise ArgumentTypeError(f"out is a {type(out).__name__}; it must be a QTensor")
    packed, format = out.packed("out"), layout.format
    if out.format is not format and out.format != format:
        raise ArgumentError(f"out has the format {out.format.name}; the result has the format {format.name}")
    if packed.shape != values.shape:
        raise ArgumentError(f"out has shape {packed.shape}; the result has shape {values.shape}")
    if tensor_scale is not None and tensor_scale != (packed.tensor_scale or 1):
        raise ArgumentError(
            f"tensor_scale is {tensor_scale} but out's is {packed.tensor_scale}; give out's QTensor the one you want"
        )
    if packed.codes.device != values.device:
        raise ArgumentError(f"out is on {packed.codes.place} but x is on {values.place}")
    if format.scale == "input" and packed.layout.scale_type != values.dtype:
        raise ArgumentTypeError(f"out.scales has dtype {packed.layout.scale_type}; it must have x's, {values.dtype}")
    for name, part in packed.parts.items():
        check_writable(f"out.{name}", part)
    if len({part.address for part in packed.parts.values()}) < len(packed.parts) and 0 not in packed.shape:
        raise ArgumentError("out's codes, scales and biases share memory")
    return packed


@lru_cache(maxsize=1024)
def _prepare(layout: RowLayout, target: Target, encodes: bool, arrays: Any) -> tuple[Plan, Folded]:
    folded = fold(layout, arrays)
    return plan_conversion(layout, arrays[0][2], target, encodes, folded.shape), folded


def _convert(
    layout: RowLayout, encodes: bool, values: View, parts: dict[str, View], tensor_scale: float | None, backend: Backend
) -> None:
    views = {"values": values, **parts}
    key = tuple([(view.shape, view.strides, view.dtype) for view in views.values()])
    plan, folded = _prepare(layout, backend.target, encodes, key)
    for offsets in folded.offsets:
        arguments: dict[str, Value] = {"tensor_scale": tensor_scale or 1.0}
        for (name, view), axes, offset in zip(views.items(), folded.arrays, offsets, strict=True):
            arguments[name] = moved = view.reshaped(*axes)
            moved.address += offset
        backend.run(plan, arguments, values)
