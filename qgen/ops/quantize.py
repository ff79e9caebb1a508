"""`qgen.quantize` and `qgen.dequantize`."""

from collections.abc import Collection
from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.outputs import check_out
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor, check_destination
from qgen.arrays.shapes import by_shape
from qgen.arrays.tensor_scale import factors_on_host, head_scales_for
from qgen.arrays.view import View, dense_strides
from qgen.codegen.plan import Plan
from qgen.codegen.quantize import plan_conversion
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, row_layout
from qgen.ir.dtypes import FLOATS, float_dtype
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout
from qgen.ops.folding import Folded, along_heads, fold
from qgen.runtime.backend import Backend
from qgen.runtime.executable import LoadedPlan
from qgen.runtime.operands import Operands
from qgen.runtime.select import select_backend


def quantize(
    x: Any,
    format: str | Format,
    tensor_scale: Any = None,
    out: QTensor | None = None,
    backend: str | None = None,
) -> QTensor:
    """`x / tensor_scale` in `format`, which is a Format or a name. docs/formats.md describes the bytes.

    `tensor_scale` is a number, or one for each head, which is axis -3. `out` is filled and returned. It must have the
    result's format and shape, and its own tensor_scale applies.
    """
    format, values = get(format), view_of("x", x)
    factor, head_scales = head_scales_for(tensor_scale, values.shape, values)
    machine, given, overlaps = select_backend(backend, values), None, None
    if out is not None:
        if not isinstance(out, QTensor):
            raise ArgumentTypeError(f"out is a {type(out).__name__}; it must be a QTensor")
        given = out.packed("out")
        overlaps = values.overlaps(given.views)
    processors, scales = machine.processors, given.head_scales if given else head_scales
    out_form = (given.whole_form, overlaps) if given else scales and scales.strides
    shape = format._text, values.whole_form(), machine, processors, out_form
    loaded, layout, parts = _encoder(shape, values, format, scales, given, overlaps, machine, processors)
    if out is None or given is None:
        views = {name: values.empty(*sizes) for name, sizes in parts.items()}
        given = Packed(layout, values.shape, views, factor, values.dtype, head_scales)
        out = QTensor._of(given)
    else:
        if tensor_scale is not None and not _has_tensor_scale(given, factor, head_scales):
            raise ArgumentError(
                f"tensor_scale is {factor or tensor_scale} but out's is {out.tensor_scale}; give out's QTensor the one "
                "you want"
            )
        check_destination("out", out, given)
    loaded.bind([values, *given.operands], (given.factor,), values).run()
    return out


def dequantize(tensor: QTensor, dtype: Any = None, out: Any = None, backend: str | None = None) -> Any:
    """The values that `tensor` stands for, computed in float32 and rounded once to `dtype`, by default its own."""
    if not isinstance(tensor, QTensor):
        raise ArgumentTypeError(f"tensor is a {type(tensor).__name__}; it must be a QTensor")
    packed = tensor.packed("tensor")
    dtype = packed.dtype if dtype is None else float_dtype("dtype", dtype)
    like, machine = packed.codes, select_backend(backend, packed.codes)
    values = like.empty(packed.shape, dtype) if out is None else check_out(out, packed.shape, dtype, like)
    overlaps, processors = None if out is None else values.overlaps(packed.views), machine.processors
    shape = packed.whole_form, values.whole_form(), overlaps, machine, processors
    loaded = _decoder(shape, packed, values, overlaps, machine, processors)
    loaded.bind([values, *packed.operands], (packed.factor,), like).run()
    return values.array


@by_shape
def _encoder(
    values: View,
    format: Format,
    head_scales: View | None,
    out: Packed | None,
    overlaps: bool | None,
    backend: Backend,
    processors: int,
) -> tuple[LoadedPlan, RowLayout, dict[str, tuple[tuple[int, ...], str]]]:
    """Also returns the result's layout, and the shape and dtype of each of its parts."""
    if values.dtype not in FLOATS:
        raise ArgumentTypeError(f"x has dtype {values.dtype}; it must be float16, bfloat16 or float32")
    if len(values.shape) < 1 + format.spans_tokens:
        raise ArgumentError(f"x has shape {values.shape}, which is too few axes for {format.name}")
    layout = row_layout(format, values.shape[-1], values.dtype)
    parts = layout.parts(values.shape[:-1])
    if out is None:
        views = {name: _dense(values, *sizes) for name, sizes in parts.items()}
    else:
        _check_packed_out(out, layout, values)
        views = out.parts
    operands = Operands(backend, processors)
    return _converter(layout, {"values": values, **views}, views, head_scales, overlaps, operands), layout, parts


@by_shape
def _decoder(packed: Packed, values: View, overlaps: bool | None, backend: Backend, processors: int) -> LoadedPlan:
    views = {"values": values, **packed.parts}
    return _converter(packed.layout, views, ("values",), packed.head_scales, overlaps, Operands(backend, processors))


def _converter(
    layout: RowLayout,
    views: dict[str, View],
    written: Collection[str],
    head_scales: View | None,
    overlaps: bool | None,
    operands: Operands,
) -> LoadedPlan:
    """`overlaps` says whether the arrays that are written may share memory with the others; None if they are new."""
    copied = {field for field, view in views.items() if not operands.has_usable_rows(view)}
    copied.update(written if overlaps else ())
    factors = [along_heads(head_scales, len(views["values"].shape))] if head_scales else []

    def folded() -> Folded | None:
        seen = [_dense(view, view.shape, view.dtype) if field in copied else view for field, view in views.items()]
        return fold(layout, [(view.shape, view.strides, view.dtype) for view in (*seen, *factors)])

    if not (axes := folded()):
        copied.update(field for field, view in views.items() if not view.is_dense)
        axes = folded()
    assert axes
    for (field, view), strides in zip(views.items(), axes.strides[: len(views)], strict=True):
        if field not in written:
            operands.rows(field, view, strides, must_copy=field in copied)
        elif overlaps is None:
            operands.result(field, len(view.shape), view.dtype, strides)
        else:
            operands.output(field, view, strides, must_copy=field in copied)
    if head_scales:
        operands.elements("head_scales", head_scales, axes.strides[-1], "float32")
    values, plan = views["values"], Plan(())
    if 0 not in values.shape:
        plan = plan_conversion(layout, values.dtype, operands.backend.target, "codes" in written, axes.shape)
    return LoadedPlan(plan, operands, ("tensor_scale",), {})


def _dense(like: View, shape: tuple[int, ...], dtype: str) -> View:
    """How an array will lie that is yet to be allocated."""
    return View(None, like.library, 0, shape, dense_strides(shape, dtype), dtype, like.device)


def _check_packed_out(packed: Packed, layout: RowLayout, values: View) -> None:
    format = layout.format
    if packed.layout.format != format:
        raise ArgumentError(f"out has the format {packed.layout.format.name}; the result has the format {format.name}")
    if packed.shape != values.shape:
        raise ArgumentError(f"out has shape {packed.shape}; the result has shape {values.shape}")
    if packed.codes.device != values.device:
        raise ArgumentError(f"out is on {packed.codes.place} but x is on {values.place}")
    if format.scale == "input" and packed.layout.scale_type != values.dtype:
        raise ArgumentTypeError(f"out.scales has dtype {packed.layout.scale_type}; it must have x's, {values.dtype}")


def _has_tensor_scale(packed: Packed, factor: float | None, head_scales: View | None) -> bool:
    own = packed.head_scales
    if own is None and head_scales is None:
        return factor == packed.factor
    if own and head_scales and (own.address, own.strides) == (head_scales.address, head_scales.strides):
        return True  # A GPU's values are not read back for this.
    return bool((factors_on_host(factor, head_scales) == factors_on_host(packed.tensor_scale, own)).all())
