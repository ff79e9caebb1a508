"""The state spaces. Each checks an access, then carries it out on rows of bytes, one row a lane."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from qgen.sim.arrays import distinct, largest, put_rows, smallest, take_rows
from qgen.sim.counters import Traffic, count_traffic
from qgen.sim.races import OPERAND_BYTES, Access, Ordering, Shadow
from qgen.sim.syntax import Array, Fault

POISON = 0x7FF7_7FF7_7FF7_7FF7  # NaN in every float type, and no valid address
_PAGE = 4096
_MAX_DEFERRED_READS = 1 << 23


def poison(count: int, dtype: np.dtype[np.generic]) -> Array:
    return np.full(count, POISON % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def require(legal: Array, addresses: Array, lanes: Array, message: str) -> None:
    if not legal.all():
        index = legal.argmin()
        raise Fault(message.format(address=f"{int(addresses[index]) % 2**64:#x}"), int(lanes[index]))


def check_alignment(addresses: Array, lanes: Array, size: int) -> None:
    if np.bitwise_or.reduce(addresses) & (size - 1):
        require(addresses % size == 0, addresses, lanes, f"misaligned address {{address}} for {size} bytes")


def _gather(data: Array, offsets: Array, size: int) -> Array:
    word = min(size, 8)
    return take_rows(data.view(f"u{word}"), offsets >> (size.bit_length() - 1), size // word).view(np.uint8)


def _scatter(data: Array, access: Access, values: Array, space: str) -> None:
    size, word = access.size, min(access.size, 8)
    put_rows(data.view(f"u{word}"), access.offsets >> (size.bit_length() - 1), size // word, values.view(f"u{word}"))
    lost = _gather(data, access.offsets, size) != values
    if np.count_nonzero(lost):
        message = f"{space} memory race: another thread writes a different value to the same address"
        raise Fault(message, int(access.lanes[lost.argmax() // size]))


class Window:
    """Memory of which each block (shared) or each thread (local) has a copy of its own."""

    def __init__(self, space: str, size: int, owners: Array, ordering: Ordering | None) -> None:
        self.space, self.size = space, size
        stride = round_up(size, 32)
        self.starts = owners * stride
        self.data = poison((int(owners[-1]) + 1) * stride // 8, np.dtype(np.uint64)).view(np.uint8)
        self.shadow = Shadow(len(self.data), ordering, space) if ordering else None

    def locate(self, addresses: Array, lanes: Array, size: int) -> Access:
        if largest(addresses.view(np.uint64)) + size > self.size:
            message = f"out of bounds: {size} bytes at {{address}} of {self.size} bytes of {self.space} memory"
            require((addresses >= 0) & (addresses <= self.size - size), addresses, lanes, message)
        check_alignment(addresses, lanes, size)
        return Access(addresses + self.starts.take(lanes), lanes, size)

    def load(self, addresses: Array, lanes: Array, size: int, kind: str = "read", *, by_warp: bool = False) -> Array:
        access = self.locate(addresses, lanes, size)
        access.by_warp = by_warp
        if self.shadow:
            self.shadow.check(access, kind)
            if kind == "read":
                self.shadow.postpone_read(access)
            else:
                self.shadow.record(kind, access.offsets, size, self.shadow.stamps(lanes))
        return _gather(self.data, access.offsets, size)

    def store(self, addresses: Array, lanes: Array, size: int, values: Array, kind: str = "write") -> None:
        """`kind` is "write", "async" or "atomic". An atomic was checked and recorded by its load."""
        access = self.locate(addresses, lanes, size)
        if self.shadow and kind != "atomic":
            self.shadow.check(access, "write")
            self.shadow.record_write(access.offsets, size, self.shadow.stamps(lanes, in_flight=kind == "async"))
        _scatter(self.data, access, values, self.space)

    def complete(self, addresses: Array, lanes: Array, size: int, *, tracked: bool = False) -> None:
        """These asynchronous writes now count as the lanes' plain writes, or are `tracked` by an mbarrier."""
        if self.shadow:
            stamps = self.shadow.stamps(lanes, tracked=tracked)
            self.shadow.record_write(addresses + self.starts.take(lanes), size, stamps)

    def load_operand(self, addresses: Array, warpgroup: Array) -> Array:
        """The pieces of an operand, which a wgmma reads for all the lanes of its warpgroup."""
        offsets = self.locate(addresses, warpgroup[:1].repeat(len(addresses)), OPERAND_BYTES).offsets
        if self.shadow:
            self.shadow.read_operand(offsets, warpgroup)
        return _gather(self.data, offsets, OPERAND_BYTES)


class Buffer:
    """An array that the kernel may reach."""

    def __init__(self, name: str, array: Array, traffic: Traffic | None = None) -> None:
        self.name, self.array, self.traffic = name, array, traffic
        self.start, self.end = byte_bounds(array)
        # The array as runs of contiguous bytes, repeated along `axes`. Axes that interleave count as one run.
        self.run = reach = array.itemsize
        self.axes: list[tuple[int, int]] = []
        for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            if length == 1 or stride == 0:
                continue
            fuses = stride < reach or (stride == reach and not self.axes)
            reach += stride * (length - 1)
            self.run, self.axes = (reach, []) if fuses else (self.run, [(stride, length), *self.axes])

    def holds(self, addresses: Array, size: int) -> Array:
        offsets = addresses - self.start
        inside: Array = offsets >= 0
        for stride, length in self.axes:
            offsets = offsets - np.minimum(offsets // stride, length - 1) * stride
        inside &= offsets <= self.run - size
        return inside


@dataclass(slots=True)
class _DeferredRead:
    offsets: Array
    size: int
    who: Array
    lanes: Array
    time: int


class _Region:
    """Buffers whose extents overlap, seen as one stretch of the host's bytes.

    Its shadow has only the pages that are touched. Most regions are never written, so reads wait until one is.
    """

    def __init__(self, buffers: list[Buffer], ordering: Ordering) -> None:
        self.buffers, self.ordering = buffers, ordering
        self.start, self.end = buffers[0].start, max(buffer.end for buffer in buffers)
        self.writable = [buffer for buffer in buffers if buffer.array.flags.writeable]
        self.origin = self.start - self.start % 32
        size = round_up(self.end - self.origin, 32)
        interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (self.origin, False)}
        self.data: Array = np.asarray(SimpleNamespace(__array_interface__=interface))
        self.shadow = Shadow(0, ordering, "global")
        self.pages: dict[int, int] = {}
        self.written = False
        self.deferred: list[_DeferredRead] = []
        self.deferred_lanes = 0

    def _paged(self, offsets: Array) -> Array:
        pages = offsets // _PAGE
        touched = distinct(pages)
        moves = np.array([self.pages.setdefault(page, len(self.pages)) - page for page in touched.tolist()]) * _PAGE
        if len(self.pages) * _PAGE > self.shadow.size:
            self.shadow.grow(2 * len(self.pages) * _PAGE)
        paged: Array = offsets + moves.take(touched.searchsorted(pages))
        return paged

    def _record_deferred(self) -> None:
        for read in self.deferred:
            self.shadow.record("read", self._paged(read.offsets), read.size, read.who.take(read.lanes) | read.time)
        self.deferred, self.deferred_lanes = [], 0

    def track(self, access: Access, kind: str) -> None:
        offsets, lanes, size = access.offsets, access.lanes, access.size
        if kind == "read" and not self.written:
            if self.writable:
                self.deferred.append(_DeferredRead(offsets, size, self.ordering.who, lanes, self.ordering.now))
                self.deferred_lanes += len(lanes)
                if self.deferred_lanes > _MAX_DEFERRED_READS:
                    self._record_deferred()
            return
        if kind != "read":
            self._check_writable(offsets + self.origin, lanes, size)
            self.written = True
            self._record_deferred()
        paged = self._paged(offsets)
        self.shadow.check(Access(paged, lanes, size), kind)
        if kind == "write":
            self.shadow.record_write(paged, size, self.shadow.stamps(lanes))
        else:
            self.shadow.record(kind, paged, size, self.shadow.stamps(lanes))

    def _check_writable(self, addresses: Array, lanes: Array, size: int) -> None:
        legal = np.zeros(len(lanes), bool)
        for buffer in self.writable:
            legal |= buffer.holds(addresses, size)
        if legal.all():
            return
        address = addresses[~legal][:1]
        owner = next((buffer.name for buffer in self.buffers if buffer.holds(address, size)[0]), None)
        gap = f"out of bounds: store at {{address}} between the elements of {self.buffers[0].name}, a strided view"
        require(legal, addresses, lanes, f"store at {{address}} to {owner}, which is read-only" if owner else gap)


class GlobalMemory:
    """The host's own memory, as far as the buffers reach. Parameters and constants are read-only buffers in it."""

    def __init__(self, buffers: list[Buffer], ordering: Ordering, traffic: Traffic) -> None:
        self.traffic = traffic
        clusters: list[list[Buffer]] = []
        for buffer in sorted((buffer for buffer in buffers if buffer.array.size), key=lambda buffer: buffer.start):
            if not clusters or buffer.start >= max(other.end for other in clusters[-1]):
                clusters.append([])
            clusters[-1].append(buffer)
        self.regions = [_Region(cluster, ordering) for cluster in clusters]
        self.starts = [region.start for region in self.regions]

    def _split(self, addresses: Array, lanes: Array, size: int) -> Iterator[tuple[_Region, Array | slice]]:
        """The regions that an access touches, each with the entries that fall in it."""
        first = bisect_right(self.starts, smallest(addresses)) - 1
        if first >= 0 and largest(addresses) + size <= self.regions[first].end:
            check_alignment(addresses, lanes, size)
            yield self.regions[first], slice(None)
            return
        which = np.searchsorted(self.starts, addresses, side="right") - 1
        legal = (which >= 0) & (addresses <= np.array([region.end for region in self.regions] + [0])[which] - size)
        if not legal.all():
            place = self._place(int(addresses[legal.argmin()]))
            require(legal, addresses, lanes, f"out of bounds: {size} bytes at global address {{address}}{place}")
        check_alignment(addresses, lanes, size)
        for index in np.unique(which):
            yield self.regions[index], which == index

    def _place(self, address: int) -> str:
        buffers = [buffer for region in self.regions for buffer in region.buffers]
        near = min(buffers, key=lambda buffer: max(buffer.start - address, address - buffer.end), default=None)
        return f", byte {address - near.start} of {near.name}, which spans {near.end - near.start}" if near else ""

    def _access(self, region: _Region, addresses: Array, lanes: Array, size: int, kind: str) -> Access:
        access = Access(addresses - region.origin, lanes, size)
        region.track(access, kind)
        return access

    def count(self, addresses: Array, lanes: Array, sizes: Array, *, writes: bool) -> None:
        """Add one instruction's accesses to the traffic of the launch, and of each of the user's arrays."""
        for region, part in self._split(addresses, lanes, 1):
            if region.buffers[0].traffic is None:
                continue
            access = addresses[part], lanes[part], sizes[part]
            count_traffic(self.traffic, *access, writes=writes)
            for buffer in region.buffers:
                if buffer.traffic:
                    own = buffer.holds(access[0], 1) if len(region.buffers) > 1 else slice(None)
                    count_traffic(buffer.traffic, *(each[own] for each in access), writes=writes)

    def load(self, addresses: Array, lanes: Array, size: int, kind: str = "read") -> Array:
        values = np.empty((len(lanes), size), np.uint8)
        for region, part in self._split(addresses, lanes, size):
            access = self._access(region, addresses[part], lanes[part], size, kind)
            loaded = _gather(region.data, access.offsets, size)
            if isinstance(part, slice):
                return loaded
            values[part] = loaded.reshape(-1, size)
        return values.ravel()

    def store(self, addresses: Array, lanes: Array, size: int, values: Array, kind: str = "write") -> None:
        for region, part in self._split(addresses, lanes, size):
            access = self._access(region, addresses[part], lanes[part], size, kind)
            _scatter(region.data, access, values.reshape(-1, size)[part].ravel(), "global")
