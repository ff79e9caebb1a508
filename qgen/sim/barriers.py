"""The barriers at which specialised warps meet: mbarriers, and a block's named barriers."""

from dataclasses import dataclass, field

import numpy as np

from qgen.sim.clocks import OVER
from qgen.sim.races import Ordering
from qgen.sim.syntax import WARP, WARPGROUP, Array, Fault


class MBarrier:
    def __init__(self, expected: int, ordering: Ordering) -> None:
        self.ordering = ordering
        self.expected = self.pending = expected
        self.phase = 0
        self.gathered = self.completed = ordering.clocks.blank()  # The clocks of this phase and of the last
        self.waits: dict[int, int] = {}  # warpgroup: when it last saw that the last phase was complete

    def arrive(self, lanes: Array, count: int, clock: Array) -> None:
        """A waiter sees only a phase's parity, so each phase must be seen before the next one can complete."""
        lane = int(lanes[0])
        if count > self.pending:
            raise Fault(f"{count} arrivals at an mbarrier whose phase lacks only {self.pending}", lane)
        if self.phase and not self.waits:
            raise Fault("stage reused too early: no thread has waited for the last phase of this mbarrier", lane)
        self.gathered = np.maximum(self.gathered, clock)
        self.pending -= count
        if self.pending:
            return
        threads = self.gathered[OVER, : self.ordering.width]
        for group, time in self.waits.items():
            if threads[group * WARPGROUP :][:WARPGROUP].max() <= time:
                message = f"nothing orders this phase of the mbarrier after warpgroup {group}'s wait for the last"
                raise Fault(f"stage reused too early: {message}", lane)
        self.phase, self.pending, self.completed, self.waits = self.phase + 1, self.expected, self.gathered, {}

    def observe(self, lanes: Array) -> None:
        self.ordering.acquire(lanes, self.completed)
        groups = set((lanes % self.ordering.width // WARPGROUP).tolist())
        self.waits |= dict.fromkeys(groups, self.ordering.now)


@dataclass
class NamedBarrier:
    """One use of a named barrier, until it completes. It counts whole warps."""

    expected: int | None  # Threads. None is all that have not exited.
    clock: Array
    warps: set[int] = field(default_factory=set)
    waiters: list[Array] = field(default_factory=list)
    votes: int = 0

    def arrive(self, lanes: Array, expected: int | None, clock: Array) -> None:
        lane, warps = int(lanes[0]), set((lanes // WARP).tolist())
        if expected != self.expected:
            raise Fault("divergent barrier: its threads give different counts", lane)
        if warps & self.warps:
            raise Fault("the warp arrives at a barrier again before it has completed", min(warps & self.warps) * WARP)
        self.warps |= warps
        if expected is not None and self.arrived > expected:
            raise Fault(f"divergent barrier: {self.arrived} threads arrive, and it counts {expected}", lane)
        self.clock = np.maximum(self.clock, clock)

    @property
    def arrived(self) -> int:
        return WARP * len(self.warps)
