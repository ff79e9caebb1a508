"""Which accesses to memory are ordered, and the record of past accesses that finds those that are not.

An access is remembered as a stamp: `time << 40 | block << 10 | thread`. Time moves on at each synchronisation, and
0 means that there was no access.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qgen.sim.arrays import grouped, largest, put_rows, smallest, take_rows
from qgen.sim.clocks import ACQUIRED, OVER, PROXIED, Clocks
from qgen.sim.syntax import WARP, WARPGROUP, Array, Fault

_TICK = 1 << 40
_WHO = _TICK - 1
_THREAD_BITS = 10
_THREAD = (1 << _THREAD_BITS) - 1
_IN_FLIGHT = (2**23 - 1) * _TICK  # The time of a cp.async that nobody has waited for: later than any barrier.
_TRACKED = 1 << 39  # Marks a cp.async that an mbarrier tracks. Only clocks order it.
_MAX_POSTPONED_READS = 256
OPERAND_BYTES = 16  # wgmma reads shared memory in pieces of this size.


def _spread_max(values: Array, width: int) -> Array:
    """For each lane, the largest value in its group of `width`."""
    largest_of_group: Array = values.reshape(-1, width).max(axis=1)
    return largest_of_group.repeat(width)


class Ordering:
    """The synchronisation that the threads of a launch have been through. Lanes are those of the current batch."""

    def __init__(self, describe: Callable[[int, int], str]) -> None:
        self.describe = describe
        self.now = _TICK
        self.released: dict[int, list[tuple[Array, int]]] = {}  # block: (up to which time for each thread, and when)

    def start_batch(self, first_block: int, blocks: int, width: int, specialised: bool) -> None:
        self.width, self.specialised = width, specialised
        lanes = np.arange(blocks * width)
        self.who = (first_block + lanes // width) << _THREAD_BITS | lanes % width
        never = np.zeros(len(lanes), np.int64)
        self.block_time = self.warp_time = never  # Each lane's last barrier of either kind
        self.acquired = never  # The last global atomic that is each lane's own, or that a barrier has put behind it
        self.unshared: set[int] = set()  # The widths of the groups in which lanes may differ in `acquired`
        self.fenced = never  # The time up to which a fence covers each lane's accesses
        self.clocks = Clocks(len(lanes), width)
        self.clocked = specialised  # Clocks are kept once part of a warp or of a block may have synchronised.

    def tick(self) -> None:
        self.now += _TICK
        if self.now >= _IN_FLIGHT:
            raise Fault("the launch synchronises more often than the simulator can record", 0)

    def _advanced(self, times: Array, mask: Array | None) -> Array:
        return np.full_like(times, self.now) if mask is None else np.where(mask, self.now, times)

    def _over_before(self, mask: Array | None) -> Array:
        """For each lane, the time up to which its accesses are over for some lane in the mask."""
        if mask is None:
            return np.full_like(self.fenced, self.now)
        in_block, in_warp = (_spread_max(mask, width) for width in (self.width, WARP))
        times = np.where(mask, self.now, np.maximum(self.block_time * in_block, self.warp_time * in_warp))
        if self.clocked:
            lanes, by_block = np.flatnonzero(mask), times.reshape(-1, self.width)
            for block, own in grouped(lanes // self.width, lanes):
                by_block[block] = np.maximum(by_block[block], self.clocks.known_to_any(own)[OVER, : self.width])
        return times

    def _share_acquires(self, mask: Array | None, width: int) -> None:
        if width in self.unshared:
            latest = _spread_max(self.acquired if mask is None else self.acquired * mask, width)
            self.acquired = latest if mask is None else np.where(mask, latest, self.acquired)
            if np.array_equal(self.acquired, _spread_max(self.acquired, width)):
                self.unshared.remove(width)

    def sync_blocks(self, mask: Array | None) -> None:
        self.tick()
        self._share_acquires(mask, self.width)
        self.block_time = self._advanced(self.block_time, mask)

    def sync_warps(self, mask: Array | None) -> None:
        if self.clocked:
            lanes = np.arange(len(self.who)) if mask is None else np.flatnonzero(mask)
            self.sync_groups(lanes, lanes // WARP)
        self.tick()
        self._share_acquires(mask, WARP)
        self.warp_time = self._advanced(self.warp_time, mask)

    def sync_groups(self, lanes: Array, groups: Array) -> None:
        """Order the lanes that have the same number in `groups`. A group lies within one block."""
        self.tick()
        self.clocked = True
        for _, members in grouped(groups, lanes):
            self.acquire(members, self.release(members))

    def release(self, lanes: Array) -> Array:
        """A clock of all that is over for these lanes of one block. Time must have moved on since their accesses."""
        clock = self.clocks.release(lanes, self.now)
        clock[OVER, ACQUIRED] = largest(self.acquired.take(lanes))
        return clock

    def acquire(self, lanes: Array, clock: Array) -> None:
        self.clocks.acquire(lanes, clock)
        if clock[OVER, ACQUIRED]:
            self.acquired = self.acquired.copy()
            self.acquired[lanes] = np.maximum(self.acquired[lanes], clock[OVER, ACQUIRED])

    def release_copies(self, lanes: Array, times: Array | int) -> Array:
        """A clock of the copies that these lanes left to an mbarrier before `times`, without their other accesses."""
        clock = self.clocks.known_to_any(lanes)
        clock[OVER, self.clocks.copies + lanes % self.width] = times
        return clock

    def complete_products(self, lanes: Array, time: int) -> None:
        """A warpgroup has waited for each wgmma that it issued up to `time`."""
        clock = self.clocks.blank()
        clock[OVER, self.clocks.products + lanes[0] % self.width // WARPGROUP] = time
        self.clocks.acquire(lanes, clock)

    def proxy_fence(self, lanes: Array) -> None:
        self.tick()
        for _, own in grouped(lanes // self.width, lanes):
            self.clocks.proxy_fence(own, self.now)

    def columns(self, stamps: Array) -> Array:
        """Where clocks keep the authors of these accesses."""
        columns: Array = (stamps & _THREAD) + (stamps & _TRACKED != 0) * self.clocks.copies
        return columns

    def fence(self, mask: Array | None) -> None:
        self.tick()
        self.fenced = np.maximum(self.fenced, self._over_before(mask))

    def global_atomic(self, mask: Array | None) -> None:
        """An atomic releases the fenced accesses that are over for its thread, to threads that do an atomic later."""
        self.tick()
        self.acquired = self._advanced(self.acquired, mask)
        self.unshared = {WARP, self.width}
        published = np.minimum(self.fenced, self._over_before(mask)).reshape(-1, self.width)
        for row in np.flatnonzero(published.any(axis=1)):
            block = int(self.who[row * self.width]) >> _THREAD_BITS
            releases = self.released.setdefault(block, [])
            if not releases or (published[row] > releases[-1][0]).any():
                releases.append((published[row], self.now))

    def horizon(self, lanes: Array) -> int:
        """A time before which all that their own blocks did is over for these lanes."""
        return smallest(self.block_time.take(lanes))

    def unordered(self, stamps: Array, lanes: Array, *, by_warp: bool) -> tuple[int, int] | None:
        """The first (lane, stamp) where a past access may not be over. Each lane has a row of `stamps`."""
        if len(stamps) > len(lanes):
            lanes = lanes.repeat(len(stamps) // len(lanes))
        apart = (stamps & _WHO) ^ self.who.take(lanes)
        ordered = (apart < WARP) & (stamps < self.warp_time.take(lanes))
        if np.count_nonzero(ordered) == len(ordered):
            return None
        ordered |= (stamps == 0) | ((apart <= _THREAD) & (stamps < self.block_time.take(lanes)))
        if not by_warp:
            ordered |= (apart == 0) & (stamps < _IN_FLIGHT)
        if self.clocked:
            ordered |= (apart & ~_TRACKED <= _THREAD) & (stamps < self.clocks.over(lanes, self.columns(stamps)))
        for index in np.flatnonzero(~ordered):
            lane, stamp = int(lanes[index]), int(stamps[index])
            releases = self.released.get((stamp & _WHO) >> _THREAD_BITS, ()) if apart[index] > _THREAD else ()
            if not any(stamp < until[stamp & _THREAD] and when <= self.acquired[lane] for until, when in releases):
                return lane, stamp
        return None

    def author(self, stamp: int) -> str:
        return self.describe((stamp & _WHO & ~_TRACKED) >> _THREAD_BITS, stamp & _THREAD)


@dataclass(slots=True)
class Access:
    offsets: Array
    lanes: Array
    size: int
    by_warp: bool = False  # The data goes to other lanes than the one that gave the address, as in ldmatrix.


class Shadow:
    """Past accesses to a stretch of memory, in cells as small as the smallest access so far.

    Many threads may read a cell. It is enough to keep the last of them, and the last one displaced by another lane,
    by another warp and by another block: if a write races with any reader, it races with one of these.
    Specialised warpgroups synchronise apart, so each has such a record of its own.
    """

    def __init__(self, size: int, ordering: Ordering, space: str) -> None:
        self.size, self.ordering, self.space = size, ordering, space
        self.cell = 16
        self.tables: dict[tuple[str, int], Array] = {}  # (kind of access, level of displacement): a stamp a cell
        self.newest: dict[tuple[str, int], int] = {}  # No stamp in the table is later than this.
        self.postponed: list[tuple[Access, int]] = []
        self.operands: dict[int, Array] = {}  # warpgroup: when its wgmma last read each piece

    def grow(self, size: int) -> None:
        for key, table in self.tables.items():
            self.tables[key] = np.concatenate([table, np.zeros((size - self.size) // self.cell, np.int64)])
        self.size = size

    def _table(self, kind: str, level: int = 0) -> Array:
        if (kind, level) not in self.tables:
            self.tables[kind, level] = np.zeros(self.size // self.cell, np.int64)
        self.newest[kind, level] = self.ordering.now
        return self.tables[kind, level]

    def _rows(self, offsets: Array, size: int) -> tuple[Array, int]:
        if size < self.cell:
            self.tables = {key: table.repeat(self.cell // size) for key, table in self.tables.items()}
            self.cell = size
        return offsets >> (size.bit_length() - 1), size // self.cell

    def check(self, access: Access, kind: str) -> None:
        """Fault if a "read", "write" or "atomic" conflicts with a past access."""
        if kind != "read":
            self._record_postponed()
            self._check_operands(access)
        rows, width = self._rows(access.offsets, access.size)
        shared = self.space == "shared"
        horizon = max(self.ordering.horizon(access.lanes), 1) if shared else 1
        if shared:
            self._table("write")
        for (past, level), table in self.tables.items():
            if past != "write" and (past == kind or self.newest[past, level] < horizon):
                continue
            stamps = take_rows(table, rows, width)
            if shared and past == "write" != kind and smallest(stamps) == 0:
                lane = access.lanes[stamps.argmin() // width]
                raise Fault("read of unwritten shared memory", int(lane))
            if largest(stamps) < horizon:
                continue
            if found := self.ordering.unordered(stamps, access.lanes, by_warp=access.by_warp):
                raise self._race(kind, past, *found)

    def _race(self, kind: str, past: str, lane: int, stamp: int) -> Fault:
        other = self.ordering.author(stamp)
        if stamp >= _IN_FLIGHT or stamp & _TRACKED:
            return Fault(f"{kind} of shared memory before the wait for the cp.async of {other}", lane)
        return Fault(f"{self.space} memory race: no barrier orders this {kind} after the {past} by {other}", lane)

    def _check_operands(self, access: Access) -> None:
        clocks = self.ordering.clocks
        for group, table in self.operands.items():
            times = table.take(access.offsets // OPERAND_BYTES)
            if (early := times > clocks.over(access.lanes, clocks.products + group)).any():
                message = f"nothing orders this write after the wait for the wgmma of warpgroup {group} that reads it"
                raise Fault(f"stage reused too early: {message}", int(access.lanes[early.argmax()]))

    def read_operand(self, offsets: Array, lanes: Array) -> None:
        """A warpgroup's wgmma reads these pieces. Each write must be behind a proxy fence for all of its threads."""
        ordering, lane = self.ordering, int(lanes[0])
        known, (rows, width) = ordering.clocks.known_to_all(lanes), self._rows(offsets, OPERAND_BYTES)
        self._table("write")
        for (past, _), table in self.tables.items():
            if past == "read":
                continue
            stamps = take_rows(table, rows, width)
            if past == "write" and smallest(stamps) == 0:
                raise Fault("read of unwritten shared memory", lane)
            columns = ordering.columns(stamps)
            if (unfenced := (stamps >= known[PROXIED].take(columns)) & (stamps != 0)).any():
                if (unordered := unfenced & (stamps >= known[OVER].take(columns))).any():
                    raise self._race("read", past, lane, int(stamps[unordered.argmax()]))
                other = ordering.author(int(stamps[unfenced.argmax()]))
                raise Fault(f"missing fence.proxy.async between the {past} by {other} and this read", lane)
        group = lane % ordering.width // WARPGROUP
        if group not in self.operands:
            self.operands[group] = np.zeros(self.size // OPERAND_BYTES, np.int64)
        self.operands[group][offsets // OPERAND_BYTES] = ordering.now

    def stamps(self, lanes: Array, *, in_flight: bool = False, tracked: bool = False) -> Array:
        return self.ordering.who.take(lanes) | (_IN_FLIGHT if in_flight else self.ordering.now | tracked * _TRACKED)

    def record_write(self, offsets: Array, size: int, stamps: Array) -> None:
        rows, width = self._rows(offsets, size)
        put_rows(self._table("write"), rows, width, stamps.repeat(width))

    def postpone_read(self, access: Access) -> None:
        """Most reads of shared memory meet a block barrier before the next write, and then need no record at all."""
        self.postponed.append((access, self.ordering.now))
        if len(self.postponed) > _MAX_POSTPONED_READS:
            self._record_postponed()

    def _record_postponed(self) -> None:
        for access, time in self.postponed:
            if time >= self.ordering.horizon(access.lanes):
                self.record("read", access.offsets, access.size, self.ordering.who.take(access.lanes) | time)
        self.postponed.clear()

    def record(self, kind: str, offsets: Array, size: int, stamps: Array) -> None:
        """Remember a "read" or an "atomic", of which a cell may have many with no order between them."""
        if not self.ordering.specialised:
            self._record(kind, 0, offsets, size, stamps)
            return
        for group, own in grouped((stamps & _THREAD) // WARPGROUP, np.arange(len(stamps))):
            self._record(kind, 4 * group, offsets[own], size, stamps[own])

    def _record(self, kind: str, first_level: int, offsets: Array, size: int, stamps: Array) -> None:
        rows, width = self._rows(offsets, size)
        table = self._table(kind, first_level)
        mine = stamps.repeat(width)
        before = take_rows(table, rows, width)
        put_rows(table, rows, width, mine)
        after = take_rows(table, rows, width)
        for displaced in (before, mine):
            apart = (displaced ^ after) & _WHO
            if not np.count_nonzero(apart):
                continue
            lost = np.flatnonzero((apart != 0) & (displaced != 0))
            cells = rows.take(lost) if width == 1 else rows.take(lost // width) * width + lost % width
            apart, displaced = apart.take(lost), displaced.take(lost)
            levels = (apart < WARP, (apart >= WARP) & (apart <= _THREAD), apart > _THREAD)
            for level, chosen in enumerate(levels, first_level + 1):
                if np.count_nonzero(chosen):
                    self._table(kind, level)[cells[chosen]] = displaced[chosen]
