"""Vector clocks, for threads that synchronise in other groups than a whole warp or a whole block.

A clock has a column for each agent of a block: its threads, then each thread's cp.async copies that an mbarrier tracks,
then each warpgroup's wgmma. Row `OVER` holds the time before which an agent's accesses are over, and row `PROXIED` the
time before which they are behind a proxy fence as well. Lanes that know the same share one clock, so a thread's own
column may be stale in it. The lanes that a method takes lie in one block.
"""

from collections.abc import Iterator

import numpy as np

from qgen.sim.arrays import distinct, grouped
from qgen.sim.syntax import WARP, WARPGROUP, Array, Fault

OVER, PROXIED = 0, 1
ACQUIRED = -1  # A last column passes on the time of the latest global atomic.


class Clocks:
    def __init__(self, lanes: int, width: int) -> None:
        self.width = width
        self.copies, self.products = width, 2 * width  # The first column of each kind
        self.table = np.zeros((1, 2, self.products + -(-width // WARPGROUP) + 1), np.int64)
        self.index = np.zeros(lanes, np.int64)  # Each lane's clock in the table
        self.free: list[int] = []
        self.proxy_fenced = np.zeros(lanes, np.int64)

    def blank(self) -> Array:
        return np.zeros(self.table.shape[1:], np.int64)

    def over(self, lanes: Array, columns: Array | int) -> Array:
        """An entry of each lane's clock. These lanes may lie in any blocks."""
        times: Array = self.table[self.index.take(lanes), OVER, columns]
        return times

    def known_to_any(self, lanes: Array) -> Array:
        clock: Array = self.table[distinct(self.index.take(lanes))].max(axis=0)
        return clock

    def known_to_all(self, lanes: Array) -> Array:
        clock: Array = self.table[distinct(self.index.take(lanes))].min(axis=0)
        return clock

    def require_after(self, lanes: Array, clock: Array, message: str) -> None:
        """Fault unless all that is over in `clock` is over for each warp of these lanes, its own accesses aside."""
        if (self.known_to_all(lanes)[OVER] >= clock[OVER]).all():
            return
        for warp, own in grouped(lanes % self.width // WARP, lanes):
            unknown = self.known_to_all(own)[OVER] < clock[OVER]
            unknown[warp * WARP :][:WARP] = unknown[ACQUIRED] = False
            if unknown.any():
                raise Fault(message, int(own[0]))

    def release(self, lanes: Array, now: int) -> Array:
        """What the lanes know, and all that they have done."""
        clock, threads = self.known_to_any(lanes), lanes % self.width
        clock[OVER, threads] = now
        clock[PROXIED, threads] = np.maximum(clock[PROXIED, threads], self.proxy_fenced.take(lanes))
        return clock

    def acquire(self, lanes: Array, clock: Array) -> None:
        for peers, known in self._peers(lanes):
            self._assign(peers, np.maximum(known, clock))

    def proxy_fence(self, lanes: Array, now: int) -> None:
        self.proxy_fenced[lanes] = now
        for peers, known in self._peers(lanes):
            self._assign(peers, known[[OVER, OVER]])

    def _peers(self, lanes: Array) -> Iterator[tuple[Array, Array]]:
        indices = self.index.take(lanes)
        for index in distinct(indices):
            yield lanes[indices == index], self.table[index]

    def _assign(self, lanes: Array, clock: Array) -> None:
        if not self.free:
            users = np.bincount(self.index, minlength=len(self.table))
            if 2 * np.count_nonzero(users) > len(self.table):
                self.table = np.concatenate([self.table, np.zeros_like(self.table)])
                users = np.bincount(self.index, minlength=len(self.table))
            self.free = np.flatnonzero(users == 0).tolist()
        index = self.free.pop()
        self.table[index], self.index[lanes] = clock, index
