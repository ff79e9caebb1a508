"""What a launch did, counted."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from qgen.sim.arrays import distinct
from qgen.sim.syntax import WARP, Array

_SECTOR_BYTES = 32
_BANKS = 32


@dataclass
class Traffic:
    """Global memory traffic. A 32-byte sector counts once for each warp instruction that touches it."""

    bytes_read: int = 0
    bytes_written: int = 0
    sectors_read: int = 0
    sectors_written: int = 0


@dataclass
class Line:
    """One PTX instruction, and its totals over the launch."""

    number: int
    text: str
    opcode: str
    executed: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0
    wgmma_clocks: int = 0
    operand_clocks: int = 0  # Of shared memory, for a wgmma's operands


@dataclass
class Counters:
    """Totals over a launch. An instruction counts once for each warp that reaches it, whatever its predicate."""

    lines: list[Line] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    args: dict[int, Traffic] = field(default_factory=dict)  # By position in the launch's `args`, for its arrays
    memory: list[Traffic] = field(default_factory=list)  # In the order of the launch's `memory`
    mma_by_block: list[int] = field(default_factory=list)  # In the order of the grid, x first
    peak_async_bytes: int = 0  # The most that one block had issued by cp.async and not yet waited for

    @property
    def instructions(self) -> int:
        return sum(line.executed for line in self.lines)

    @property
    def by_mnemonic(self) -> Counter[str]:
        """Warp instructions by the opcode's first word, such as "lop3"."""
        counts: Counter[str] = Counter()
        for line in self.lines:
            counts[line.opcode.partition(".")[0]] += line.executed
        return +counts

    @property
    def mma(self) -> int:
        """A wgmma counts as the mma that would do its work: one m16n8k16 (of 8-bit types, m16n8k32) a clock."""
        return self.by_mnemonic["mma"] + self.wgmma_clocks

    @property
    def wgmma_clocks(self) -> int:
        """Clocks of an SM's tensor cores. They do 2,048 16-bit multiply-adds a clock, so m64nNk16 takes N / 2."""
        return sum(line.wgmma_clocks for line in self.lines)

    @property
    def shared_clocks(self) -> int:
        """Clocks of an SM's shared memory: one for each wavefront, and for each 128 bytes that wgmma reads."""
        return self.shared_wavefronts + sum(line.operand_clocks for line in self.lines)

    @property
    def shared_wavefronts(self) -> int:
        """Passes through the 32 banks of shared memory."""
        return sum(line.shared_wavefronts for line in self.lines)

    @property
    def bank_conflicts(self) -> int:
        """The wavefronts that a layout free of conflicts would have saved."""
        return sum(line.bank_conflicts for line in self.lines)


def count_traffic(traffic: Traffic, addresses: Array, lanes: Array, sizes: Array, *, writes: bool) -> None:
    sectors = len(distinct((lanes // WARP) << 48 | addresses // _SECTOR_BYTES))
    if writes:
        traffic.bytes_written += int(sizes.sum())
        traffic.sectors_written += sectors
    else:
        traffic.bytes_read += int(sizes.sum())
        traffic.sectors_read += sectors


def count_wavefronts(line: Line, addresses: Array, lanes: Array, size: int, may_pair: bool) -> None:
    """A warp's access goes in phases of 128 bytes: 32 lanes of up to 4 bytes, 16 lanes of 8, or 8 lanes of 16.

    A phase takes as many wavefronts as its busiest bank has distinct words.
    """
    unit = max(size, 4)
    per_phase = 4 * _BANKS // unit
    phases = lanes // per_phase
    if may_pair and size > 4:
        phases = np.where(_paired(addresses, lanes)[lanes // WARP], phases & ~1, phases)
    keys = distinct(phases << 32 | addresses // unit)
    loads = np.bincount((keys >> 32) * per_phase + keys % per_phase, minlength=(int(phases.max()) + 1) * per_phase)
    wavefronts = loads.reshape(-1, per_phase).max(axis=1)
    line.shared_wavefronts += int(wavefronts.sum())
    line.bank_conflicts += int(wavefronts.sum() - np.count_nonzero(wavefronts))


def _paired(addresses: Array, lanes: Array) -> Array:
    """Warps in which every lane loads what lane ^ 1 does, or what lane ^ 2 does. Their phases are twice as wide."""
    table = np.full((int(lanes[-1]) // WARP + 1, WARP), -1)
    table.ravel()[lanes] = addresses
    partners = (table[:, np.arange(WARP) ^ distance] for distance in (1, 2))
    near, far = (((table == other) | (table < 0) | (other < 0)).all(axis=1) for other in partners)
    return np.asarray(near | far)
