"""Barriers, fences and traps."""

from collections.abc import Iterator

import numpy as np

from qgen.sim.isa import named
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import reader, readers, writer
from qgen.sim.isa.transfer import SCOPES
from qgen.sim.isa.warp import ballot, members
from qgen.sim.machine import Gated, Machine, Stall, Step
from qgen.sim.syntax import WARP, Array, Fault, Instruction


def _build_warp_barrier(ins: Instruction) -> Step:
    membermask = reader(ins.operands[0], "b32")

    def step(m: Machine) -> None:
        taking_part = members(m, membermask(m))
        lanes = m.lanes()
        if len(taking_part) == 1 or (taking_part == ballot(m.alive))[lanes].all():
            m.ordering.sync_warps(m.mask)
        else:
            m.ordering.sync_groups(lanes, lanes // WARP << 32 | taking_part[lanes])

    return step


def _meet_in_lockstep(m: Machine, name: Array) -> Array:
    """Without specialised warps, a block reaches a barrier together. Returns a number for each active lane's."""
    lanes = m.lanes()
    groups = named.barrier_keys(m, name, lanes)
    if len(name) > 1 and (split := (np.diff(lanes // m.width) == 0) & (np.diff(groups) != 0)).any():
        raise Fault("divergent barrier: the threads of a block name different barriers", int(lanes[split.argmax() + 1]))
    if m.mask is not None:
        needed = m.mask.reshape(-1, m.width).any(axis=1).repeat(m.width)
        m.converge(needed, "divergent barrier: a thread of the block does not reach it")
    m.ordering.sync_blocks(m.mask)
    return groups


def _build_arrive(ins: Instruction) -> Step:
    name, count = readers(ins.operands, "u32", "u32")
    return lambda m: named.arrive(m, name(m), count(m))


@instruction("bar", "barrier")
def _barrier(op: Opcode) -> Builder:
    op.ignore("cta", "aligned")
    if op.take("arrive"):
        return _build_arrive
    reduces = op.need("sync", "red") == "red"
    if op.take("warp"):
        return _build_warp_barrier
    reduction = op.need("popc", "and", "or") if reduces else ""

    def build(ins: Instruction) -> Step:
        name, *count = (reader(operand, "u32") for operand in (ins.operands[1:-1] if reduces else ins.operands))
        write = writer(ins.operands[0], op.type, ins) if reduces else None
        flag = reader(ins.operands[-1] if reduces else "0", "pred")
        plain = ins.operands == ["0"]

        def votes(m: Machine) -> Array:
            return ~flag(m) if reduction == "and" else flag(m)

        def gate(m: Machine) -> Iterator[Stall]:
            named.arrive(m, name(m), count[0](m) if count else None, votes(m), reduces)
            return named.stalls(m, name(m))

        def step(m: Machine) -> None:
            if m.launch.kernel.specialised:
                m.at_barrier[m.lanes()] = False
            elif plain and m.mask is None:
                m.ordering.sync_blocks(None)
            else:
                groups = _meet_in_lockstep(m, name(m))
                if write:
                    lanes = m.lanes()
                    m.tally[lanes] = np.bincount(groups, m.active(votes(m), lanes))[groups]
            if write:
                write(m, m.tally.copy() if reduction == "popc" else m.tally == 0 if reduction == "and" else m.tally > 0)

        return Gated(step, gate)

    return build


@instruction("fence", "membar")
def _fence(op: Opcode) -> Builder:
    if op.take("proxy"):
        op.need("async")
        op.ignore("shared::cta", "shared::cluster")
        return lambda ins: lambda m: m.ordering.proxy_fence(m.lanes())
    op.ignore("sc", "acq_rel", "release", "mbarrier_init")
    scope = op.need("gl", *SCOPES)
    if op.take("acquire") or scope in ("cta", "cluster"):
        return lambda ins: lambda m: None
    return lambda ins: lambda m: m.ordering.fence(m.mask)


@instruction("nanosleep")
def _sleep(op: Opcode) -> Builder:
    return lambda ins: lambda m: None


@instruction("trap")
def _trap(op: Opcode) -> Builder:
    def build(ins: Instruction) -> Step:
        def step(m: Machine) -> None:
            raise Fault("the kernel trapped", int(m.lanes()[0]))

        return step

    return build
