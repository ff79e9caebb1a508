"""Decides how much memory a cache holds, and moves its tokens when that changes.

Pages lie in chunks, and growing adds a chunk, so nothing is copied and the library's pool is left no holes. A page is
free if no table names it. Nothing here writes to memory that the old state uses.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qgen.arrays.view import View
from qgen.errors import CacheFullError
from qgen.kvcache.place import Place, part
from qgen.kvcache.request import PAGE, Request
from qgen.kvcache.state import State, control_bytes

Addresses = np.ndarray[Any, np.dtype[np.int64]]


def addresses_in(chunks: Sequence[View]) -> Addresses:
    return _joined([chunk.address + chunk.strides[0] * np.arange(chunk.shape[0]) for chunk in chunks])


def addresses_of(requests: Sequence[Request]) -> Addresses:
    return _joined([request.table["address"] for request in requests])


def _joined(arrays: list[Addresses]) -> Addresses:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def runs_of(chunks: Sequence[View], addresses: Addresses) -> Iterator[tuple[int, View]]:
    """Each run of those pages that lie side by side, as [page, KV head, byte], and the number of its first."""
    if not len(addresses):
        return
    chunks = sorted(chunks, key=lambda chunk: chunk.address)
    owners = np.searchsorted([chunk.address for chunk in chunks], addresses, "right") - 1
    breaks = np.flatnonzero((np.diff(addresses) != chunks[0].strides[0]) | (np.diff(owners) != 0)) + 1
    for begin, end in itertools.pairwise([0, *breaks.tolist(), len(addresses)]):
        chunk = chunks[owners[begin]]
        yield begin, part(chunk, int(addresses[begin]) - chunk.address, (end - begin, *chunk.shape[1:]))


def gather(place: Place, chunks: Sequence[View], addresses: Addresses, to: View) -> None:
    """Copies those pages to the first of `to`, which may lie on the host."""
    for number, run in runs_of(chunks, addresses):
        place.copy(part(to, number * run.strides[0], run.shape), run)


class Allocator:
    """Builds the state that has `requests`, each with room for its limit, in the memory of `old` and what it adds."""

    def __init__(self, old: State, requests: Sequence[Request], max_bytes: int | None) -> None:
        self.old, self.requests, self.max_bytes = old, list(requests), max_bytes
        self.geometry, self.chunks, self.control = old.geometry, list(old.chunks), old.control

    def _pages_in_use(self) -> int:
        if any(each.shared_end for each in self.requests):
            return len(np.unique(addresses_of(self.requests)))
        return sum(len(each.table) for each in self.requests)

    def _check_bound(self, more: int) -> None:
        """Free pages do not count, since `finish` gives them up if it must."""
        if self.max_bytes is not None:
            held = {self.old.header, self.control, *(each.residual for each in self.requests)}
            total = sum(view.nbytes for view in held if view) + self._pages_in_use() * self.geometry.page_bytes + more
            if total > self.max_bytes:
                raise CacheFullError(f"the cache would take at least {total:,} bytes; max_bytes is {self.max_bytes:,}")

    def allocate(self, *shape: int, replacing: View | None = None) -> View:
        self._check_bound(math.prod(shape) - (replacing.nbytes if replacing else 0))
        return self.old.place.allocate(*shape)

    def add_chunk(self, pages: int) -> View:
        self.chunks.append(self.allocate(pages, self.geometry.heads, self.geometry.layout.head_bytes))
        return self.chunks[-1]

    def _take_pages(self, count: int, in_use: Sequence[Request]) -> Addresses:
        pages = addresses_in(self.chunks)  # Older chunks go first, wherever the library has put them.
        free = pages[~np.isin(pages, addresses_of(in_use))]
        if count > len(free):
            free = _joined([free, addresses_in([self.add_chunk(count - len(free))])])
        return free[:count]

    def resize_residual(self, b: int, slots: int, is_shared: bool = False) -> None:
        """A slot's number does not depend on their count, since the ring wraps only once it has them all."""
        old, heads, size = self.requests[b].residual, self.geometry.heads, self.geometry.layout.slot_bytes
        new = self.allocate(heads, slots, size, replacing=None if is_shared else old) if slots else None
        if old and new:
            shape = heads, min(slots, old.shape[1]) * size
            self.old.place.copy(part(new, 0, shape, (new.strides[0], 1)), part(old, 0, shape, (old.strides[0], 1)))
        self.requests[b] = self.requests[b]._replace(residual=new)

    def separate(self, repeats: Sequence[int]) -> None:
        """Gives the requests `repeats`, which are others over again, their own copy of all that an append may write."""
        open_pages = {}
        for b in repeats:
            self.resize_residual(b, self.requests[b].slots, is_shared=True)
            request = self.requests[b]
            table = request.entries_before(request.quantized_end).copy()
            self.requests[b] = request = request._replace(table=table)
            if request.table_end > request.quantized_end:
                open_pages[b] = int(table["address"][-1])
        copies = self._take_pages(len(open_pages), self.old.requests) if open_pages else ()
        for (b, address), copy in zip(open_pages.items(), copies, strict=True):
            ((_, to),) = runs_of(self.chunks, np.array([copy]))
            gather(self.old.place, self.chunks, np.array([address]), to)
            self.requests[b].table["address"][-1] = copy

    def _fit_tables(self) -> None:
        size, missing = self.geometry.layout.page_tokens, []
        for b, request in enumerate(self.requests):
            end = request.quantized_end_at(request.limit, self.geometry)
            if len(request.table) and request.table["first"][-1] >= end:
                self.requests[b] = request = request._replace(table=request.entries_before(end))
            missing.append(max(-(-(end - request.table_end) // size), 0))
        if not any(missing):
            return
        taken = np.split(self._take_pages(sum(missing), self.requests), np.cumsum(missing)[:-1])
        for b, (request, addresses) in enumerate(zip(self.requests, taken, strict=True)):
            if len(addresses):
                more = np.empty(len(addresses), PAGE)
                more["address"], more["count"] = addresses, size
                more["first"] = request.table_end + size * np.arange(len(addresses))
                self.requests[b] = request._replace(table=np.concatenate([request.table, more]))

    def _evacuate(self, least_share: float) -> None:
        """Drops the chunks of which less than that share is in use, and moves their pages to a new one."""
        used, before = np.unique(addresses_of(self.requests)), self.chunks
        self.chunks = [
            chunk for chunk in before if np.ptp(np.searchsorted(used, chunk.extent)) >= least_share * chunk.shape[0]
        ]
        if not len(moving := np.setdiff1d(used, addresses_in(self.chunks))):
            return
        self.chunks.append(chunk := self.old.place.allocate(len(moving), *before[0].shape[1:]))
        gather(self.old.place, before, moving, chunk)
        for b, request in enumerate(self.requests):
            table = request.table.copy()
            is_moved = np.isin(table["address"], moving)
            table["address"][is_moved] = addresses_in([chunk])[np.searchsorted(moving, table["address"][is_moved])]
            self.requests[b] = request._replace(table=table)

    def shrink(self) -> bool:
        """Gives up memory if more than half of some kind is idle, and says whether it has."""
        oversized = [b for b, each in enumerate(self.requests) if each.slots > 2 * self.geometry.slots(each.limit)]
        for b in oversized:
            self.resize_residual(b, self.geometry.slots(self.requests[b].limit))
        is_sparse = sum(chunk.shape[0] for chunk in self.chunks) > 2 * (self._pages_in_use() + len(self.requests))
        if is_sparse:
            self._evacuate(3 / 4)
            self.control = None
        return is_sparse or bool(oversized)

    def finish(self, reserved: int | None = None) -> State:
        self._fit_tables()
        for b, request in enumerate(self.requests):
            if (slots := self.geometry.slots(request.limit)) > request.slots:
                self.resize_residual(b, slots)
        if (size := control_bytes(self.requests)) > (self.control.nbytes if self.control else 0):
            self.control = self.allocate(1 << (size - 1).bit_length(), replacing=self.control)
        old, reserved = self.old, self.old.reserved if reserved is None else reserved
        state = State(self.geometry, old.place, old.header, self.requests, self.chunks, self.control, reserved)
        if self.max_bytes is None or state.nbytes <= self.max_bytes:
            return state
        self._check_bound(0)
        self._evacuate(1)
        return self.finish(reserved)
