"""PTX text to a program of closures, once for each text."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from qgen.errors import SimulationError
from qgen.sim import flow, parser
from qgen.sim.isa import decode
from qgen.sim.isa.operands import reader
from qgen.sim.machine import Code, Gate, Gated, LoadedKernel, Machine, Reader, Stall, Step
from qgen.sim.memory import poison
from qgen.sim.syntax import DTYPES, Instruction, Register, Unsupported


@lru_cache(maxsize=32)
def load(ptx: str, name: str) -> LoadedKernel:
    try:
        entry = parser.parse(ptx, name)
        if wait := flow.ignored_wait(entry.instructions):
            raise Unsupported(f"{wait} may give false, and nothing reads its result")
        blocks = flow.basic_blocks(entry.instructions)
        lasting, slots = flow.assign_slots(blocks)
        specialised, watched = flow.is_specialised(entry.instructions), flow.wgmma_registers(entry.instructions)
        code = [_decode_block(block, specialised, watched) for block in blocks]
    except (Unsupported, ValueError) as error:
        raise SimulationError(f"cannot load {name}: {error}") from None
    unwritten = {dtype: poison(1, dtype) for dtype in DTYPES.values()} | {DTYPES["pred"]: np.ones(1, bool)}
    registers = [unwritten[register.dtype] for register in lasting]
    registers += [unwritten[DTYPES["b32"]]] * (slots - len(lasting))
    return LoadedKernel(entry, blocks, code, registers, len(lasting), specialised)


def _decode_block(block: flow.BasicBlock, specialised: bool, watched: set[Register]) -> Code:
    jump = block.jump
    condition = reader(jump.guard, "pred") if jump and jump.guard else None
    selector = reader(jump.operands[0], "u32") if jump and jump.opcode.startswith("brx") else None
    decoded = [_decode(instruction, watched) for instruction in block.body]
    gate = decoded[0][1] if specialised and decoded else None
    return Code([step for step, _ in decoded], condition, selector, gate)


def _decode(instruction: Instruction, watched: set[Register]) -> tuple[Step, Gate | None]:
    try:
        built = decode(instruction.opcode)(instruction)
        step, gate = (built.step, built.gate) if isinstance(built, Gated) else (built, None)
        if watched and not instruction.opcode.startswith("wgmma."):
            step = _watching(step, instruction, watched)
        if instruction.guard is None:
            return step, gate
        guard = reader(instruction.guard, "pred")
        return _guarded(step, guard), _guarded_gate(gate, guard) if gate else None
    except Unsupported as error:
        raise Unsupported(f"unknown instruction {instruction}: {error}") from None
    except (ValueError, IndexError):
        raise Unsupported(f"unknown instruction {instruction}: its operands do not fit its opcode") from None


def _watching(step: Step, instruction: Instruction, watched: set[Register]) -> Step:
    """Have the step report its use of registers that a wgmma may hold."""
    reads, writes = (frozenset(watched.intersection(each)) for each in flow.reads_and_writes(instruction))
    if not reads and not writes:
        return step

    def touch(machine: Machine) -> None:
        machine.products.touch(machine.products.lanes(machine.mask), reads, writes)
        step(machine)

    if not flow.is_copy(instruction):
        return touch
    (target,), source = writes, next(iter(reads), None)

    def move(machine: Machine) -> None:
        machine.products.move(machine.products.lanes(machine.mask), target, source)
        step(machine)

    return move


def _guarded_gate(gate: Gate, guard: Reader) -> Gate:
    def run(machine: Machine) -> Iterator[Stall]:
        machine.mask = machine.active_mask() & guard(machine)
        if machine.mask.any():
            yield from gate(machine)

    return run


def _guarded(step: Step, guard: Reader) -> Step:
    def run(machine: Machine) -> None:
        chosen = guard(machine)
        count = np.count_nonzero(chosen)
        if count == len(chosen):
            step(machine)
        elif count:
            saved = machine.mask, machine.merge
            machine.mask = machine.merge = chosen if machine.mask is None else chosen & machine.mask
            if np.count_nonzero(machine.mask):
                step(machine)
            machine.mask, machine.merge = saved

    return run
