"""Which of a request's tokens lie where. This is arithmetic alone; templates/common/cache.h has the picture."""

from typing import Any, NamedTuple

import numpy as np

from qgen.arrays.view import View
from qgen.errors import ArgumentError
from qgen.kvcache.geometry import Geometry

Table = np.ndarray[Any, Any]
PAGE = np.dtype([("address", "<i8"), ("first", "<i4"), ("count", "<i4")])  # This is CachePage.

_NO_PAGES = np.empty(0, PAGE)


class Request(NamedTuple):
    """One request's lengths and memory. Neither it nor its table is ever changed."""

    length: int
    quantized_end: int
    hidden_begin: int = 0
    hidden_end: int = 0
    limit: int = 0  # The allocator makes room for this length.
    shared_end: int = 0  # Other requests may have the pages that begin before this position.
    table: Table = _NO_PAGES
    residual: View | None = None  # [KV head, slot, byte]

    @property
    def slots(self) -> int:
        return self.residual.shape[1] if self.residual else 0

    def entries_before(self, position: int) -> Table:
        """The table's entries that begin before that position."""
        return self.table[: np.searchsorted(self.table["first"], position)]

    @property
    def filled(self) -> Table:
        """The entries that have tokens, with the number that each has."""
        table = self.entries_before(self.quantized_end).copy()
        table["count"] = np.minimum(table["count"], self.quantized_end - table["first"])
        return table

    @property
    def table_end(self) -> int:
        """The position at which a further page would begin."""
        _, first, count = self.table[-1].item() if len(self.table) else (0, 0, 0)
        return max(int(first + count), self.quantized_end)

    def quantized_end_at(self, length: int, geometry: Geometry) -> int:
        block = geometry.layout.block
        return self.quantized_end + max(length - geometry.keep_recent - self.quantized_end, 0) // block * block

    def grown(self, length: int, geometry: Geometry) -> "Request":
        """The request as the append kernel leaves it at that length, in however many steps."""
        if length == self.length:
            return self
        return self._replace(length=length, quantized_end=self.quantized_end_at(length, geometry))

    def cropped(self, length: int, geometry: Geometry) -> "Request":
        end = max(min(self.quantized_end, length), geometry.keep_first)
        hidden = (self.hidden_begin, min(self.hidden_end, length)) if self.hidden_begin < length else (0, 0)
        after = Request(length, end, *hidden, self.limit, min(self.shared_end, end), self.table, self.residual)
        if end == self.quantized_end or self._can_write_from(end, geometry):
            return after
        # The survivors keep their bytes and their block's scales, so later tokens need a new page.
        return after._replace(table=after.filled)

    def _can_write_from(self, position: int, geometry: Geometry) -> bool:
        """Whether the pages from there on are the request's own, whole, consecutive and in step with its blocks."""
        at, size = int(np.searchsorted(self.table["first"], position, "right")) - 1, geometry.layout.page_tokens
        if at < 0:
            return False
        firsts = self.table["first"][at:].tolist()
        return (
            firsts[0] >= self.shared_end
            and (position - firsts[0]) % geometry.layout.block == 0
            and firsts[-1] - firsts[0] == (len(firsts) - 1) * size
            and bool((self.table["count"][at:] == size).all())
        )

    def shared(self) -> "Request":
        """The request once others have its pages too, all but the one that it is still writing."""
        used = self.entries_before(self.quantized_end)
        _, first, count = used[-1].item() if len(used) else (0, 0, 0)
        return self._replace(shared_end=first if first + count > self.quantized_end else self.quantized_end)

    def hiding(self, begin: int, end: int) -> "Request":
        if end <= begin:
            return self
        if self.hidden_end:
            if begin > self.hidden_end or end < self.hidden_begin:
                raise ArgumentError(
                    f"keep_last would hide positions {begin} to {end - 1} of a request that already hides "
                    f"{self.hidden_begin} to {self.hidden_end - 1}; the hidden tokens must be one stretch"
                )
            begin, end = min(begin, self.hidden_begin), max(end, self.hidden_end)
        table = self.table
        is_gone = (table["first"] >= begin) & (table["first"] + table["count"] <= min(end, self.quantized_end))
        return self._replace(hidden_begin=begin, hidden_end=end, table=table[~is_gone] if is_gone.any() else table)

    def spare(self, geometry: Geometry) -> int:
        """The room that it gets beyond what it needs. It is little, since memory is why caches are quantized."""
        if self.length < geometry.keep_first + geometry.ring:  # A residual is copied when it grows, unlike pages.
            return max(self.length // 4, 64)
        return max((self.length - (self.hidden_end - self.hidden_begin)) // 64, 64)
