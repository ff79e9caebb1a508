"""The instruction set. Importing a module registers its instructions."""

from qgen.sim.isa import (  # noqa: F401
    atomics,
    bits,
    compare,
    convert,
    copies,
    floating,
    integer,
    matrix,
    mbarrier,
    sync,
    transfer,
    warp,
    warpgroup,
)
from qgen.sim.isa.opcode import decode

__all__ = ["decode"]
