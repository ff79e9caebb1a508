"""The quickest ways to do a few things with NumPy on the small arrays of a batch."""

from collections.abc import Iterator

import numpy as np

from qgen.sim.syntax import Array


def largest(values: Array) -> int:
    return int(values[values.argmax()])


def smallest(values: Array) -> int:
    return int(values[values.argmin()])


def distinct(keys: Array) -> Array:
    keys = np.sort(keys)
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def grouped(keys: Array, values: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, with the values that have it."""
    for key in distinct(keys).tolist():
        yield key, values[keys == key]


def take_rows(table: Array, rows: Array, width: int) -> Array:
    return table.take(rows) if width == 1 else table.reshape(-1, width).take(rows, axis=0).ravel()


def put_rows(table: Array, rows: Array, width: int, values: Array) -> None:
    if width == 1:
        table[rows] = values
    else:
        row = np.dtype((np.void, width * table.itemsize))
        table.view(row).put(rows, values.view(row))
