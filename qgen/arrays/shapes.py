"""A call's shape is a tuple of all that its checks and its plan may depend on. Those are worked out once for each."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_remembered: list[Any] = []


def by_shape(work_out: Callable[[*_Arguments], _Result]) -> Callable[[Hashable, *_Arguments], _Result]:
    """`work_out`, with the shape of its arguments before them. The result must hold on to none of the call's arrays."""
    slot_of: Callable[[Hashable], list[_Result]] = lru_cache(maxsize=1024)(lambda shape: [])
    _remembered.append(slot_of)

    def remembering(shape: Hashable, *arguments: *_Arguments) -> _Result:
        slot = slot_of(shape)
        if not slot:
            slot.append(work_out(*arguments))
        return slot[0]

    return remembering


def forget_shapes() -> None:
    for slot_of in _remembered:
        slot_of.cache_clear()


def bound(keys: int) -> int:
    """A shape has the next power of two in place of a length, so that a growing cache seldom needs a new plan."""
    return keys and 1 << (keys - 1).bit_length()
