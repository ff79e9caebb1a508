"""A cache's state on the host, and its copy on the device, which templates/common/cache.h declares.

Only steps change a State, and they only advance it. Every other change builds a new one and assigns it once, and the
device learns of it afterwards. So an interrupt leaves the old state or the new.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from qgen.arrays.view import Indirect, View
from qgen.kvcache.geometry import Geometry
from qgen.kvcache.place import Place, part
from qgen.kvcache.request import PAGE, Request

Lengths = np.ndarray[Any, np.dtype[np.int64]]

_RECORD = struct.Struct("<7i4x2Q")  # This is CachedRequest,
_HEADER = struct.Struct("<Q2iI12x")  # and this is CacheHeader.


def control_bytes(requests: Sequence[Request]) -> int:
    """The size of the array that has the requests' records, and then their tables."""
    return sum(_RECORD.size + PAGE.itemsize * len(request.table) for request in requests)


class Header(Indirect):
    """Kernels reach everything through it, so a step that is prepared or captured outlives any move."""

    __slots__ = ("is_captured",)
    is_captured: bool  # A graph may advance the device's lengths at any time.

    @classmethod
    def at(cls, place: Place) -> "Header":
        view = place.allocate(_HEADER.size)
        header = cls(view.array, view.library, view.address, view.shape, view.strides, view.dtype, view.device)
        header.targets, header.is_captured = (), False
        return header


class State:
    """`requests` are as they were sent. Each is now `lengths + advanced` long, or at most that unless `is_exact`."""

    def __init__(
        self,
        geometry: Geometry,
        place: Place,
        header: Header,
        requests: Sequence[Request] = (),
        chunks: Sequence[View] = (),
        control: View | None = None,
        reserved: int = 0,
    ) -> None:
        self.geometry, self.place, self.header = geometry, place, header
        self.requests, self.chunks, self.control, self.reserved = tuple(requests), tuple(chunks), control, reserved
        self.limits: Lengths = np.array([request.limit for request in requests], np.int64)
        self.longest_limit = int(self.limits.max(initial=0))
        self.is_sent = False
        self._start_from(np.array([request.length for request in requests], np.int64))

    def _start_from(self, lengths: Lengths) -> None:
        self.lengths, self.advanced, self.is_exact = lengths, 0, True
        self.longest = int(lengths.max(initial=0))
        self.room = int((self.limits - lengths).min(initial=2**30))  # Every request can advance this far.

    def at(self, lengths: Lengths) -> "State":
        """The state after steps that have led to those lengths."""
        after = State.__new__(State)
        after.__dict__.update(self.__dict__)
        after._start_from(lengths)
        return after

    def has_room(self, tokens: int, is_counted_on_gpu: bool) -> bool:
        """Whether a step surely fits, without asking the device.

        Steps whose counts only the GPU has may follow each other unchecked, since each advances at most `tokens`. Any
        other step must first learn whether the GPU has refused one of those.
        """
        is_current = self.is_sent and (self.is_exact or is_counted_on_gpu) and not self.header.is_captured
        return is_current and self.advanced + tokens <= self.room

    @property
    def is_known(self) -> bool:
        return self.is_exact and not self.header.is_captured

    @property
    def arrays(self) -> list[View]:
        """All that it holds besides the header."""
        return [*self.chunks, *filter(None, [self.control, *(request.residual for request in self.requests)])]

    @property
    def nbytes(self) -> int:
        return self.header.nbytes + sum(view.nbytes for view in self.arrays)

    def current_requests(self) -> list[Request]:
        lengths = (self.lengths + self.advanced).tolist()
        return [request.grown(length, self.geometry) for request, length in zip(self.requests, lengths, strict=True)]

    def send(self, before: "State | None" = None) -> None:
        """Uploads the state, less what the device already has from `before`."""
        old = before.requests if before and before.is_sent and before.control is self.control else ()
        is_in_place = len(old) == len(self.requests) > 0
        base = self.control.address if self.control else 0
        records, table = [], base + _RECORD.size * len(self.requests)
        for each in self.requests:
            residual = each.residual.address if each.residual else 0
            records.append(_RECORD.pack(*each[:5], len(each.table), each.slots, table, residual))
            table += each.table.nbytes
        if not is_in_place or any(a.table is not b.table for a, b in zip(self.requests, old, strict=True)):
            records += [each.table.tobytes() for each in self.requests]
        if self.control:
            self.place.write(self.control, np.frombuffer(b"".join(records), np.uint8))
        if not is_in_place:
            self.clear_header()
        self.header.targets = self.arrays
        if self.header.is_captured:  # The graph may be replayed on any stream.
            self.place.wait_for_every_stream()
        self.is_sent = True

    def clear_header(self) -> None:
        content = _HEADER.pack(self.control.address if self.control else 0, len(self.requests), 0, 0)
        self.place.write(self.header, np.frombuffer(content, np.uint8))

    def read_back(self) -> tuple[Lengths, bool]:
        """The device's lengths, and whether it has refused a step."""
        if self.header.is_captured:
            self.place.wait_for_every_stream()
        if not self.control or not self.requests:
            return self.lengths, False
        records = self.place.read(part(self.control, 0, (len(self.requests), _RECORD.size)))
        _, _, has_failed, _ = _HEADER.unpack(self.place.read(self.header).tobytes())
        return records.view("<i4")[:, 0].astype(np.int64), bool(has_failed)
