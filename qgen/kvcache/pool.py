"""Pages of K and V, and each request's table of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qgen.arrays.qtensor import QTensor
from qgen.ir.layout import RowLayout
from qgen.kvcache.place import Place, raw
from qgen.ops.pages import PageWriter

_NO_PAGE = -1
_SPARE_SHARE = 32  # a pool grows by this part of itself: memory is why caches are quantized


def indices(values: Iterable[int]) -> np.ndarray[Any, Any]:
    return np.array(values, np.int32)


class Pool:
    """A request's slot `s` lies in page `table[request, s // page_size]`. Requests share a page until one writes."""

    def __init__(self, layouts: Sequence[RowLayout], batch: int, heads: int, page_size: int, place: Place) -> None:
        self._layouts, self._heads, self.page_size, self._place = layouts, heads, page_size, place
        self.table = np.full((batch, 1), _NO_PAGE, np.int32)
        self._users: list[int] = []  # of each page
        self._free: list[int] = []
        self._use(self._allocate(0))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) + self.table.nbytes

    @property
    def slots(self) -> int:
        return int(self.table.shape[1]) * self.page_size

    def _allocate(self, pages: int) -> list[QTensor]:
        return [
            QTensor(
                layout.format,
                *(
                    self._place.empty(shape, layout.code_dtype if name == "codes" else str(layout.scale_dtype))
                    for name, shape in layout.part_shapes((pages, self._heads, self.page_size)).items()
                ),
            )
            for layout in self._layouts
        ]

    def _use(self, tensors: list[QTensor]) -> None:
        writers = [PageWriter(tensor, self._place.backend) for tensor in tensors]
        self.tensors, self._writers = tensors, writers

    def _copy(self, to: list[QTensor], destination: Any, source: Any) -> None:
        for new, old in zip(_parts(to), _parts(self.tensors), strict=True):
            new[destination] = old[source]

    def _grow(self, needed: int) -> None:
        before = len(self._users)
        pages = before + needed + before // _SPARE_SHARE
        larger = self._allocate(pages)
        self._copy(larger, slice(before), slice(before))
        self._use(larger)
        self._users += [0] * (pages - before)
        self._free[:0] = range(pages - 1, before - 1, -1)

    def write(self, kv: Sequence[Any], rows: Sequence[int], starts: Sequence[int], counts: Sequence[int]) -> None:
        """Stores `counts[b]` tokens of k and v [B, H, n, D], from `rows[b]` on, in the slots from `starts[b]` on."""
        if not any(counts):
            return
        self.claim(starts, counts)
        for row in {row for row, count in zip(rows, counts, strict=True) if count}:
            its_counts = [count * (first == row) for first, count in zip(rows, counts, strict=True)]
            where = self.table, indices(starts), indices(its_counts)
            for writer, values in zip(self._writers, kv, strict=True):
                writer(values[:, :, row : row + max(its_counts)], *where)

    def claim(self, starts: Sequence[int], counts: Sequence[int]) -> None:
        """Gives each request pages of its own for those slots."""
        size = self.page_size
        ends = [-(-(start + count) // size) if count else 0 for start, count in zip(starts, counts, strict=True)]
        if (missing := max(ends) - self.table.shape[1]) > 0:
            self.table = np.pad(self.table, [(0, 0), (0, missing + max(ends) // 4)], constant_values=_NO_PAGE)
        wanted = [
            (request, entry, page)
            for request, (start, end) in enumerate(zip(starts, ends, strict=True))
            for entry, page in enumerate(self.table[request, start // size : end].tolist(), start // size)
            if page == _NO_PAGE or self._users[page] > 1
        ]
        if len(wanted) > len(self._free):
            self._grow(len(wanted) - len(self._free))
        for request, entry, old in wanted:
            if old == _NO_PAGE or self._users[old] > 1:
                if old != _NO_PAGE:
                    self._copy(self.tensors, self._free[-1], old)
                    self._users[old] -= 1
                self.table[request, entry] = new = self._free.pop()
                self._users[new] = 1

    def read(self, starts: Sequence[int], counts: Sequence[int]) -> list[Any]:
        """Plain k and v [B, H, max(counts), D] of those slots. What follows a request's count is junk."""
        slots = np.minimum(np.add.outer(starts, np.arange(max(counts))), self.slots - 1)
        pages = np.take_along_axis(self.table, slots // self.page_size, 1).clip(0)
        at = self._place.upload(pages), slice(None), self._place.upload(slots % self.page_size)
        return [raw(tensor.codes)[at].view(tensor.codes.dtype).transpose(0, 2, 1, 3) for tensor in self.tensors]

    def pages_of(self, request: int, begin: int, end: int) -> list[QTensor]:
        """Copies of the pages of k and v that hold those slots."""
        pages = self.table[request, begin // self.page_size : -(-end // self.page_size)]
        copies = self._allocate(len(pages))
        self._copy(copies, slice(None), self._place.upload(pages.copy()))
        return copies

    def free(self, request: int, begin: int, end: int | None = None, *, after: int = 0) -> None:
        """Lets go of the pages that lie wholly within those slots, looking only at those that reach past `after`."""
        first = max(-(-begin // self.page_size), after // self.page_size)
        entries = self.table[request, first : None if end is None else end // self.page_size]
        for page in entries[entries != _NO_PAGE].tolist():
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        entries[:] = _NO_PAGE

    def reorder(self, order: Sequence[int]) -> None:
        table = self.table[indices(order)]
        users = np.bincount(table[table != _NO_PAGE], minlength=len(self._users))
        self._users, self._free = users.tolist(), np.flatnonzero(users == 0)[::-1].tolist()
        self.table = table

    def shrink(self) -> None:
        """Returns memory once more than half of it is free."""
        if 2 * len(self._free) <= len(self._users) + 2 * len(self.table):
            return
        used = np.flatnonzero(self._users)
        smaller = self._allocate(len(used))
        self._copy(smaller, slice(None), self._place.upload(used))
        table = np.where(self.table == _NO_PAGE, _NO_PAGE, np.searchsorted(used, self.table)).astype(np.int32)
        self._use(smaller)
        self.table, self._users, self._free = table, [count for count in self._users if count], []


def _parts(tensors: list[QTensor]) -> list[Any]:
    return [raw(part) for each in tensors for part in (each.codes, each.scales, each.biases) if part is not None]
