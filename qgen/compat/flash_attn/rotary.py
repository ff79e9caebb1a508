"""Rotary position embedding."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.compat.flash_attn.tensors import Arrays
from qgen.errors import ArgumentError
from qgen.ir import validate
from qgen.ir.dtypes import float_dtype


class Rotary:
    """Turns the first rotary_dim channels in pairs: neighbours if interleaved, and otherwise one from each half."""

    def __init__(self, arrays: Arrays, cos: Any, sin: Any, interleaved: Any) -> None:
        if cos is None or sin is None:
            raise ArgumentError("rotary_cos and rotary_sin come together")
        tables = {name: view_of(name, each, arrays.like) for name, each in (("rotary_cos", cos), ("rotary_sin", sin))}
        (shape, sin_shape), width = (table.shape for table in tables.values()), arrays.like.shape[-1]
        if len(shape) != 2 or shape != sin_shape or not shape[0] or 2 * shape[1] > width:
            raise ArgumentError(
                f"rotary_cos has shape {shape} and rotary_sin {sin_shape}; both must be [positions, rotary_dim / 2], "
                f"with a rotary_dim of at most {width}"
            )
        for name, table in tables.items():
            float_dtype(f"{name}'s dtype", table.dtype)
        self._arrays, self._tables = arrays, [arrays.take(name, table) for name, table in tables.items()]
        self.positions, pairs = shape
        is_interleaved, self._dim = validate.flag("rotary_interleaved", interleaved), 2 * pairs
        self._first = slice(0, self._dim, 2) if is_interleaved else slice(0, pairs)
        self._second = slice(1, self._dim, 2) if is_interleaved else slice(pairs, self._dim)

    def __call__(self, argument: str, x: View, positions: Any) -> Any:
        """A turned copy of x [B, L, H, D], computed in float32. `positions` is [B, L] or [B, 1]."""
        arrays, rows = self._arrays, positions.clip(0, self.positions - 1)
        cos, sin = (arrays.cast(table[rows], "float32")[:, :, None] for table in self._tables)
        values, out = arrays.take(argument, x), arrays.like.empty(x.shape, x.dtype).array
        first, second = (arrays.cast(values[..., half], "float32") for half in (self._first, self._second))
        out[..., self._first] = first * cos - second * sin
        out[..., self._second] = first * sin + second * cos
        out[..., self._dim :] = values[..., self._dim :]
        return out
