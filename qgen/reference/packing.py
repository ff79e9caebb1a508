"""Codes to bytes and back, one bit at a time."""

from typing import Any

import numpy as np

from qgen.ir.layout import RowLayout

Array = np.ndarray[Any, Any]


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).view(np.uint8)


def _split(array: Array, groups: int, size: int) -> Array:
    return array.reshape(*array.shape[:-1], groups, size)


def _join(array: Array) -> Array:
    return array.reshape(*array.shape[:-2], array.shape[-2] * array.shape[-1])


def _to_stream(codes: Array, bits: int) -> Array:
    return np.packbits(_join(np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")), -1, "little")


def _from_stream(stream: Array, bits: int) -> Array:
    spread = _split(np.unpackbits(stream, axis=-1, bitorder="little"), stream.shape[-1] * 8 // bits, bits)
    return np.asarray(sum(spread[..., bit] << bit for bit in range(bits)), np.uint8)


def _record_order(layout: RowLayout) -> Array:
    """The element at each place of a record's bit stream."""
    elements = np.arange(layout.channel_block)
    return elements.reshape(2, -1).T.ravel() if layout.bits == 4 else elements


def pack(layout: RowLayout, codes: Array, qparams: list[Array]) -> list[Array]:
    """The arrays that store `codes`, with `qparams`: the scales and biases, already in their stored type."""
    if layout.format.layout == "stream":
        return [np.ascontiguousarray(_to_stream(codes, layout.bits)).view(layout.code_dtype), *qparams]
    blocks = _split(codes, layout.scales_per_row, layout.channel_block)[..., _record_order(layout)]
    fields = [*(as_bytes(qparam[..., None]) for qparam in qparams), _to_stream(blocks, layout.bits)]
    return [np.ascontiguousarray(_join(np.concatenate(fields, axis=-1)))]


def unpack(layout: RowLayout, arrays: list[Array]) -> tuple[Array, list[Array]]:
    """The inverse of `pack`."""
    if layout.format.layout == "stream":
        return _from_stream(as_bytes(arrays[0]), layout.bits), arrays[1:]
    records = _split(as_bytes(arrays[0]), layout.scales_per_row, layout.record_bytes)
    header = np.ascontiguousarray(records[..., : layout.header_bytes]).view(np.float16)
    blocks = _from_stream(records[..., layout.header_bytes :], layout.bits)[..., np.argsort(_record_order(layout))]
    return _join(blocks), list(np.moveaxis(header, -1, 0))
