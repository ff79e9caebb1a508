"""The named barriers of a kernel with specialised warps, which may meet at one from different branches."""

from collections.abc import Iterator

import numpy as np

from qgen.sim.arrays import grouped
from qgen.sim.barriers import NamedBarrier
from qgen.sim.isa.warp import ballot
from qgen.sim.machine import Machine, Stall
from qgen.sim.syntax import WARP, Array, Fault

_BARRIERS = 16


def barrier_keys(m: Machine, name: Array, lanes: Array) -> Array:
    """A number for each lane, equal for those that name the same barrier of the same block."""
    names = m.active(name, lanes)
    if names.max() >= _BARRIERS:
        raise Fault(f"a block has only {_BARRIERS} barriers", int(lanes[names.argmax()]))
    keys: Array = lanes // m.width * _BARRIERS + names
    return keys


def arrive(m: Machine, name: Array, count: Array | None, votes: Array | None = None, reduces: bool = False) -> None:
    """The lanes that are not at a barrier yet arrive. If they bring `votes`, they stay until it completes."""
    if m.mask is not None:
        m.converge(ballot(m.mask) != 0, "divergent barrier: a thread of the warp does not reach it")
    lanes = m.lanes()
    lanes = lanes[~m.at_barrier[lanes]]
    if not len(lanes):
        return
    m.ordering.tick()
    m.progress += 1
    keys = barrier_keys(m, name, lanes)
    if (split := (np.diff(lanes // WARP) == 0) & (np.diff(keys) != 0)).any():
        raise Fault("divergent barrier: the threads of a warp name different barriers", int(lanes[split.argmax() + 1]))
    for key, own in grouped(keys, lanes):
        counts = np.full(len(own), m.width) if count is None else m.active(count, own)
        expected = int(counts[0])
        if expected % WARP or not expected:
            raise Fault(f"a barrier counts whole warps, not {expected} threads", int(own[0]))
        if key in m.last_uses:
            message = f"nothing orders this arrival after the last use of barrier {key % _BARRIERS}, so they could mix"
            m.ordering.clocks.require_after(own, m.last_uses[key], message)
        barrier = m.barriers.setdefault(key, NamedBarrier(expected, reduces, m.ordering.clocks.blank()))
        barrier.arrive(own, counts, reduces, m.ordering.release(own))
        barrier.counted |= count is not None
        if votes is not None:
            barrier.waiters.append(own)
            barrier.votes += int(np.count_nonzero(m.active(votes, own)))
            m.at_barrier[own], m.tally[own] = True, -1
        _complete(m, key)


def _needed(m: Machine, key: int) -> int:
    if m.barriers[key].counted:
        return m.barriers[key].expected
    alive = m.alive.reshape(-1, m.width // WARP, WARP)[key // _BARRIERS]
    return WARP * int(np.count_nonzero(alive.any(axis=1)))


def _complete(m: Machine, key: int) -> None:
    if m.barriers[key].arrived < _needed(m, key):
        return
    barrier = m.barriers.pop(key)
    block = m.all_lanes.reshape(-1, m.width)[key // _BARRIERS]
    if not barrier.counted and len(exited := block[~m.alive[block]]):
        m.ordering.tick()
        barrier.clock = np.maximum(barrier.clock, m.ordering.release(exited))
    m.last_uses[key] = barrier.clock
    for lanes in barrier.waiters:
        m.ordering.acquire(lanes, barrier.clock)
        m.tally[lanes] = barrier.votes
    m.progress += 1


def stalls(m: Machine, name: Array) -> Iterator[Stall]:
    """The active lanes whose barrier has not completed. One for the whole block may have, by the exit of a warp."""
    lanes = m.lanes()
    for key, own in grouped(barrier_keys(m, name, lanes), lanes):
        if key in m.barriers:
            _complete(m, key)
        if len(stalled := own[m.tally[own] < 0]):
            present = f"{m.barriers[key].arrived} of its {_needed(m, key)} threads, not as many as it counts"
            has_rival = any(other != key and other // _BARRIERS == key // _BARRIERS for other in m.barriers)
            cause = " (the block's threads name different barriers)" * has_rival
            yield Stall(stalled, f"barrier {key % _BARRIERS} has only {present}{cause}")
