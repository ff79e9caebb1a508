"""Tensor-core instructions.

One rule gives every layout. A register across a warp is a tile of 8 rows of 16 bytes: lane `4 * row + column` holds
bytes `4 * column` onward of its row. A is tiled down its 16 rows first and then along K, B is stored transposed, and an
accumulator of 32-bit values spends two registers on each tile of 8 x 8, one for the even columns and one for the odd.
"""

import numpy as np

from qgen.sim.isa.numerics import narrow, widen
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import address_reader, elements, reader, readers, writer
from qgen.sim.isa.transfer import count_shared, shared_offsets, take_space
from qgen.sim.isa.warp import require_whole_warps
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import WARP, Array, Instruction, Register, Unsupported

_ROW_BYTES = 16
_ROW = np.dtype(np.complex128)  # Moves a tile's row as one element.
ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "s8": 1, "u8": 1, "e4m3": 1, "e5m2": 1}
_KEPT_FRAGMENTS = 24


def _transposed(tiles: Array) -> Array:
    return tiles.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(np.uint32)


@instruction("movmatrix")
def _move_matrix(op: Opcode) -> Builder:
    for word in ("sync", "aligned", "m8n8", "trans"):
        op.need(word)

    def build(ins: Instruction) -> Step:
        write, read = writer(ins.operands[0], "b32", ins), reader(ins.operands[1], "b32")

        def step(m: Machine) -> None:
            require_whole_warps(m)
            write(m, _transposed(m.full(read(m))))

        return step

    return build


@instruction("ldmatrix", "stmatrix")
def _transfer_matrix(op: Opcode) -> Builder:
    for word in ("sync", "aligned", "m8n8"):
        op.need(word)
    count, transposes, space = int(op.need("x1", "x2", "x4")[1]), op.take("trans"), take_space(op)
    loads = op.name == "ldmatrix"
    if op.type != "b16":
        raise Unsupported("the simulator moves only matrices of .b16")

    def build(ins: Instruction) -> Step:
        parts = elements(ins.operands[not loads])
        address = address_reader(ins.operands[loads], wraps=space == "shared")
        inputs = readers(parts, *["b32"] * count)
        writes = [writer(part, "b32", ins) for part in parts if loads]

        def rows(m: Machine) -> tuple[Array, Array, Array | slice]:
            """The rows' addresses, the lanes that give them, and the active warps."""
            require_whole_warps(m)
            lanes = m.lanes()
            warps = slice(None) if m.mask is None else lanes[::WARP] // WARP
            lanes = lanes.reshape(-1, WARP)[:, : 8 * count].ravel()
            return shared_offsets(m.active(address(m), lanes), space), lanes, warps

        def load(m: Machine) -> None:
            addresses, lanes, warps = rows(m)
            data = m.shared.load(addresses, lanes, _ROW_BYTES, by_warp=True)
            count_shared(m, ins, addresses, lanes, _ROW_BYTES)
            data = _transposed(data) if transposes else data.view(np.uint32)
            tiles = np.zeros((count, m.size // WARP, WARP), np.uint32)
            tiles[:, warps] = data.reshape(-1, count, WARP).transpose(1, 0, 2)
            for write, tile in zip(writes, tiles, strict=True):
                write(m, tile.ravel())

        def store(m: Machine) -> None:
            addresses, lanes, warps = rows(m)
            data = np.stack([m.full(read(m)).reshape(-1, WARP)[warps] for read in inputs], axis=1).ravel()
            m.shared.store(addresses, lanes, _ROW_BYTES, (_transposed(data) if transposes else data).view(np.uint8))
            count_shared(m, ins, addresses, lanes, _ROW_BYTES)

        return load if loads else store

    return build


def values(raw: Array, name: str) -> Array:
    if name == "tf32":
        return (raw.view(np.uint32) & 0xFFFF_E000).view(np.float32)
    if name in ("s8", "u8"):
        return raw.view(np.int8 if name == "s8" else np.uint8).astype(np.float32)
    return widen(raw.view(f"u{ELEMENT_BYTES[name]}"), name)


def fragment_matrix(m: Machine, slots: list[int], registers: list[Array], name: str, height: int) -> Array:
    """[warp, 8 * height, K] in f32. Kernels use an operand several times running, so recent ones are kept."""
    held = [m.registers[slot] for slot in slots]
    key = (name, height, len(registers), *map(id, held))
    if key in m.fragments:
        return m.fragments[key][1]
    warps = m.size // WARP
    tiles = np.empty((warps, height, 8, len(registers) // height), _ROW)
    for index, register in enumerate(registers):
        tiles[:, index % height, :, index // height] = m.full(register).view(_ROW).reshape(warps, 8)
    matrix = values(tiles.ravel(), name).reshape(warps, 8 * height, -1)
    if len(slots) == len(registers):
        if len(m.fragments) >= _KEPT_FRAGMENTS:
            del m.fragments[next(iter(m.fragments))]
        m.fragments[key] = (held, matrix)  # Holding the arrays keeps their ids from being used again.
    return matrix


@instruction("mma")
def _multiply_accumulate(op: Opcode) -> Builder:
    for word in ("sync", "aligned", "row", "col"):
        op.need(word)
    depth = int(op.need("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32").partition("k")[2])
    saturates = op.take("satfinite")
    eight_bit = [name for name in (op.take("e4m3", "e5m2"), op.take("e4m3", "e5m2")) if name]
    types = [*op.types[:1], *eight_bit, *op.types[1:]]
    if len(types) != 4 or types[0] != types[3] or not {types[1], types[2]} <= ELEMENT_BYTES.keys():
        raise Unsupported("the simulator has no mma of these types")
    total, a_type, b_type, _ = types
    tiles = depth * ELEMENT_BYTES[a_type] // _ROW_BYTES
    held, count = ("b32", 2) if total == "f16" else (total, 4)

    def build(ins: Instruction) -> Step:
        d, a, b, c = map(elements, ins.operands)
        writes = [writer(part, held, ins) for part, _ in zip(d, range(count), strict=True)]
        read_a, read_b = readers(a, *["b32"] * 2 * tiles), readers(b, *["b32"] * tiles)
        read_c = readers(c, *[held] * count)
        a_slots, b_slots = ([part.slot for part in parts if isinstance(part, Register)] for parts in (a, b))

        def step(m: Machine) -> None:
            require_whole_warps(m)
            left = fragment_matrix(m, a_slots, [read(m) for read in read_a], a_type, 2)
            right = fragment_matrix(m, b_slots, [read(m) for read in read_b], b_type, 1)
            product = left @ right.transpose(0, 2, 1)  # Integer sums stay below 2^24, so f32 is exact for them.
            addends = [read(m) for read in read_c]
            if total == "f16":
                halves = product.reshape(-1, 2, 64).transpose(1, 0, 2).reshape(2, -1)
                for write, half, addend in zip(writes, halves, addends, strict=True):
                    write(m, narrow(half + values(m.full(addend), "f16"), "f16").view(np.uint32))
                return
            parts = product.reshape(-1, 2, WARP, 2).transpose(1, 3, 0, 2).reshape(4, -1)
            for write, part, addend in zip(writes, parts, addends, strict=True):
                if total == "f32":
                    write(m, part + addend)
                else:
                    exact = part.astype(np.int64) + addend
                    write(m, (exact.clip(-(2**31), 2**31 - 1) if saturates else exact).astype(np.int32))

        return step

    return build
