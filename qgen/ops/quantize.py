"""`qgen.quantize` and `qgen.dequantize`."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.outputs import check_out, check_writable
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor, check_tensor_scale
from qgen.arrays.view import View
from qgen.codegen.quantize import plan_conversion
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, row_layout
from qgen.ir.dtypes import FLOATS, float_dtype
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout
from qgen.ops.folding import Folded, Geometry, fold
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Program, by_shape
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend

_FIELDS = ("values", "codes", "scales", "biases")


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
    layout = row_layout(format, values.shape[-1], values.dtype)
    operands = Operands(select_backend(backend, values), values, {})
    operands.rows("values", values)
    if out is None:
        parts = {
            name: operands.new(name, shape, layout.code_dtype if name == "codes" else str(layout.scale_dtype))
            for name, shape in layout.part_shapes(values.shape[:-1]).items()
        }
        out = QTensor._of(Packed(layout, values.shape, parts, tensor_scale, values.dtype))
    else:
        for name, part in _check_packed_out(out, layout, values, tensor_scale).parts.items():
            operands.output(name, part, [values])
    _convert(layout, True, operands, out.tensor_scale)
    return out


def dequantize(tensor: QTensor, dtype: Any = None, out: Any = None, backend: str | None = None) -> Any:
    """The values that `tensor` stands for, computed in float32 and rounded once to `dtype`, by default its own."""
    if not isinstance(tensor, QTensor):
        raise ArgumentTypeError(f"tensor is a {type(tensor).__name__}; it must be a QTensor")
    packed = tensor.packed("tensor")
    dtype = packed.dtype if dtype is None else float_dtype("dtype", dtype)
    operands = Operands(select_backend(backend, packed.codes), packed.codes, {})
    if out is None:
        result = operands.new("values", packed.shape, dtype)
    else:
        result = check_out(out, packed.shape, dtype, packed.codes)
        operands.output("values", result, list(packed.parts.values()))
    for name, part in packed.parts.items():
        operands.rows(name, part)
    _convert(packed.layout, False, operands, packed.tensor_scale)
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


def _convert(layout: RowLayout, encodes: bool, operands: Operands, tensor_scale: float | None) -> None:
    """The operands are the values, then the parts."""
    backend, views = operands.backend, operands.values
    if 0 in views["values"].shape:
        return
    geometry = tuple([(view.shape, view.strides, view.dtype) for view in views.values()])
    if not (planned := _program(layout, encodes, backend, backend.processors, geometry)):
        operands.make_dense(written=_FIELDS[1:] if encodes else _FIELDS[:1])
        _convert(layout, encodes, operands, tensor_scale)
        return
    program, folded = planned
    for (field, view), (shape, strides) in zip(views.items(), folded.arrays, strict=True):
        views[field] = view.reshaped(shape, strides)
    views["tensor_scale"] = tensor_scale or 1.0
    program.bind(operands).run_once()


@by_shape
def _program(
    layout: RowLayout, encodes: bool, backend: Backend, processors: int, geometry: Geometry
) -> tuple[Program, Folded] | None:
    if not (folded := fold(layout, geometry)):
        return None
    plan = plan_conversion(layout, geometry[0][2], backend.target, encodes, folded.shape)
    return Program(plan, backend, processors, (*_FIELDS[: len(geometry)], "tensor_scale")), folded
