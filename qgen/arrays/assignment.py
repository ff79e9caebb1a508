"""`tensor[index] = other`: moves packed rows. Every check and every temporary comes before the first write."""

from typing import Any

import numpy as np

from qgen.arrays.indexing import Index
from qgen.arrays.libraries import as_integers, module_of, selected_device
from qgen.arrays.outputs import check_writable
from qgen.arrays.packed import Packed
from qgen.arrays.tensor_scale import factors_on_host
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE


def assign(index: Index, source: Packed) -> None:
    target, rows = index.packed, index.rows_on_host()
    leading = index.select(np.zeros((), bool), rows).shape
    _check_kinds(target, source)
    _check_shape(source.shape, (*leading, len(index.channels)))
    _check_tensor_scales(index, rows, source)
    _check_memory(target, source)
    if 0 in leading or not index.channels:
        return

    first, second = index.steps(rows)
    second, last_rows = _without_repeats(second)
    must_copy = any(part.overlaps(target.views) for part in source.views)
    with selected_device(target.codes):
        moves = []
        for name, part in target.parts.items():
            values = _as_words_of(part, source.parts[name], must_copy)
            values = values[(0,) * (values.ndim - len(leading) - 1)]  # Leading axes of 1 are dropped, as in NumPy.
            if last_rows:
                tail = values.shape[-2:] if target.layout.token_unit > 1 else values.shape[-1:]
                whole = (*leading[: len(leading) + 1 - len(tail)], *tail)
                xp = np if part.device is None else module_of(part)
                values = xp.broadcast_to(values, whole)[_beside(part, last_rows)]
            moves.append((_words(part)[first], _beside(part, index.key(name, second)), values))
        for words, key, values in moves:
            words[key] = values


def _check_kinds(target: Packed, source: Packed) -> None:
    ours, theirs = target.layout, source.layout
    if theirs.format != ours.format:
        raise ArgumentError(
            f"the value has the format {theirs.format.name} but the QTensor has {ours.format.name}; assignment only "
            "moves packed rows, so quantize the value first"
        )
    if theirs.scale_type != ours.scale_type:
        raise ArgumentTypeError(f"the value's scales are {theirs.scale_type} but the QTensor's are {ours.scale_type}")
    if source.codes.device != target.codes.device:
        raise ArgumentError(f"the value is on {source.codes.place} but the QTensor is on {target.codes.place}")


def _check_shape(given: tuple[int, ...], selected: tuple[int, ...]) -> None:
    padded = (1,) * (len(given) - len(selected)) + selected
    if given[-1:] != selected[-1:] or any(n not in (1, m) for n, m in zip(given[::-1], padded[::-1], strict=False)):
        raise ArgumentError(
            f"the value has shape {given} but the index selects {selected}; the last axes must be equal, and the "
            "others must broadcast"
        )


def _check_tensor_scales(index: Index, rows: list[Any], source: Packed) -> None:
    ours, theirs = (factors_on_host(each.tensor_scale, each.head_scales) for each in (index.packed, source))
    by_row = index.select(ours[..., 0], rows) if ours.ndim else ours
    if (by_row != (theirs[..., 0] if theirs.ndim else theirs)).any():
        raise ArgumentError(
            f"the value has a tensor_scale of {theirs.squeeze()} but the QTensor has {ours.squeeze()}; each row must "
            "keep its factor, or its values would change"
        )


def _check_memory(target: Packed, source: Packed) -> None:
    for name, part in target.parts.items():
        check_writable(f"the QTensor's {name}", part)
        if part.device is None:
            continue
        if source.parts[name].library is not part.library or part.library is not target.codes.library:
            raise ArgumentTypeError("on a GPU, the arrays of the value and of the QTensor must be of one library")
        if not (part.is_aligned() and source.parts[name].is_aligned()):
            raise ArgumentError(f"{name} is misaligned: on a GPU, each element must lie at a multiple of its size")
    if target.has_aliased_parts:
        raise ArgumentError("the QTensor's codes, scales and biases share memory")


def _without_repeats(rows: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """`rows` with each place once, and the index that picks the last value for each; () if no place is repeated.

    Otherwise a GPU could take a row's codes from one value and its scales from another.
    """
    if not any(isinstance(index, np.ndarray) for index in rows):
        return rows, ()
    at = [position for position, index in enumerate(rows) if isinstance(index, np.ndarray | int)]
    arrays = np.broadcast_arrays(*(rows[position] for position in at))
    places = np.stack([array.ravel() for array in arrays], axis=-1)
    last = len(places) - 1 - np.unique(places[::-1], axis=0, return_index=True)[1]
    if len(last) == len(places):
        return rows, ()
    distinct = dict(zip(at, places[last].T, strict=True))
    before = at[0] if at[-1] - at[0] < len(at) else 0  # Index arrays that lie apart put their axes first.
    picked = (*[slice(None)] * before, *np.unravel_index(last, arrays[0].shape))
    return [distinct.get(position, index) for position, index in enumerate(rows)], picked


def _words(part: View) -> Any:
    """An array of integers. On the host it is NumPy's, so that libraries can be mixed."""
    return part.numpy().view(f"i{ITEMSIZE[part.dtype]}") if part.device is None else as_integers(part)


def _as_words_of(target: View, source: View, must_copy: bool) -> Any:
    """The source's rows in words of the target's size. Codes may be bytes in one and wider words in the other."""
    words = _words(source)
    if must_copy or ITEMSIZE[source.dtype] != ITEMSIZE[target.dtype]:
        dense = _words(source.empty(source.shape, source.dtype))
        dense[...] = words
        words = dense.view(_words(target).dtype)
    return words


def _beside(part: View, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """`key` with its arrays on `part`'s device."""
    if part.device is None:
        return key
    return tuple(part.library.upload(each.copy(), part) if isinstance(each, np.ndarray) else each for each in key)
