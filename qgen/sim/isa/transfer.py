"""Loads, stores, atomics and asynchronous copies."""

from collections.abc import Callable, Iterator

import numpy as np

from qgen.sim.counters import count_wavefronts
from qgen.sim.isa import numerics
from qgen.sim.isa.floating import half_values
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import address_reader, elements, pure, reader, readers, writer
from qgen.sim.machine import AsyncCopy, Machine, Step
from qgen.sim.memory import GlobalMemory, Window, check_alignment, require
from qgen.sim.syntax import DTYPES, Address, Array, Instruction, Negated, Operand, Register, Unsupported, Variable

# A generic address carries its window in its top bits. No host address has those set.
_WINDOW_SHIFT = 56
_WINDOWS = {"shared": 0x51, "local": 0x52}
_SPACES = ("global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func")
SCOPES = ("cta", "cluster", "gpu", "sys")
_HINTS = (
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


class _Target:
    """The memory operand of an instruction."""

    def __init__(self, ins: Instruction, operand: Operand, space: str, size: int) -> None:
        base = operand.base if isinstance(operand, Address) else None
        self.ins, self.size = ins, size
        self.space = base.space if isinstance(base, Variable) else space
        self.address = address_reader(operand, wraps=self.space == "shared")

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

    def load(self, m: Machine, addresses: Array, lanes: Array, kind: str = "read") -> Array:
        rows = np.empty((len(lanes), self.size), np.uint8)
        for memory, own, part in self._route(m, addresses):
            loaded = memory.load(own, lanes[part], self.size, kind).reshape(-1, self.size)
            if memory is m.shared:
                count_shared(m, self.ins, own, lanes[part], self.size)
            if isinstance(part, slice):
                return loaded
            rows[part] = loaded
        return rows

    def store(self, m: Machine, addresses: Array, lanes: Array, values: Array, kind: str = "write") -> None:
        rows = values.view(np.uint8).reshape(-1, self.size)
        for memory, own, part in self._route(m, addresses):
            memory.store(own, lanes[part], self.size, rows[part].ravel(), kind)
            if memory is m.shared and kind != "atomic":
                count_shared(m, self.ins, own, lanes[part], self.size)


def _access_form(op: Opcode) -> tuple[str, int, int]:
    """The space, the length of the vector, and the number of trailing operands that only give a cache policy."""
    op.ignore(*_HINTS)
    return take_space(op), int(op.take("v2", "v4", "v8")[1:] or 1), bool(op.take("L2::cache_hint"))


@instruction("ld", "ldu")
def _load(op: Opcode) -> Builder:
    space, count, _ = _access_form(op)
    type_name, dtype = op.type, DTYPES[op.type]
    size = count * dtype.itemsize

    def build(ins: Instruction) -> Step:
        parts, source = elements(ins.operands[0]), ins.operands[1]
        writes = [writer(part, type_name, ins) for part, _ in zip(parts, range(count), strict=True)]
        target = _Target(ins, source, space, size)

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
    space, count, _ = _access_form(op)
    type_name, dtype = op.type, DTYPES[op.type]

    def build(ins: Instruction) -> Step:
        target = _Target(ins, ins.operands[0], space, count * dtype.itemsize)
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
    op.ignore("L1", "L2", *_HINTS)
    return lambda ins: lambda m: None


@instruction("createpolicy")
def _create_policy(op: Opcode) -> Builder:
    op.ignore("fractional", *_HINTS)

    def build(ins: Instruction) -> Step:
        write = writer(ins.operands[0], "b64", ins)
        return lambda m: write(m, np.zeros(1, np.uint64))

    return build


_ATOMICS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old ^ (old ^ new) * (old == expected),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _atomic_update(operation: str, type_name: str, space: str) -> Callable[..., Array]:
    update, name = _ATOMICS[operation], type_name.removesuffix("x2")
    if name in ("f16", "bf16"):
        return lambda *x: numerics.narrow(update(*(half_values(v, name, False) for v in x)), name).view(x[0].dtype)
    if name == "f32" and operation == "add" and space != "shared":
        return lambda old, value: numerics.flush_result(numerics.flush(old) + numerics.flush(value))
    return update


def _apply_in_turn(
    update: Callable[..., Array], places: Array, start: Array, sources: list[Array]
) -> tuple[Array, ...]:
    """What each lane finds, and what its place holds in the end, when the lanes of a place go one after another."""
    order = np.argsort(places, kind="stable")
    _, first, which, counts = np.unique(places[order], return_index=True, return_inverse=True, return_counts=True)
    current, found, final = start[order[first]], np.empty_like(start), np.empty_like(start)
    for turn in range(counts.max()):
        busy = counts > turn
        entries = order[first[busy] + turn]
        found[entries] = current[busy]
        current[busy] = update(current[busy], *(source[entries] for source in sources))
    final[order] = current[which]
    return found, final


@instruction("atom", "red")
def _atomic(op: Opcode) -> Builder:
    releases = op.take("release", "acq_rel")
    op.ignore("noftz", *_HINTS)
    space, operation, type_name = take_space(op), op.need(*_ATOMICS), op.type
    update, dtype = _atomic_update(operation, type_name, space), DTYPES[type_name]
    returns, count = op.name == "atom", 2 if operation == "cas" else 1
    op.take("L2::cache_hint")

    def build(ins: Instruction) -> Step:
        write = writer(ins.operands[0] if returns else "_", type_name, ins)
        target = _Target(ins, ins.operands[returns], space, dtype.itemsize)
        inputs = readers(ins.operands[returns + 1 :][:count], *[type_name] * count)

        def step(m: Machine) -> None:
            lanes = m.lanes()
            addresses = m.active(target.address(m), lanes)
            in_shared = (addresses >> _WINDOW_SHIFT == _WINDOWS["shared"]) | (target.space == "shared")
            start = target.load(m, addresses, lanes, "atomic").view(dtype).ravel()
            places = addresses + (in_shared * (lanes // m.width) << 32)
            found, final = _apply_in_turn(update, places, start, [m.active(read(m), lanes) for read in inputs])
            target.store(m, addresses, lanes, final, "atomic")
            if releases:
                m.ordering.fence(m.mask)
            if not in_shared.all():
                m.ordering.global_atomic(m.mask)
            write(m, spread(m, found[:, None], lanes)[0])

        return step

    return build


@instruction("cp")
def _copy_async(op: Opcode) -> Builder:
    op.need("async")
    if op.take("commit_group"):
        return lambda ins: _commit
    if op.take("wait_all"):
        return lambda ins: lambda m: _wait(m, -1)
    if op.take("wait_group"):
        return _build_wait
    only_16 = op.need("ca", "cg") == "cg"
    op.need("shared", "shared::cta")
    op.need("global")
    _, _, policies = _access_form(op)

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
            wanted = ~read_limit(m) * size if ignores else read_limit(m)
            rows = _read_padded(m, m.active(origin(m), lanes), lanes, size, m.active(wanted, lanes))
            addresses = m.active(to(m), lanes)
            m.shared.store(addresses, lanes, size, rows.ravel(), "async")
            m.copies.append(AsyncCopy(addresses, lanes, size, m.active(m.commits, lanes)))
            if counters := m.launch.counters:
                count_shared(m, ins, addresses, lanes, size)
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


def _wait(m: Machine, allowed: int) -> None:
    """Complete all but each active lane's newest `allowed` groups. With -1, its uncommitted copies complete too."""
    horizon = m.commits - allowed if m.mask is None else np.where(m.mask, m.commits - allowed, 0)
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
        m.shared.complete(addresses, lanes, copy.size)
        if m.launch.counters:
            m.async_bytes -= copy.size * np.bincount(lanes // m.width, minlength=len(m.async_bytes))
    m.copies = pending
