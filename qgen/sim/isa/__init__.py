"""The instruction set. Importing a module registers its instructions."""

from qgen.sim.isa import atomics, bits, compare, convert, copies, floating, integer, matrix, sync, transfer, warp  # noqa: F401
from qgen.sim.isa.opcode import decode

__all__ = ["decode"]
