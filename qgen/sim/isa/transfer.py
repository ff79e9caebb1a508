"""Loads and stores, and the addresses of the state spaces."""

from collections.abc import Iterator

import numpy as np

from qgen.sim.counters import count_wavefronts
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import address_reader, elements, pure, readers, writer
from qgen.sim.machine import Machine, Step
from qgen.sim.memory import GlobalMemory, Window, check_alignment
from qgen.sim.syntax import DTYPES, Address, Array, Instruction, Operand, Unsupported, Variable

# A generic address carries its window in its top bits. No host address has those set.
_WINDOW_SHIFT = 56
_WINDOWS = {"shared": 0x51, "local": 0x52}
_SPACES = ("global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func")
SCOPES = ("cta", "cluster", "gpu", "sys")
HINTS = (
    *("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", *SCOPES),
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::evict_{when}" for level in ("L1", "L2") for when in ("normal", "unchanged", "first", "last")),
)


def take_space(op: Opcode) -> str:
    return op.take(*_SPACES).partition(":")[0] or "generic"


def shared_offsets(addresses: Array, space: str) -> Array:
    return addresses - (_WINDOWS["shared"] << _WINDOW_SHIFT) if space == "generic" else addresses


def count_shared(m: Machine, ins: Instruction, addresses: Array, lanes: Array, size: int) -> None:
    if m.launch.counters:
        count_wavefronts(m.launch.lines[ins], addresses, lanes, size, may_pair=ins.opcode.startswith("ld."))


def spread(m: Machine, rows: Array, lanes: Array) -> Array:
    """[lane, element] of the active lanes to [element, lane] of all lanes."""
    if len(lanes) == m.size:
        return np.ascontiguousarray(rows.T)
    columns = np.zeros((rows.shape[1], m.size), rows.dtype)
    for column, values in zip(columns, rows.T, strict=True):
        column[lanes] = values
    return columns


def _aligned_pieces(used: int, start: int, size: int) -> list[tuple[int, int]]:
    """The fewest aligned (start, size) that cover just the bytes whose bits are set in `used`."""
    whole, half = (1 << size) - 1, size // 2
    bits = used >> start & whole
    if bits in (0, whole):
        return [(start, size)] if bits else []
    return _aligned_pieces(used, start, half) + _aligned_pieces(used, start + half, half)


class MemoryOperand:
    """The memory operand of an instruction."""

    def __init__(self, ins: Instruction, operand: Operand, space: str, size: int) -> None:
        base = operand.base if isinstance(operand, Address) else None
        self.ins, self.size = ins, size
        self.space = base.space if isinstance(base, Variable) else space
        self.address = address_reader(operand, wraps=self.space == "shared")
        # NVRTC can use a parameter's byte that its own mask calls unused, and ptxas then loads it all the same.
        is_masked = ins.used_bytes and not self.space.startswith("param")
        self.pieces = _aligned_pieces(ins.used_bytes or 0, 0, size) if is_masked else None

    def in_shared(self, addresses: Array) -> Array:
        inside: Array = (addresses >> _WINDOW_SHIFT == _WINDOWS["shared"]) | (self.space == "shared")
        return inside

    def _route(self, m: Machine, addresses: Array) -> Iterator[tuple[Window | GlobalMemory, Array, Array | slice]]:
        """Each memory that the addresses reach, with the addresses in it and the entries that they came from."""
        if self.space != "generic":
            memory = m.shared if self.space == "shared" else m.local if self.space == "local" else m.launch.memory
            yield memory, addresses, slice(None)
            return
        tags = addresses >> _WINDOW_SHIFT
        rest = np.ones(len(tags), bool)
        for window in (m.shared, m.local) if tags.any() else ():
            if (part := tags == _WINDOWS[window.space]).any():
                rest &= ~part
                yield window, addresses[part] - (_WINDOWS[window.space] << _WINDOW_SHIFT), part
        if rest.all():
            yield m.launch.memory, addresses, slice(None)
        elif rest.any():
            yield m.launch.memory, addresses[rest], rest

    def _count(self, m: Machine, memory: Window | GlobalMemory, addresses: Array, lanes: Array, writes: bool) -> None:
        if memory is m.shared:
            count_shared(m, self.ins, addresses, lanes, self.size)
        elif isinstance(memory, GlobalMemory):
            memory.count(addresses, lanes, np.full(len(lanes), self.size), writes=writes)

    def _read(self, memory: Window | GlobalMemory, addresses: Array, lanes: Array, kind: str) -> Array:
        if self.pieces is None:
            return memory.load(addresses, lanes, self.size, kind).reshape(-1, self.size)
        # The bytes that only the compiler asked for may be unwritten, another thread's, or past the array's end.
        check_alignment(addresses, lanes, self.size)
        rows = np.full((len(lanes), self.size), 0xFF, np.uint8)
        for start, size in self.pieces:
            rows[:, start : start + size] = memory.load(addresses + start, lanes, size, kind).reshape(-1, size)
        return rows

    def load(self, m: Machine, addresses: Array, lanes: Array, kind: str = "read") -> Array:
        rows = np.empty((len(lanes), self.size), np.uint8)
        for memory, own, part in self._route(m, addresses):
            loaded = self._read(memory, own, lanes[part], kind)
            if m.launch.counters:
                self._count(m, memory, own, lanes[part], writes=False)
            if isinstance(part, slice):
                return loaded
            rows[part] = loaded
        return rows

    def store(self, m: Machine, addresses: Array, lanes: Array, values: Array, kind: str = "write") -> None:
        rows = values.view(np.uint8).reshape(-1, self.size)
        for memory, own, part in self._route(m, addresses):
            memory.store(own, lanes[part], self.size, rows[part].ravel(), kind)
            if m.launch.counters and not (memory is m.shared and kind == "atomic"):
                self._count(m, memory, own, lanes[part], writes=True)


def access_form(op: Opcode) -> tuple[str, int, int]:
    """The space, the length of the vector, and the number of trailing operands that only give a cache policy."""
    op.ignore(*HINTS)
    return take_space(op), int(op.take("v2", "v4", "v8")[1:] or 1), bool(op.take("L2::cache_hint"))


@instruction("ld", "ldu")
def _load(op: Opcode) -> Builder:
    space, count, _ = access_form(op)
    type_name, dtype = op.type, DTYPES[op.type]
    size = count * dtype.itemsize

    def build(ins: Instruction) -> Step:
        parts, source = elements(ins.operands[0]), ins.operands[1]
        writes = [writer(part, type_name, ins) for part, _ in zip(parts, range(count), strict=True)]
        target = MemoryOperand(ins, source, space, size)

        def load(m: Machine) -> None:
            lanes = m.lanes()
            rows = target.load(m, m.active(target.address(m), lanes), lanes).view(dtype)
            for write, values in zip(writes, spread(m, rows, lanes), strict=True):
                write(m, values)

        if not (isinstance(source, Address) and isinstance(param := source.base, Variable) and param.space == "param"):
            return load
        start = source.offset
        if not 0 <= start <= param.size - size or start % size:
            return load

        def load_param(m: Machine) -> None:
            values = m.launch.params[param][start : start + size].view(dtype)
            for index, write in enumerate(writes):
                write(m, values[index : index + 1])

        return load_param

    return build


@instruction("st")
def _store(op: Opcode) -> Builder:
    space, count, _ = access_form(op)
    type_name, dtype = op.type, DTYPES[op.type]

    def build(ins: Instruction) -> Step:
        target = MemoryOperand(ins, ins.operands[0], space, count * dtype.itemsize)
        inputs = readers(elements(ins.operands[1]), *[type_name] * count)

        def store(m: Machine) -> None:
            lanes = m.lanes()
            rows = np.empty((len(lanes), count), dtype)
            for index, read in enumerate(inputs):
                rows[:, index] = m.active(read(m), lanes)
            target.store(m, m.active(target.address(m), lanes), lanes, rows)

        return store

    return build


@instruction("cvta")
def _convert_address(op: Opcode) -> Builder:
    sign = -1 if op.take("to") else 1
    shift = sign * (_WINDOWS.get(take_space(op), 0) << _WINDOW_SHIFT)
    if op.type != "u64":
        raise Unsupported("generic addresses have 64 bits")
    return pure(lambda address: address + shift if shift else address, "s64", "s64")


@instruction("isspacep")
def _is_in_space(op: Opcode) -> Builder:
    tag = _WINDOWS.get(op.need("global", "shared", "shared::cta", "local").partition(":")[0], 0)
    return pure(lambda address: address >> _WINDOW_SHIFT == tag, "pred", "s64")


@instruction("prefetch", "prefetchu")
def _prefetch(op: Opcode) -> Builder:
    """A prefetch of a bad address is legal, and does nothing."""
    take_space(op)
    op.ignore("L1", "L2", *HINTS)
    return lambda ins: lambda m: None


@instruction("createpolicy")
def _create_policy(op: Opcode) -> Builder:
    op.ignore("fractional", *HINTS)

    def build(ins: Instruction) -> Step:
        write = writer(ins.operands[0], "b64", ins)
        return lambda m: write(m, np.zeros(1, np.uint64))

    return build
