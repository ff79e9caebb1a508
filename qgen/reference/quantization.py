"""Quantizing and dequantizing, with one IEEE float32 operation for each that a format writes."""

from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import QTensor
from qgen.arrays.tensor_scale import factors_on_host, head_scales_for
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, row_layout
from qgen.ir.dtypes import FLOAT8, LARGEST, NUMPY, float_dtype
from qgen.ir.encoder import call_encoder, round_to
from qgen.ir.format import Format
from qgen.ir.layout import RowLayout
from qgen.reference import elements, packing, rotation
from qgen.reference.operands import KernelArray

Array = np.ndarray[Any, Any]


def host_array(argument: str, view: View) -> Array:
    if view.device is not None:
        raise ArgumentError(f"{argument} is on {view.place}; the reference takes host arrays")
    return view.numpy()


@np.errstate(all="ignore")
def quantize(x: Any, format: str | Format, tensor_scale: Any = None) -> QTensor:
    """As `qgen.quantize`. float64 input is taken as float32."""
    view, format = view_of("x", x), get(format)
    dtype = "float32" if view.dtype == "float64" else float_dtype("x's dtype", view.dtype)
    if len(view.shape) < 1 + format.spans_tokens:
        raise ArgumentError(f"x has shape {view.shape}, which is too few axes for {format.name}")
    layout = row_layout(format, view.shape[-1], dtype)
    values = host_array("x", view).astype(np.float32)
    if tensor_scale is not None:
        factors = factors_on_host(*head_scales_for(tensor_scale, view.shape, view))
        values = elements.saturate(values / factors, values, LARGEST["float32"])

    if format.is_plain:
        finite = elements.saturate(values, values, LARGEST[layout.code_dtype])
        arrays = [finite.astype(NUMPY[layout.code_dtype], order="C")]
    elif format.center:
        arrays = _encode_centred(layout, values, dtype)
    else:
        unrounded, *qparams = _encode_blocks(layout, rotation.rotate(values) if format.rotate else values, dtype)
        arrays = packing.pack(layout, elements.nearest_codes(format, unrounded), [_store(layout, s) for s in qparams])
    parts = dict(zip(("codes", "scales", "biases"), arrays, strict=False))
    return QTensor(format, **parts, tensor_scale=tensor_scale, dtype=dtype)


class _Blocks(KernelArray):
    """Reduces as kernels do. NumPy's own order of sums, and whether its max is -0 or +0, depend on the CPU."""

    def max(self, *args: Any, **options: Any) -> Any:
        options.pop("out", None)
        magnitude = np.abs(np.asarray(self).max(*args, **options))
        return np.where(np.signbit(np.asarray(self)).all(*args, **options), -magnitude, magnitude).view(_Blocks)

    def min(self, *args: Any, **options: Any) -> Any:
        return -(-self).max(*args, **options)

    def sum(self, *args: Any, **options: Any) -> Any:
        """Neighbours are added in pairs, then those sums, and so on. A missing neighbour counts as 0."""
        terms = np.asarray(self, np.float32)
        while terms.shape[-1] > 1:
            terms = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, terms.shape[-1] % 2)])
            terms = terms[..., ::2] + terms[..., 1::2]
        return (terms + np.float32(0)).view(_Blocks)

    def mean(self, *args: Any, **options: Any) -> Any:
        return self.sum() / np.float32(self.shape[-1])


def _encode_blocks(layout: RowLayout, values: Array, dtype: str) -> list[Array]:
    """Calls the encoder on the whole blocks, then on the short last one."""
    along_tokens = layout.format.axis == "token"
    block = layout.token_block if along_tokens else layout.channel_block
    values = values.swapaxes(-1, -2) if along_tokens else values
    *leading, length = values.shape
    whole = length // block
    batches = [values[..., : whole * block].reshape(*leading, whole, block)]
    if length % block:
        batches.append(values[..., None, whole * block :])

    encoded = []
    for blocks in batches:
        results = call_encoder(layout.format.encode, blocks.view(_Blocks), dtype)
        sizes = [blocks.shape[-1], 1, 1]
        encoded.append([
            np.broadcast_to(result, (*blocks.shape[:-1], size)).reshape(*leading, blocks.shape[-2] * size)
            for result, size in zip(results, sizes, strict=False)
        ])  # fmt: skip
    joined = [np.concatenate(results, axis=-1).astype(np.float32) for results in zip(*encoded, strict=True)]
    return [result.swapaxes(-1, -2) if along_tokens else result for result in joined]


def _encode_centred(layout: RowLayout, values: Array, dtype: str) -> list[Array]:
    means, steps = rotation.block_means(layout, values)
    centred = rotation.rotate(values) - rotation.per_token(layout, means * steps, values.shape[-2])
    unrounded, scales = _encode_blocks(layout, centred, dtype)
    scales, units = rotation.relative_scales(layout, scales)
    biases = np.concatenate([packing.as_bytes(field) for field in (means, steps, units)], axis=-1).view(np.int32)
    return packing.pack(layout, elements.nearest_codes(layout.format, unrounded), [scales, biases])


def _centred_qparams(layout: RowLayout, scales: Array, biases: Array) -> list[Array]:
    """Each token's scale, and each value's mean."""
    rows = rotation.per_token(layout, packing.as_bytes(biases), scales.shape[-2])
    steps, units = np.split(np.ascontiguousarray(rows[..., layout.width :]).view(np.float32), 2, axis=-1)
    j = scales.astype(np.float32)
    return [j * np.abs(j) * units, rows[..., : layout.width].view(np.int8) * steps]


def _store(layout: RowLayout, qparam: Array) -> Array:
    assert layout.scale_type is not None
    rounded = round_to(qparam, layout.scale_type)
    stored: Array = rounded.astype(NUMPY[FLOAT8.get(layout.scale_type, layout.scale_type)], order="C")
    return stored.view(np.uint8) if layout.scale_type in FLOAT8 else stored


def dequantize(tensor: QTensor, dtype: Any = None) -> Array:
    """As `qgen.dequantize`. `dtype` may also be float64, which holds the float32 values."""
    if not isinstance(tensor, QTensor):
        raise ArgumentTypeError(f"tensor is a {type(tensor).__name__}; it must be a QTensor")
    packed = tensor.packed("tensor")
    if dtype is not None and dtype in ("float64", np.float64, float):
        return decode("tensor", packed, "float32").astype(np.float64)
    return decode("tensor", packed, packed.dtype if dtype is None else float_dtype("dtype", dtype))


@np.errstate(all="ignore")
def decode(argument: str, packed: Packed, dtype: str) -> Array:
    layout, format = packed.layout, packed.layout.format
    arrays = [host_array(argument, part) for part in packed.parts.values()]
    factor = factors_on_host(packed.tensor_scale, packed.head_scales)
    qparams: list[Array] = []
    if format.is_plain:
        element = arrays[0].astype(np.float32)
    else:
        codes, qparams = packing.unpack(layout, arrays)
        qparams = _centred_qparams(layout, *qparams) if format.center else qparams
        element = elements.values_by_code(format.element)[codes] - np.float32(format.zero)

    def per_value(qparam: Array) -> Array:
        qparam = qparam.view(NUMPY[FLOAT8[layout.scale_type]]) if layout.scale_type in FLOAT8 else qparam
        qparam = np.clip(qparam.astype(np.float32) * factor, -LARGEST["float32"], LARGEST["float32"])
        if format.axis == "token":
            return np.asarray(qparam.repeat(layout.token_block, axis=-2)[..., : packed.shape[-2], :])
        return np.asarray(
            qparam if format.block == "row" else qparam.repeat(format.block, axis=-1)[..., : layout.width]
        )

    value = element * (per_value(qparams[0]) if qparams else factor) * np.float32(format.gain)
    if len(qparams) > 1:
        value = value + per_value(qparams[1])
    if format.rotate:
        value = rotation.rotate_back(elements.saturate(value, element, LARGEST["float32"]))
        element = value
    return elements.saturate(value, element, LARGEST[dtype]).astype(NUMPY[dtype])
