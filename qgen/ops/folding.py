"""Arrays of any rank, as the three leading axes and the rows that the quantizing kernels take."""

from typing import NamedTuple

from qgen.arrays.view import View
from qgen.codegen.conversion import has_channel_blocks
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.layout import RowLayout

# These are the shape, strides and dtype of the values, then of each part, then of any scales of the heads.
Geometry = list[tuple[tuple[int, ...], tuple[int, ...], str]]


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # Each array has one.


class Folded(NamedTuple):
    shape: tuple[int, ...]  # The values are [request, head, token, channel].
    strides: list[tuple[int, ...]]  # Each array has these along the three leading axes.


def along_heads(head_scales: View, rank: int) -> View:
    """They broadcast against values of that rank. Their rows are empty, so a row can join those of the same head."""
    before = rank - 3
    return head_scales.reshaped((*[1] * before, *head_scales.shape, 1, 0), (*[0] * before, *head_scales.strides, 0, 0))


def fold(layout: RowLayout, arrays: Geometry) -> Folded | None:
    """None if more than three axes remain, which is never so of dense arrays. All arrays must have dense rows."""
    *leading, width = arrays[0][0]
    axes = [_Axis(size, tuple(strides[at] for _, strides, _ in arrays)) for at, size in enumerate(leading)]
    pinned = [axes.pop()] if layout.token_unit > 1 else []
    axes = _merged([axis for axis in axes if axis.size > 1])

    joined = 1
    whole_blocks = width % layout.channel_block == 0 if has_channel_blocks(layout) else not pinned
    can_join = whole_blocks and not layout.format.rotate
    if axes and can_join and axes[-1].strides == tuple(shape[-1] * ITEMSIZE[dtype] for shape, _, dtype in arrays):
        joined = axes.pop().size

    if len(axes) + len(pinned) > 3:
        return None
    axes = [_Axis(1, (0,) * len(arrays))] * (3 - len(axes) - len(pinned)) + axes + pinned

    shape = (*(axis.size for axis in axes), width * joined)
    return Folded(shape, [tuple(axis.strides[at] for axis in axes) for at in range(len(arrays))])


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Neighbours that every array steps through as one axis become one."""
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged
