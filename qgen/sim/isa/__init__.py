"""The instruction set. Importing a module registers its instructions."""

from qgen.sim.isa import bits, compare, convert, floating, integer, matrix, sync, transfer, warp
from qgen.sim.isa.opcode import decode

__all__ = ["bits", "compare", "convert", "decode", "floating", "integer", "matrix", "sync", "transfer", "warp"]
