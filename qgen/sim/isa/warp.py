"""Instructions in which the lanes of a warp exchange values."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import elements, reader, readers, writer
from qgen.sim.machine import Machine, Reader, Step
from qgen.sim.memory import poison
from qgen.sim.syntax import DTYPES, WARP, Array, Fault, Instruction

ALL = 0xFFFF_FFFF
_LANES = np.arange(WARP, dtype=np.uint32)
_BITS = np.uint32(1) << _LANES


def ballot(flags: Array) -> Array:
    """For each lane, the flags of its warp as 32 bits."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(WARP)


def _unpacked(words: Array) -> Array:
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


def _whole_warps(mask: Array) -> bool:
    return bool(np.count_nonzero(mask) == WARP * np.count_nonzero(np.packbits(mask).view(np.uint32)))


def members(m: Machine, membermask: Array) -> Array:
    """Check a membermask, and return for each lane the lanes that take part with it: one ALL if all of them do."""
    if len(membermask) == 1 and membermask[0] == ALL and (m.mask is None or _whole_warps(m.mask)):
        return membermask
    active = np.ones(m.size, bool) if m.mask is None else m.mask
    masks = (m.full(membermask) * active).reshape(-1, WARP)
    if (absent := active & (masks & _BITS == 0).ravel()).any():
        raise Fault("the thread is not in its own membermask", int(absent.argmax()))
    named = _unpacked(np.bitwise_or.reduce(masks, axis=1))
    m.converge(named, "divergent warp: the membermask names a thread that does not execute this instruction")
    taking_part: Array = masks.ravel() & ballot(active)
    if len(membermask) > 1:
        rows = taking_part.reshape(-1, WARP)
        differs = _unpacked(taking_part).reshape(-1, WARP, WARP) & (rows[:, :, None] != rows[:, None, :])
        if differs.any():
            raise Fault("the threads in a membermask do not all give the same one", int(differs.argmax()) // WARP)
    return taking_part


def require_whole_warps(m: Machine) -> None:
    if m.mask is not None and not _whole_warps(m.mask):
        missing = (ballot(m.mask) != 0) & ~m.mask
        raise Fault("divergent warp: all 32 threads must execute this instruction", int(missing.argmax()))


def _sources(mode: str, lane: Array, b: Array | int, c: Array | int) -> tuple[Array, Array]:
    """The lane that each lane of a shuffle reads, and whether the one that it asked for was in range."""
    b, segment = b & 31, c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    if mode == "idx":
        source = lane & segment | b & ~segment
    else:
        source = lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid


@lru_cache(maxsize=128)
def _uniform_sources(mode: str, size: int, b: int, c: int) -> tuple[Array, Array]:
    lanes = np.arange(size)
    source, valid = _sources(mode, lanes & 31, b, c)
    return lanes & ~31 | source, valid


@instruction("shfl")
def _shuffle(op: Opcode) -> Builder:
    op.need("sync")
    mode, type_name = op.need("up", "down", "bfly", "idx"), op.type
    undefined = poison(1, DTYPES["b32"])

    def build(ins: Instruction) -> Step:
        result, flag = (*elements(ins.operands[0]), "_")[:2]
        write, write_flag = writer(result, type_name, ins), writer(flag, "pred", ins)
        value, lane, clamp, membermask = readers(ins.operands[1:], "b32", "s32", "s32", "b32")

        def step(m: Machine) -> None:
            taking_part, b, c = members(m, membermask(m)), lane(m), clamp(m)
            if len(b) == len(c) == 1:
                source, valid = _uniform_sources(mode, m.size, int(b[0]), int(c[0]))
            else:
                source, valid = _sources(mode, m.all_lanes & 31, b, c)
                source |= m.all_lanes & ~31
            values = m.full(value(m)).take(source)
            if len(taking_part) > 1:
                values = np.where(taking_part >> (source & 31) & 1, values, undefined)
            write(m, values)
            write_flag(m, valid)

        return step

    return build


def _collective(function: Callable[..., tuple[Array, ...]], results: tuple[str, ...], *sources: str) -> Builder:
    """An instruction `d|p, sources..., membermask`. The function takes each lane's members, then the sources."""

    def build(ins: Instruction) -> Step:
        writes = [writer(part, name, ins) for part, name in zip(elements(ins.operands[0]), results, strict=False)]
        inputs: list[Reader] = readers(ins.operands[1:-1], *sources)
        membermask = reader(ins.operands[-1], "b32")

        def step(m: Machine) -> None:
            taking_part = m.full(members(m, membermask(m)))
            for write, values in zip(writes, function(taking_part, *[m.full(f(m)) for f in inputs]), strict=False):
                write(m, values)

        return step

    return build


@instruction("vote")
def _vote(op: Opcode) -> Builder:
    op.need("sync")
    mode = op.need("all", "any", "uni", "ballot")

    def vote(taking_part: Array, flags: Array) -> tuple[Array]:
        votes = ballot(flags) & taking_part
        every, some = votes == taking_part, votes != 0
        return ({"all": every, "any": some, "uni": every | ~some, "ballot": votes}[mode],)

    return _collective(vote, (op.type,), "pred")


@instruction("match")
def _match(op: Opcode) -> Builder:
    op.need("sync")
    mode = op.need("any", "all")

    def match(taking_part: Array, values: Array) -> tuple[Array, ...]:
        rows = values.reshape(-1, WARP)
        same = np.packbits(rows[:, :, None] == rows[:, None, :], bitorder="little").view(np.uint32) & taking_part
        return (same,) if mode == "any" else (same * (same == taking_part), same == taking_part)

    return _collective(match, ("b32", "pred"), op.type)


REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("redux", on="integer")
def _reduce(op: Opcode) -> Builder:
    op.need("sync")
    name, dtype = op.need(*REDUCTIONS), DTYPES[op.type]
    function, info = REDUCTIONS[name], np.iinfo(dtype)
    neutral = dtype.type({"min": info.max, "max": info.min, "and": info.max}.get(name, 0))

    def reduce(taking_part: Array, values: Array) -> tuple[Array]:
        if (taking_part == ALL).all():
            return (function.reduce(values.reshape(-1, WARP), axis=1, dtype=dtype).repeat(WARP),)
        table = np.where(_unpacked(taking_part).reshape(-1, WARP, WARP), values.reshape(-1, 1, WARP), neutral)
        return (function.reduce(table, axis=2, dtype=dtype).ravel(),)

    return _collective(reduce, (op.type,), op.type)


@instruction("elect")
def _elect(op: Opcode) -> Builder:
    op.need("sync")

    def elect(taking_part: Array) -> tuple[Array, Array]:
        leader = np.bitwise_count(~taking_part & taking_part - 1).astype(np.uint32)
        return leader, (leader.reshape(-1, WARP) == _LANES).ravel()

    return _collective(elect, ("b32", "pred"))


@instruction("activemask")
def _active_mask(op: Opcode) -> Builder:
    def build(ins: Instruction) -> Step:
        write = writer(ins.operands[0], op.type, ins)
        return lambda m: write(m, np.array([ALL], np.uint32) if m.mask is None else ballot(m.mask))

    return build
