"""PTX text to a program of closures, once for each text."""

from functools import lru_cache

import numpy as np

from qgen.errors import SimulationError
from qgen.sim import flow, parser
from qgen.sim.isa import decode
from qgen.sim.isa.operands import reader
from qgen.sim.machine import Code, Machine, Program, Reader, Step
from qgen.sim.memory import poison
from qgen.sim.syntax import DTYPES, Instruction, Unsupported


@lru_cache(maxsize=32)
def load(ptx: str, name: str) -> Program:
    try:
        entry = parser.parse(ptx, name)
        blocks = flow.basic_blocks(entry.instructions)
        lasting, slots = flow.assign_slots(blocks)
        code = [_decode_block(block) for block in blocks]
    except (Unsupported, ValueError) as error:
        raise SimulationError(f"cannot load {name}: {error}") from None
    unwritten = {dtype: poison(1, dtype) for dtype in DTYPES.values()} | {DTYPES["pred"]: np.ones(1, bool)}
    registers = [unwritten[register.dtype] for register in lasting]
    registers += [unwritten[DTYPES["b32"]]] * (slots - len(lasting))
    return Program(entry, blocks, code, registers, len(lasting))


def _decode_block(block: flow.BasicBlock) -> Code:
    jump = block.jump
    condition = reader(jump.guard, "pred") if jump and jump.guard else None
    selector = reader(jump.operands[0], "u32") if jump and jump.opcode.startswith("brx") else None
    return Code([_decode(instruction) for instruction in block.body], condition, selector)


def _decode(instruction: Instruction) -> Step:
    try:
        step = decode(instruction.opcode)(instruction)
        return _guarded(step, reader(instruction.guard, "pred")) if instruction.guard else step
    except Unsupported as error:
        raise Unsupported(f"unknown instruction {instruction}: {error}") from None
    except (ValueError, IndexError):
        raise Unsupported(f"unknown instruction {instruction}: its operands do not fit its opcode") from None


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
