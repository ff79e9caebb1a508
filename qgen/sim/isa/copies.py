"""cp.async. The data lands at once, and touching it is a fault until its thread or an mbarrier has waited."""

import numpy as np

from qgen.sim.arrays import grouped
from qgen.sim.isa.mbarrier import MBarrierOperand, mbarrier_space
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import address_reader, reader
from qgen.sim.isa.transfer import access_form, count_shared
from qgen.sim.machine import AsyncCopy, Machine, Step
from qgen.sim.memory import check_alignment, require
from qgen.sim.syntax import Array, Instruction, Negated, Register, Unsupported


@instruction("cp")
def _copy_async(op: Opcode) -> Builder:
    op.need("async")
    if op.take("commit_group"):
        return lambda ins: _commit
    if op.take("wait_all"):
        return lambda ins: lambda m: _wait(m, -1)
    if op.take("wait_group"):
        return _build_wait
    if op.take("mbarrier"):
        op.need("arrive")
        return _arrive(mbarrier_space(op), counts=bool(op.take("noinc")))
    only_16 = op.need("ca", "cg") == "cg"
    op.need("shared", "shared::cta")
    op.need("global")
    _, _, policies = access_form(op)

    def build(ins: Instruction) -> Step:
        destination, source, length, *rest = ins.operands[: len(ins.operands) - policies]
        size = int(str(length), 0)
        if size not in ((16,) if only_16 else (4, 8, 16)):
            raise Unsupported(f"it cannot copy {size} bytes")
        to, origin = address_reader(destination, wraps=True), address_reader(source)
        limit = rest[0] if rest else length
        ignores = isinstance(limit, Negated) or (isinstance(limit, Register) and limit.dtype == bool)
        read_limit = reader(limit, "pred" if ignores else "u32")

        def step(m: Machine) -> None:
            lanes = m.lanes()
            wanted = m.active(~read_limit(m) * size if ignores else read_limit(m), lanes)
            sources = m.active(origin(m), lanes)
            rows = _read_padded(m, sources, lanes, size, wanted)
            addresses = m.active(to(m), lanes)
            m.shared.store(addresses, lanes, size, rows.ravel(), "async")
            m.copies.append(AsyncCopy(addresses, lanes, size, m.active(m.commits, lanes)))
            if counters := m.launch.counters:
                count_shared(m, ins, addresses, lanes, size)
                if (reads := wanted > 0).any():
                    m.launch.memory.count(sources[reads], lanes[reads], wanted[reads], writes=False)
                m.async_bytes += size * np.bincount(lanes // m.width, minlength=len(m.async_bytes))
                counters.peak_async_bytes = max(counters.peak_async_bytes, int(m.async_bytes.max()))

        return step

    return build


def _read_padded(m: Machine, addresses: Array, lanes: Array, size: int, wanted: Array) -> Array:
    """Rows of `size` bytes. Each lane reads the first `wanted`; the rest are zero, and may be out of bounds."""
    memory, whole = m.launch.memory, wanted == size
    if whole.all():
        return memory.load(addresses, lanes, size)
    require(wanted <= size, addresses, lanes, f"the source size at {{address}} exceeds the copy's {size} bytes")
    rows = np.zeros((len(lanes), size), np.uint8)
    if whole.any():
        rows[whole] = memory.load(addresses[whole], lanes[whole], size).reshape(-1, size)
    partial = wanted * ~whole
    for byte in range(int(partial.max())):
        part = partial > byte
        check_alignment(addresses[part], lanes[part], size)
        rows[part, byte] = memory.load(addresses[part] + byte, lanes[part], 1)
    return rows


def _commit(m: Machine) -> None:
    m.commits = m.commits + (1 if m.mask is None else m.mask)


def _build_wait(ins: Instruction) -> Step:
    allowed = int(str(ins.operands[0]), 0)
    return lambda m: _wait(m, allowed)


def _arrive(space: str, counts: bool) -> Builder:
    """Leave the thread's copies to an mbarrier's phase. Unless it `counts`, the phase expects one more arrival."""

    def build(ins: Instruction) -> Step:
        target = MBarrierOperand(ins, ins.operands[0], space)

        def step(m: Machine) -> None:
            target.touch(m)
            _complete(m, (m.commits + 1) * m.active_mask(), tracked=True)
            m.ordering.tick()
            for barrier, lanes in target.find(m):
                m.tracked[0, lanes], m.tracked[1, lanes] = m.commits[lanes], m.ordering.now
                barrier.arrive(lanes, counts * len(lanes), m.ordering.release_copies(lanes, m.ordering.now))
            m.progress += 1

        return step

    return build


def _wait(m: Machine, allowed: int) -> None:
    """Complete all but each active lane's newest `allowed` groups. With -1, its uncommitted copies complete too."""
    horizon = m.commits - allowed if m.mask is None else np.where(m.mask, m.commits - allowed, 0)
    _complete(m, horizon)
    if m.mbarriers:
        groups, times = m.tracked
        lanes = np.flatnonzero((groups < horizon) & (times > 0))
        for _, own in grouped(lanes // m.width, lanes):
            m.ordering.acquire(own, m.ordering.release_copies(own, times[own]))


def _complete(m: Machine, horizon: Array, *, tracked: bool = False) -> None:
    pending = []
    for copy in m.copies:
        done = copy.groups < m.active(horizon, copy.lanes)
        count = np.count_nonzero(done)
        if count == 0:
            pending.append(copy)
            continue
        addresses, lanes = copy.addresses, copy.lanes
        if count < len(done):
            pending.append(AsyncCopy(addresses[~done], lanes[~done], copy.size, copy.groups[~done]))
            addresses, lanes = addresses[done], lanes[done]
        m.shared.complete(addresses, lanes, copy.size, tracked=tracked)
        if m.launch.counters:
            m.async_bytes -= copy.size * np.bincount(lanes // m.width, minlength=len(m.async_bytes))
    m.copies = pending
