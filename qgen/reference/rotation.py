"""The rotation and the centring of rotated formats, in the order of operations that docs/formats.md specifies."""

from typing import Any

import numpy as np

from qgen.ir.layout import RowLayout
from qgen.reference.elements import saturate

Array = np.ndarray[Any, Any]
_LIMIT = np.float32(2.0**112)  # No sum of a row or of a block's tokens can then overflow.


def _bounded(x: Array) -> Array:
    return saturate(x, x, _LIMIT)


def _signs(width: int) -> Array:
    """The Rudin-Shapiro sequence, which spreads even a constant row over all channels."""
    channels = np.arange(width)
    return np.where(np.bitwise_count(channels & channels >> 1) % 2, np.float32(-1), np.float32(1))


def _hadamard(x: Array) -> Array:
    width = x.shape[-1]
    size, distance = width & -width, 1
    x = _bounded(x) * np.float32(max(size, 1) ** -0.5)
    while distance < size:
        a, b = np.moveaxis(x.reshape(*x.shape[:-1], width // (2 * distance), 2, distance), -2, 0)
        x, distance = np.stack([a + b, a - b], axis=-2).reshape(x.shape), 2 * distance
    if size == width:
        return x
    runs = np.split(x, width // size, axis=-1)
    excess = sum(runs[1:], runs[0]) * np.float32(2 / len(runs))
    return np.concatenate([run - excess for run in runs], axis=-1)


def rotate(x: Array) -> Array:
    return _hadamard(x * _signs(x.shape[-1]))


def rotate_back(y: Array) -> Array:
    return np.asarray(_hadamard(y) * _signs(y.shape[-1]))


def _blocks(layout: RowLayout, rows: Array) -> list[Array]:
    return [rows[..., first : first + layout.mean_block, :] for first in range(0, rows.shape[-2], layout.mean_block)]


def per_token(layout: RowLayout, by_block: Array, tokens: int) -> Array:
    return by_block.repeat(layout.mean_block, axis=-2)[..., :tokens, :]


def _in_127ths(x: Array) -> Array:
    return np.clip(np.rint(np.where(np.isnan(x), np.float32(0), x)), -127, 127).astype(np.int8)


def block_means(layout: RowLayout, x: Array) -> tuple[Array, Array]:
    """Each block's rotated mean, as int8 codes and a float32 step."""
    means = np.zeros((*x.shape[:-2], -(-x.shape[-2] // layout.mean_block), x.shape[-1]), np.float32)
    for number, block in enumerate(_blocks(layout, _bounded(x))):
        for token in range(block.shape[-2]):
            means[..., number, :] += block[..., token, :]
        means[..., number, :] /= np.float32(block.shape[-2])
    means = rotate(means)
    step = np.abs(means).max(axis=-1, keepdims=True, initial=0) / np.float32(127)
    return _in_127ths(means / step), step


def relative_scales(layout: RowLayout, scales: Array) -> tuple[Array, Array]:
    """Each token's int8 j, and each block's float32 unit, such that a scale is about j * |j| * unit."""
    scales = _bounded(scales)
    maxima = [np.abs(block).max(axis=-2, keepdims=True) for block in _blocks(layout, scales)]
    amax = np.concatenate(maxima or [scales], axis=-2)
    roots = np.sqrt(np.abs(scales) / per_token(layout, amax, scales.shape[-2])) * np.float32(127)
    return _in_127ths(np.copysign(roots, scales)), amax / np.float32(127**2)
