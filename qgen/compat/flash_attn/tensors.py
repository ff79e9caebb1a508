"""flash-attn's tensors as qgen's, and the little arithmetic that is left to q's own library."""

from typing import Any

import numpy as np

from qgen.arrays.libraries import TORCH_LIBRARY, module_of, view_of, view_of_values
from qgen.arrays.qtensor import QTensor, packed_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError


def keys_and_values(suffix: str, k: Any, v: Any, q: View, *axes: str) -> tuple[Any, Any]:
    """Checks `k` and `v` in the caller's layout, by the caller's names, which end in `suffix`."""
    views = _by_head(f"k{suffix}", k, q, *axes), _by_head(f"v{suffix}", v, q, *axes)
    if views[0].shape[:3] != views[1].shape[:3]:
        raise ArgumentError(f"k{suffix} and v{suffix} must agree on all axes but the last")
    if views[0].shape[3] != q.shape[-1]:
        raise ArgumentError(f"k{suffix} has head size {views[0].shape[3]} but q has {q.shape[-1]}; they must be equal")
    return views


def _by_head(argument: str, tensor: Any, like: View, *axes: str) -> Any:
    """An array or a QTensor [..., tokens, heads, head_dim] as a view [pages, heads, tokens, head_dim]."""
    packed = packed_of(argument, tensor, like)
    if len(packed.shape) != len(axes):
        raise ArgumentError(f"{argument} has shape {packed.shape}; it must be [{', '.join(axes)}]")
    if not isinstance(tensor, QTensor):
        array = packed.codes.array
        return packed.codes.library.permute(array if len(axes) == 4 else array[None], (0, 2, 1, 3))
    if tensor.format.spans_tokens:
        raise ArgumentError(
            f"{argument} has the format {tensor.format.name}, whose blocks span tokens; in flash-attn's layout they "
            "would span heads, so use a per-token format"
        )
    if packed.head_scales is not None and packed.head_scales.shape != (1,):
        raise ArgumentError(f"{argument}.tensor_scale is an array; in flash-attn's layout it must be one number")
    return (tensor if len(axes) == 4 else tensor[None]).transpose(0, 2, 1, 3)


class Arrays:
    """Makes arrays of q's library on q's device. `xp` is that library's module."""

    def __init__(self, like: View) -> None:
        self.like = like
        self.xp = module_of(like)

    def arange(self, count: int) -> Any:
        if self.like.library is TORCH_LIBRARY:
            return self.xp.arange(count, out=self.like.empty((count,), "int64").array)
        return self.xp.arange(count, dtype="int64")

    def full(self, shape: tuple[int, ...], value: int) -> Any:
        array = self.like.empty(shape, "int64").array
        array[...] = value
        return array

    def cast(self, array: Any, dtype: str) -> Any:
        wanted = self.like.library.dtype(dtype)
        return array.to(wanted) if self.like.library is TORCH_LIBRARY else array.astype(wanted, copy=False)

    def take(self, argument: str, view: View) -> Any:
        """The array itself if it is of q's library and device, and otherwise a copy from the host."""
        like = self.like
        if view.library is like.library and view.device == like.device:
            return view.array
        if view.device is None:
            return like.library.upload(view.numpy(), like)
        if view.device != like.device:
            raise ArgumentError(f"{argument} is on {view.place} but q is on {like.place}")
        raise ArgumentTypeError(f"{argument} and q are arrays of two libraries; on a GPU they must be of one")

    def indices(self, argument: str, given: Any, *shape: int | str) -> "Indices":
        """An axis of `shape` that has a name may have any size."""
        view = view_of_values(argument, given, self.like)
        if view.dtype not in ("int32", "int64"):
            raise ArgumentTypeError(f"{argument} has dtype {view.dtype}; it must be int32 or int64")
        sizes = zip(view.shape, shape, strict=False)
        if len(view.shape) != len(shape) or any(isinstance(want, int) and size != want for size, want in sizes):
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{', '.join(map(str, shape))}]")
        return Indices(argument, self.take(argument, view), view.numpy() if view.device is None else None)

    def on_host(self, array: Any) -> np.ndarray[Any, Any] | None:
        return view_of("the array", array).numpy() if self.like.device is None else None


class Indices:
    """An index array beside q. `host` has its values, unless they were given on a GPU."""

    def __init__(self, argument: str, array: Any, host: np.ndarray[Any, Any] | None) -> None:
        self.argument, self.array, self.host = argument, array, host

    def check(self, most: Any, reason: str, used: Any = True) -> None:
        """On the host, the entries that are `used` must be from 0 to `most`. Both of those broadcast."""
        if self.host is not None and (is_bad := ((self.host < 0) | (self.host > most)) & used).any():
            at = np.argwhere(is_bad)[0].tolist()
            limit = np.broadcast_to(most, is_bad.shape)[*at]
            raise ArgumentError(f"{self.argument}{at} is {self.host[*at]}; it must be from 0 to {limit}, {reason}")


def check_block_table(table: Indices, starts: Any, ends: Any, pages: int, page_size: int) -> None:
    """Each request's keys start and end there, unless a GPU hides that. Entries for other keys may hold anything."""
    if starts is not None and ends is not None:
        first_keys = np.arange(table.array.shape[1]) * page_size
        used = (first_keys + page_size > np.reshape(starts, (-1, 1))) & (first_keys < ends[:, None])
        table.check(pages - 1, f"as there are {pages} pages", used)
