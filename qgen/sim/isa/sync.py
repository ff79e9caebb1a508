"""Barriers, fences and traps."""

import numpy as np

from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import reader, writer
from qgen.sim.isa.transfer import SCOPES
from qgen.sim.isa.warp import ballot, members
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import WARP, Array, Fault, Instruction

_BARRIERS = 16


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


def _meet(m: Machine, name: Array, count: Array | None) -> Array:
    """Pass a barrier. Returns a number for each active lane, equal for those that met."""
    lanes = m.lanes()
    names, blocks = m.active(name, lanes), lanes // m.width
    if names.max() >= _BARRIERS:
        raise Fault(f"a block has only {_BARRIERS} barriers", int(lanes[names.argmax()]))
    groups: Array = blocks * _BARRIERS + names
    if count is not None and (m.active(count, lanes) != m.width).any():
        warps = np.unique(groups << 32 | lanes // WARP) >> 32
        if (short := WARP * np.bincount(warps)[groups] != m.active(count, lanes)).any():
            raise Fault("divergent barrier: the threads here are not as many as it counts", int(lanes[short.argmax()]))
        if m.mask is not None:
            m.converge(ballot(m.mask) != 0, "divergent barrier: a thread of the warp does not reach it")
        m.ordering.sync_groups(lanes, groups)
        return groups
    if len(name) > 1 and (split := (np.diff(blocks) == 0) & (np.diff(names) != 0)).any():
        raise Fault("divergent barrier: the threads of a block name different barriers", int(lanes[split.argmax() + 1]))
    if m.mask is not None:
        needed = m.mask.reshape(-1, m.width).any(axis=1).repeat(m.width)
        m.converge(needed, "divergent barrier: a thread of the block does not reach it")
    m.ordering.sync_blocks(m.mask)
    return groups


@instruction("bar", "barrier")
def _barrier(op: Opcode) -> Builder:
    op.ignore("cta", "aligned")
    reduces = op.need("sync", "red") == "red"
    if op.take("warp"):
        return _build_warp_barrier
    reduction = op.need("popc", "and", "or") if reduces else ""

    def build(ins: Instruction) -> Step:
        name, *count = (reader(operand, "u32") for operand in (ins.operands[1:-1] if reduces else ins.operands))
        write = writer(ins.operands[0], op.type, ins) if reduces else None
        flag = reader(ins.operands[-1] if reduces else "0", "pred")
        plain = ins.operands == ["0"]

        def step(m: Machine) -> None:
            if plain and m.mask is None:
                m.ordering.sync_blocks(None)
                return
            groups = _meet(m, name(m), count[0](m) if count else None)
            if write:
                lanes = m.lanes()
                flags, votes = m.active(flag(m), lanes), np.zeros(m.size, np.uint32)
                votes[lanes] = np.bincount(groups, ~flags if reduction == "and" else flags)[groups]
                write(m, votes if reduction == "popc" else votes == 0 if reduction == "and" else votes > 0)

        return step

    return build


@instruction("fence", "membar")
def _fence(op: Opcode) -> Builder:
    op.ignore("sc", "acq_rel", "acquire", "release")
    if op.need("gl", *SCOPES) in ("cta", "cluster"):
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
