"""mbarriers. A wait parks its warp, and gives false only when no other warp can move."""

from collections.abc import Iterator

import numpy as np

from qgen.sim.arrays import grouped
from qgen.sim.barriers import MBarrier
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import address_reader, reader, writer
from qgen.sim.isa.transfer import count_shared, shared_offsets
from qgen.sim.machine import Gated, Machine, Reader, Stall, Step
from qgen.sim.memory import require
from qgen.sim.syntax import Array, Fault, Instruction, Operand, Unsupported

_BYTES = 8
_MAX_COUNT = 2**20 - 1
_LIVE = np.uint64(0x7FF7_7FF7_7FF7_7FBA)  # What an mbarrier's bytes hold, so that a store over them shows
_NOT_LIVE = "there is no initialised mbarrier at {address}"


def mbarrier_space(op: Opcode) -> str:
    if op.type != "b64":
        raise Unsupported("an mbarrier is a .b64")
    return "shared" if op.take("shared", "shared::cta") else "generic"


def _counts(m: Machine, count: Reader, lanes: Array) -> Array:
    counts = m.active(count(m), lanes)
    if (wrong := (counts < 1) | (counts > _MAX_COUNT)).any():
        raise Fault(f"a count at an mbarrier must lie between 1 and {_MAX_COUNT}", int(lanes[wrong.argmax()]))
    return counts


class MBarrierOperand:
    def __init__(self, ins: Instruction, operand: Operand, space: str) -> None:
        self.ins, self.space = ins, space
        self.address = address_reader(operand, wraps=space == "shared")

    def addresses(self, m: Machine, lanes: Array) -> Array:
        return shared_offsets(m.active(self.address(m), lanes), self.space)

    def find(self, m: Machine) -> Iterator[tuple[MBarrier, Array]]:
        """Each mbarrier that the active lanes name, with those lanes."""
        lanes = m.lanes()
        for key, own in grouped(lanes // m.width << 32 | self.addresses(m, lanes), lanes):
            block, address = divmod(key, 2**32)
            if (block, address) not in m.mbarriers:
                raise Fault(_NOT_LIVE.format(address=hex(address)), int(own[0]))
            yield m.mbarriers[block, address], own

    def mark(self, m: Machine, value: np.uint64) -> None:
        lanes = m.lanes()
        m.shared.store(self.addresses(m, lanes), lanes, _BYTES, np.full(len(lanes), value).view(np.uint8))

    def touch(self, m: Machine) -> None:
        """Each use reads what mbarrier.init wrote, and so must be ordered after it."""
        lanes = m.lanes()
        addresses = self.addresses(m, lanes)
        require(m.shared.load(addresses, lanes, _BYTES).view(np.uint64) == _LIVE, addresses, lanes, _NOT_LIVE)
        count_shared(m, self.ins, addresses, lanes, 4)


def _initialise(space: str) -> Builder:
    def build(ins: Instruction) -> Step:
        target, count = MBarrierOperand(ins, ins.operands[0], space), reader(ins.operands[1], "u32")

        def step(m: Machine) -> None:
            lanes = m.lanes()
            addresses, counts = target.addresses(m, lanes), _counts(m, count, lanes)
            keys = list(zip((lanes // m.width).tolist(), addresses.tolist(), strict=True))
            fresh = np.array([key not in m.mbarriers for key in keys])
            require(fresh, addresses, lanes, "the mbarrier at {address} is initialised again without mbarrier.inval")
            target.mark(m, _LIVE)
            for key, expected in zip(keys, counts.tolist(), strict=True):
                m.mbarriers[key] = MBarrier(expected, m.ordering)

        return step

    return build


def _invalidate(space: str) -> Builder:
    def build(ins: Instruction) -> Step:
        target = MBarrierOperand(ins, ins.operands[0], space)

        def step(m: Machine) -> None:
            ended = [barrier for barrier, _ in target.find(m)]
            target.mark(m, ~_LIVE)
            m.mbarriers = {key: barrier for key, barrier in m.mbarriers.items() if barrier not in ended}

        return step

    return build


def _arrive(space: str) -> Builder:
    def build(ins: Instruction) -> Step:
        state, place, count = (*ins.operands, "1")[:3]
        write, target, read_count = writer(state, "b64", ins), MBarrierOperand(ins, place, space), reader(count, "u32")

        def step(m: Machine) -> None:
            target.touch(m)
            m.ordering.tick()
            phases = np.zeros(m.size, np.uint64)
            for barrier, lanes in target.find(m):
                phases[lanes] = barrier.phase
                barrier.arrive(lanes, int(_counts(m, read_count, lanes).sum()), m.ordering.release(lanes))
            m.progress += 1
            write(m, phases)

        return step

    return build


def _wait(space: str, by_parity: bool) -> Builder:
    def build(ins: Instruction) -> Step:
        write, target = writer(ins.operands[0], "pred", ins), MBarrierOperand(ins, ins.operands[1], space)
        wanted = reader(ins.operands[2], "u32")

        def poll(m: Machine) -> Iterator[tuple[MBarrier, Array, Array]]:
            for barrier, lanes in target.find(m):
                phases = m.active(wanted(m), lanes)
                if by_parity and phases.max() > 1:
                    raise Fault("the parity of a phase must be 0 or 1", int(lanes[phases.argmax()]))
                yield barrier, lanes, phases & 1 != barrier.phase & 1

        def gate(m: Machine) -> Iterator[Stall]:
            for barrier, lanes, complete in poll(m):
                if len(stalled := lanes[~complete & ~m.timed_out[lanes]]):
                    lacks = f"lacks {barrier.pending} of its {barrier.expected} arrivals"
                    yield Stall(stalled, f"phase {barrier.phase} of the mbarrier {lacks}")
                m.timed_out[lanes] = False

        def step(m: Machine) -> None:
            target.touch(m)
            passed = np.zeros(m.size, bool)
            for barrier, lanes, complete in poll(m):
                if complete.any():
                    barrier.observe(lanes[complete])
                    passed[lanes] = complete
                    m.progress += 1
            write(m, passed)

        return Gated(step, gate)

    return build


@instruction("mbarrier")
def _mbarrier(op: Opcode) -> Builder:
    action, space = op.need("init", "inval", "arrive", "try_wait", "test_wait"), mbarrier_space(op)
    if action in ("init", "inval"):
        return _initialise(space) if action == "init" else _invalidate(space)
    op.ignore("cta", "release" if action == "arrive" else "acquire")
    return _arrive(space) if action == "arrive" else _wait(space, bool(op.take("parity")))
