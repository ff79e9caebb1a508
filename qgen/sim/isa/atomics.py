"""atom and red."""

from collections.abc import Callable

import numpy as np

from qgen.sim.isa import numerics
from qgen.sim.isa.floating import half_values
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import readers, writer
from qgen.sim.isa.transfer import HINTS, MemoryOperand, spread, take_space
from qgen.sim.isa.warp import REDUCTIONS
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import DTYPES, Array, Instruction

_ATOMICS: dict[str, Callable[..., Array]] = {
    **REDUCTIONS,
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
    op.ignore("noftz", *HINTS)
    space, operation, type_name = take_space(op), op.need(*_ATOMICS), op.type
    update, dtype = _atomic_update(operation, type_name, space), DTYPES[type_name]
    returns, count = op.name == "atom", 2 if operation == "cas" else 1
    op.take("L2::cache_hint")

    def build(ins: Instruction) -> Step:
        write = writer(ins.operands[0] if returns else "_", type_name, ins)
        target = MemoryOperand(ins, ins.operands[returns], space, dtype.itemsize)
        inputs = readers(ins.operands[returns + 1 :][:count], *[type_name] * count)

        def step(m: Machine) -> None:
            lanes = m.lanes()
            addresses = m.active(target.address(m), lanes)
            in_shared = target.in_shared(addresses)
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
