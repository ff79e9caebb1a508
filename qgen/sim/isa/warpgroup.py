"""Hopper's instructions for a warpgroup of four warps: wgmma and setmaxnreg.

A wgmma takes effect at once. Touching its registers or its shared memory is a fault until its wait.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import prod

import numpy as np

from qgen.sim.arrays import grouped
from qgen.sim.clocks import OVER
from qgen.sim.isa.matrix import ELEMENT_BYTES, fragment_matrix, values
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import elements, reader, readers
from qgen.sim.machine import Gated, Machine, Stall, Step
from qgen.sim.products import Product
from qgen.sim.syntax import WARP, WARPGROUP, Array, Fault, Instruction, Register, Unsupported

_ROWS = 64
_DEPTH_BYTES = 32
_CHUNK = 16  # Descriptors and swizzles count in this many bytes.
_SHARED_BYTES_PER_CLOCK = 128
_REGISTER_FILE = 65536


def _absent(m: Machine) -> Array:
    """For each active lane, whether part of its warpgroup is not active."""
    lanes = m.lanes()
    groups = lanes // m.width << 3 | lanes % m.width // WARPGROUP
    absent: Array = np.bincount(groups)[groups] < WARPGROUP
    return absent


def _warpgroups(m: Machine) -> Array:
    """The active lanes, a warpgroup in each row."""
    lanes = m.lanes()
    if (absent := _absent(m)).any():
        raise Fault("divergent warpgroup: all 128 threads must execute this instruction", int(lanes[absent.argmax()]))
    return lanes.reshape(-1, WARPGROUP)


def _gather_warpgroups(m: Machine) -> Iterator[Stall]:
    if (absent := _absent(m)).any():
        yield Stall(m.lanes()[absent], "divergent warpgroup: not all 128 threads reach this instruction")


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, rows: int, transposed: bool) -> Array:
    """Where an operand's 16-byte chunks lie: [row, half of the depth], or if it is transposed [depth, 8 rows]."""
    start, leading, stride = (descriptor >> shift & 0x3FFF for shift in (0, 16, 32))
    width = (1, 8, 4, 2)[descriptor >> 62]
    line, chunk = np.indices((16, rows // 8) if transposed else (rows, 2))
    if transposed and width == 1:
        leading, stride = stride, leading
    chunks = start + line % 8 * width + line // 8 * stride + chunk % width + chunk // width * leading
    swizzled: Array = (chunks ^ chunks >> 3 & width - 1).ravel()
    return swizzled


def _shared_matrix(m: Machine, groups: Array, descriptors: Array, rows: int, name: str, transposed: bool) -> Array:
    """[warpgroup, row, depth] in f32."""
    given = m.full(descriptors)[groups]
    if (differs := given != given[:, :1]).any():
        raise Fault("the threads of a warpgroup give different descriptors", int(groups.flat[differs.argmax()]))
    raw = []
    for lanes, descriptor in zip(groups, given[:, 0].tolist(), strict=True):
        if descriptor >> 49 & 7:
            raise Fault("the simulator has no model of a descriptor's base offset", int(lanes[0]))
        raw.append(m.shared.load_operand(_chunks(descriptor, rows, transposed) * _CHUNK, lanes))
    matrix = values(np.concatenate(raw), name)
    return matrix.reshape(len(groups), -1, rows).swapaxes(1, 2) if transposed else matrix.reshape(len(groups), rows, -1)


def _multiply(op: Opcode) -> Builder:
    types = [*op.types, *filter(None, (op.take("e4m3", "e5m2"), op.take("e4m3", "e5m2")))]
    if len(types) != 3 or types[0] != "f32" or not set(types[1:]) <= {"f16", "bf16", "e4m3", "e5m2"}:
        raise Unsupported("the simulator's wgmma takes f16, bf16, e4m3 or e5m2, and sums in f32")
    _, a_type, b_type = types
    if a_type != b_type and not {a_type, b_type} <= {"e4m3", "e5m2"}:
        raise Unsupported("its operands must both be f16, both bf16, or both of 8 bits")
    depth = _DEPTH_BYTES // ELEMENT_BYTES[a_type]
    shape = op.take(*(f"m64n{columns}k{depth}" for columns in range(8, 257, 8)))
    if not shape:
        raise Unsupported(f"its shape must be m64nNk{depth}, with N a multiple of 8 up to 256")
    columns = int(re.split("[nk]", shape)[1])

    def build(ins: Instruction) -> Step:
        d, a, b, keep, *immediates = ins.operands
        in_registers = isinstance(a, tuple)
        a_scale, b_scale, *flags = (int(str(each), 0) for each in immediates)
        accumulators = [part for part in elements(d) if isinstance(part, Register)]
        fragments = [part for part in elements(a) if isinstance(part, Register) and in_registers]
        if len(accumulators) != columns // 2 or len(flags) != (2 - in_registers if depth == 16 else 0):
            raise ValueError
        if not ({a_scale, b_scale} <= {1, -1} and set(flags) <= {0, 1}):
            raise Unsupported("its scales must be 1 or -1, and its transposes 0 or 1")
        a_transposed, b_transposed = map(bool, [0, 0, *flags][-2:])
        read_a = readers(elements(a), *["b32"] * 4) if in_registers else [reader(a, "b64")]
        read_b, read_keep = reader(b, "b64"), reader(keep, "pred")
        read_d = [reader(part, "f32") for part in accumulators]
        held, a_slots = (frozenset(accumulators), frozenset(fragments)), [part.slot for part in fragments]
        operand_clocks = (columns + _ROWS * (not in_registers)) * _DEPTH_BYTES // _SHARED_BYTES_PER_CLOCK

        def step(m: Machine) -> None:
            groups, products = _warpgroups(m), m.products
            lanes = groups.ravel()
            m.ordering.tick()
            products.issue(
                Product(ins, columns, *held, m.active_mask(), products.lanes(m.mask), products.commits, m.ordering.now)
            )
            if in_registers:
                by_warp = fragment_matrix(m, a_slots, [read(m) for read in read_a], a_type, 2)
                left = by_warp[lanes[::WARP] // WARP].reshape(-1, _ROWS, depth)
            else:
                left = _shared_matrix(m, groups, read_a[0](m), _ROWS, a_type, a_transposed)
            right = _shared_matrix(m, groups, read_b(m), columns, b_type, b_transposed)
            product = (left if a_scale == b_scale else -left) @ right.swapaxes(1, 2)
            # Each warp holds 16 rows, as that many accumulators of mma side by side.
            parts = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
            parts = parts.reshape(columns // 2, -1, WARPGROUP)
            totals, keeps = np.stack([m.full(read(m)) for read in read_d]), m.full(read_keep(m))
            for index, first in enumerate(groups[:, 0].tolist()):
                own = slice(first, first + WARPGROUP)
                totals[:, own] = np.where(keeps[own], totals[:, own] + parts[:, index], parts[:, index])
            for register, total in zip(accumulators, totals, strict=True):
                m.registers[register.slot] = total
            if counters := m.launch.counters:
                line = m.launch.lines[ins]
                line.wgmma_clocks += len(groups) * columns // 2
                line.operand_clocks += len(groups) * operand_clocks
                for block in (groups[:, 0] // m.width).tolist():
                    counters.mma_by_block[m.first_block + block] += columns // 2

        return step

    return build


def _fence(m: Machine) -> None:
    m.products.fence(m.products.lanes(m.mask))


def _commit(m: Machine) -> None:
    _warpgroups(m)
    m.products.commits = m.products.commits + m.active_mask()


def _build_wait(ins: Instruction) -> Step:
    allowed = int(str(ins.operands[0]), 0)
    if allowed < 0:
        raise Unsupported("its count of groups cannot be negative")

    def step(m: Machine) -> None:
        groups, times = _warpgroups(m), m.products.wait(m.active_mask(), allowed)
        for lanes in groups:
            m.ordering.complete_products(lanes, int(times[lanes[0]]))

    return Gated(step, _gather_warpgroups)


@instruction("wgmma")
def _wgmma(op: Opcode) -> Builder:
    op.need("sync")
    op.need("aligned")
    action = op.need("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return _multiply(op)
    if action == "wait_group":
        return _build_wait
    return lambda ins: Gated(_fence, _gather_warpgroups) if action == "fence" else _commit


def _registers_at_launch(m: Machine) -> int:
    """What ptxas gives each thread of a kernel with setmaxnreg: as many as its bounds allow."""
    limits = m.launch.kernel.entry.limits
    if "maxnreg" in limits:
        return limits["maxnreg"][0]
    threads = limits.get("reqntid") or limits.get("maxntid")
    if not threads or "minnctapersm" not in limits:
        message = "ptxas ignores setmaxnreg without .maxnreg, or launch bounds for both threads and blocks"
        raise Fault(message, int(m.lanes()[0]))
    return min(_REGISTER_FILE // (prod(threads) * limits["minnctapersm"][0]) // 8 * 8, 256)


def _check_rivals(m: Machine, warpgroup: Array, change: int) -> None:
    """An increase may overtake one that is not ordered before it. Unless both fit, the other may then wait for ever."""
    first = int(warpgroup[0])
    block = m.all_lanes.reshape(-1, m.width)[first // m.width]
    known = m.ordering.clocks.known_to_all(warpgroup)[OVER, : m.width].reshape(-1, WARP).max(axis=1).repeat(WARP)
    times, peaks = m.raised[:, block]
    rivals = (times >= known) & (peaks > m.extra_registers[block]) & (times > 0) & ~np.isin(block, warpgroup)
    if np.where(rivals, peaks, m.extra_registers[block]).sum() + change * WARPGROUP > 0:
        message = f"nothing orders this increase after that of warpgroup {rivals.argmax() // WARPGROUP}"
        raise Fault(f"registers beyond the pool: {message}, and they do not both fit", first)


def _resize(m: Machine, warpgroup: Array, change: int) -> None:
    first, clocks = int(warpgroup[0]), m.ordering.clocks
    if first in m.resized:
        clocks.require_after(warpgroup, m.resized[first], "a warpgroup must synchronise between two setmaxnreg")
    m.ordering.tick()
    m.resized[first] = clocks.blank()
    m.resized[first][OVER, warpgroup % m.width] = m.ordering.now
    if change > 0:
        _check_rivals(m, warpgroup, change)
        m.raised[0, warpgroup], m.raised[1, warpgroup] = m.ordering.now, m.extra_registers[first] + change
    m.extra_registers[warpgroup] += change
    m.progress += 1


@instruction("setmaxnreg")
def _set_registers(op: Opcode) -> Builder:
    """An increase waits until the block's pool has the registers. Those of a warp that exits do not count."""
    op.need("sync")
    op.need("aligned")
    sign = 1 if op.need("inc", "dec") == "inc" else -1

    def build(ins: Instruction) -> Step:
        count = int(str(ins.operands[0]), 0)
        if count not in range(24, 257, 8):
            raise Unsupported("its count must be a multiple of 8 from 24 to 256")

        def gate(m: Machine) -> Iterator[Stall]:
            yield from _gather_warpgroups(m)
            start, present = _registers_at_launch(m), m.lanes()[~_absent(m)]
            for _, lanes in grouped(present // m.width << 3 | present % m.width // WARPGROUP, present):
                lane = int(lanes[0])
                change = count - start - int(m.extra_registers[lane])
                if change * sign < 0:
                    raise Fault(f"setmaxnreg goes the wrong way from {count - change} registers", lane)
                excess = int(m.extra_registers.reshape(-1, m.width)[lane // m.width].sum()) + change * WARPGROUP
                if excess > 0:
                    pool = start * m.width
                    yield Stall(lanes, f"registers beyond the pool: the block would hold {pool + excess} of {pool}")
                elif change:
                    _resize(m, lanes, change)

        return Gated(lambda m: None, gate)

    return build
