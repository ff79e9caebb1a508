"""The barriers at which specialised warps meet: mbarriers, and a block's named barriers."""

from dataclasses import dataclass, field

import numpy as np

from qgen.sim.clocks import OVER
from qgen.sim.races import Ordering
from qgen.sim.syntax import WARP, WARPGROUP, Array, Fault

_REUSED = "stage reused too early"


class MBarrier:
    """Arrivals name no phase, and waits only its parity. So each must be ordered into the phase that it falls in."""

    def __init__(self, expected: int, ordering: Ordering) -> None:
        self.ordering, self.clocks = ordering, ordering.clocks
        self.expected = self.pending = expected
        self.phase = 0
        self.gathered = self.last = self.before_last = self.clocks.blank()  # The clocks of the latest three phases
        self.waits: dict[int, int] = {}  # warp: when it last saw that the last phase was complete
        self.added = np.zeros(ordering.width, np.int64)  # When each thread raised this phase's count for its copies

    def arrive(self, lanes: Array, count: int, clock: Array) -> None:
        """A count of 0 is for copies that raise the pending count, and lower it again when they land."""
        lane = int(lanes[0])
        if count > self.pending:
            raise Fault(f"{count} arrivals at an mbarrier whose phase lacks only {self.pending}", lane)
        if self.phase and not self.waits:
            raise Fault(f"{_REUSED}: no thread has waited for the last phase of this mbarrier", lane)
        self.clocks.require_after(lanes, self.last, f"{_REUSED}: this arrival could count for the phase before")
        self.added[lanes % self.ordering.width] = 0 if count else self.ordering.now
        self.gathered = np.maximum(self.gathered, clock)
        self.pending -= count
        if not self.pending:
            self._complete(lane)

    def _complete(self, lane: int) -> None:
        over = self.gathered[OVER]
        if (late := (self.added > 0) & (self.added >= over[: self.ordering.width])).any():
            message = f"this phase could complete before the cp.async.mbarrier.arrive of thread {late.argmax()}"
            raise Fault(message, lane)
        for warp, time in self.waits.items():
            # A wgmma that has completed shows that all four warps got as far as it.
            if max(over[warp * WARP :][:WARP].max(), over[self.clocks.products + warp * WARP // WARPGROUP]) <= time:
                message = f"nothing orders this phase of the mbarrier after warp {warp}'s wait for the last"
                raise Fault(f"{_REUSED}: {message}", lane)
        self.phase, self.pending, self.waits, self.added[:] = self.phase + 1, self.expected, {}, 0
        self.last, self.before_last = self.gathered, self.last

    def observe(self, lanes: Array) -> None:
        message = f"this wait could pass too early: nothing orders it after phase {self.phase - 2} of the mbarrier"
        self.clocks.require_after(lanes, self.before_last, message)
        self.ordering.acquire(lanes, self.last)
        self.waits |= dict.fromkeys((lanes % self.ordering.width // WARP).tolist(), self.ordering.now)


@dataclass
class NamedBarrier:
    """One use of a named barrier, until it completes. It counts whole warps."""

    expected: int  # Threads
    reduces: bool
    clock: Array
    warps: set[int] = field(default_factory=set)
    waiters: list[Array] = field(default_factory=list)
    votes: int = 0
    counted: bool = False  # Unless an arrival gives a count, the barrier does not wait for warps that have exited.

    def arrive(self, lanes: Array, counts: Array, reduces: bool, clock: Array) -> None:
        lane, warps = int(lanes[0]), set((lanes // WARP).tolist())
        if (counts != self.expected).any():
            raise Fault("divergent barrier: its threads give different counts", lane)
        if reduces != self.reduces:
            raise Fault("divergent barrier: only some of its threads reduce", lane)
        if warps & self.warps:
            raise Fault("the warp arrives at a barrier again before it has completed", min(warps & self.warps) * WARP)
        self.warps |= warps
        if self.arrived > self.expected:
            raise Fault(f"divergent barrier: {self.arrived} threads arrive, and it counts {self.expected}", lane)
        self.clock = np.maximum(self.clock, clock)

    @property
    def arrived(self) -> int:
        return WARP * len(self.warps)
