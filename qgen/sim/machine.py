"""Runs a batch of blocks in lockstep. A register is an array with an element a lane, or one element if all agree.

Arrays in registers are never changed in place, so they may be shared freely.

A specialised warp that must wait is parked, with all its lanes. When nothing else can run, the parked warps try again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import TypeAlias

import numpy as np

from qgen.errors import SimulationError
from qgen.sim.barriers import MBarrier, NamedBarrier
from qgen.sim.counters import Counters, Line
from qgen.sim.flow import EXIT, BasicBlock, reachable
from qgen.sim.memory import GlobalMemory, Window, round_up
from qgen.sim.products import Products
from qgen.sim.races import Ordering
from qgen.sim.syntax import WARP, Array, Entry, Fault, Instruction, Variable

Step: TypeAlias = Callable[["Machine"], None]
Reader: TypeAlias = Callable[["Machine"], Array]
Gate: TypeAlias = Callable[["Machine"], Iterator["Stall"]]
Dim3: TypeAlias = tuple[int, ...]
_TIMEOUTS = 8  # So many waits in a row may give false, with nothing else happening, before it is a deadlock.


@dataclass
class Stall:
    lanes: Array
    reason: str


@dataclass
class Gated:
    """An instruction that may have to wait. Its gate finds the active lanes that cannot run it yet."""

    step: Step
    gate: Gate

    def __call__(self, machine: "Machine") -> None:
        self.step(machine)


@dataclass
class Code:
    """A basic block, decoded."""

    steps: list[Step]
    condition: Reader | None  # The guard of its jump
    selector: Reader | None  # The index of its brx
    gate: Gate | None  # That of its first instruction


@dataclass
class LoadedKernel:
    entry: Entry
    blocks: list[BasicBlock]
    code: list[Code]
    registers: list[Array]  # As they start
    lasting: int  # How many of them outlive a basic block
    specialised: bool


@dataclass
class Launch:
    """What all the batches of a launch share."""

    kernel: LoadedKernel
    grid: Dim3
    block: Dim3
    addresses: dict[Variable, int]
    params: dict[Variable, Array]
    dynamic_shared_bytes: int
    shared_bytes: int
    local_bytes: int
    memory: GlobalMemory
    ordering: Ordering
    counters: Counters | None
    lines: dict[Instruction, Line] = field(default_factory=dict)


@dataclass
class AsyncCopy:
    addresses: Array
    lanes: Array
    size: int
    groups: Array  # How many groups each lane had committed before it


def coordinates(index: int | Array, shape: Dim3) -> tuple[int | Array, ...]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class Machine:
    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch, self.first_block = launch, first_block
        self.width = round_up(prod(launch.block), WARP)  # Lanes in a block
        self.size = blocks * self.width
        self.all_lanes = np.arange(self.size)
        self.alive = self.all_lanes % self.width < prod(launch.block)
        self.registers = launch.kernel.registers.copy()
        if launch.counters:
            launch.counters.mma_by_block += [0] * blocks
        self.carry: Array = np.zeros(1, bool)
        self.mask: Array | None = None  # The lanes that execute. None is all of them.
        self.merge: Array | None = None  # The same, but None where no other lane will need its registers again.
        self.waiting: dict[int, Array] = {}  # basic block: the lanes that wait to run it
        self.position = 0
        self.ordering = launch.ordering
        self.ordering.start_batch(first_block, blocks, self.width, launch.kernel.specialised)
        self.shared = Window("shared", launch.shared_bytes, self.all_lanes // self.width, self.ordering)
        self.local = Window("local", launch.local_bytes, self.all_lanes, None)
        self.copies: list[AsyncCopy] = []
        self.commits = np.zeros(self.size, np.int64)
        self.async_bytes = np.zeros(blocks, np.int64)
        self.fragments: dict[tuple[object, ...], tuple[list[Array], Array]] = {}  # Recent mma operands, widened
        self.tracked = np.zeros((2, self.size), np.int64)  # The group and time of the last copies left to an mbarrier
        self.products = Products(self.size)
        self.extra_registers = np.zeros(self.size, np.int64)  # What setmaxnreg has added
        self.raised = np.zeros((2, self.size), np.int64)  # The time of its last increase, and the sum after it
        self.resized: dict[int, Array] = {}  # A warpgroup's first lane: the clock of its last setmaxnreg
        self.mbarriers: dict[tuple[int, int], MBarrier] = {}  # By block and address
        self.barriers: dict[int, NamedBarrier] = {}
        self.last_uses: dict[int, Array] = {}  # The clock with which each named barrier last completed
        self.at_barrier = np.zeros(self.size, bool)
        self.tally = np.zeros(self.size, np.int32)  # The votes at a lane's named barrier, or -1 until it completes
        self.parked: dict[int, Array] = {}  # Like `waiting`
        self.stalls: list[tuple[Instruction, Stall]] = []  # Why they are parked
        self.timed_out = np.zeros(self.size, bool)  # The lanes whose wait for an mbarrier gives false
        self.progress = 0  # Grows with all that may let a parked warp go on

    def full(self, values: Array) -> Array:
        return values if len(values) > 1 else values.repeat(self.size)

    def lanes(self) -> Array:
        return self.all_lanes if self.mask is None else self.mask.nonzero()[0]

    def active_mask(self) -> Array:
        return np.ones(self.size, bool) if self.mask is None else self.mask

    def active(self, values: Array, lanes: Array) -> Array:
        """The values of the given lanes."""
        if len(values) == 1:
            return values.repeat(len(lanes))
        return values if len(lanes) == self.size else values.take(lanes)

    def run(self) -> None:
        self._schedule({0: self.alive}, alone=True)
        idle = 0
        while self.parked:
            if idle > _TIMEOUTS:
                raise self._deadlock()
            self.timed_out = np.logical_or.reduce(list(self.parked.values())) & (idle > 0)
            waiting, self.parked, self.stalls, before = self.parked, {}, [], self.progress
            self._schedule(waiting, alone=True)
            idle = idle + 1 if self.progress == before else 0

    def _thread(self, lane: int) -> str:
        return self.ordering.describe(self.first_block + lane // self.width, lane % self.width)

    def _deadlock(self) -> SimulationError:
        block = min(int(stall.lanes[0]) for _, stall in self.stalls) // self.width
        waits = (
            f"{stall.reason}, at {instruction} in {self._thread(int(stall.lanes[0]))}"
            for instruction, stall in self.stalls
            if stall.lanes[0] // self.width == block
        )
        return SimulationError(f"{self.launch.kernel.entry.name}: deadlock: {'; '.join(waits)}")

    def _pass_gate(self, gate: Gate, instruction: Instruction, lanes: Array) -> Array:
        """Park the warps that stall, wherever their lanes are, so that they stay together. Returns the other lanes."""
        self.mask = lanes
        stalls = list(gate(self))
        if not stalls:
            return lanes
        self.stalls += [(instruction, stall) for stall in stalls]
        warps = np.zeros(self.size // WARP, bool)
        warps[np.concatenate([stall.lanes for stall in stalls]) // WARP] = True
        held = warps.repeat(WARP)
        self.waiting[self.position] = lanes
        for place, present in self.waiting.items():
            if (stopped := present & held).any():
                self.parked[place] = self.parked[place] | stopped if place in self.parked else stopped
                self.waiting[place] = present & ~held
        return self.waiting.pop(self.position)

    def converge(self, needed: Array, message: str) -> None:
        """Fault unless each needed lane is active or exits with no way of joining the active ones again."""
        if self.mask is None:
            return
        missing = needed & self.alive & ~self.mask
        if not missing.any():
            return
        ahead = reachable(self.launch.kernel.blocks, self.position)
        leaving = {place: lanes & missing for place, lanes in self.waiting.items() if place not in ahead}
        for place, lanes in leaving.items():
            missing = missing & ~lanes
            self.waiting[place] = self.waiting[place] & ~lanes
        if missing.any():
            raise Fault(message, int(missing.argmax()))
        lasting = self.launch.kernel.lasting
        saved = self.mask, self.merge, self.waiting, self.position, self.registers[lasting:]
        self._schedule(leaving, alone=False)
        self.mask, self.merge, self.waiting, self.position, self.registers[lasting:] = saved

    def _schedule(self, waiting: dict[int, Array], alone: bool) -> None:
        kernel = self.launch.kernel
        self.waiting = waiting
        while waiting:
            self.position = min(waiting)
            lanes = waiting.pop(self.position)
            count = np.count_nonzero(lanes)
            if count == 0:
                continue
            block, code = kernel.blocks[self.position], kernel.code[self.position]
            step = None
            try:
                if code.gate:
                    step = code.steps[0]
                    lanes = self._pass_gate(code.gate, block.body[0], lanes)
                    if not (count := np.count_nonzero(lanes)):
                        continue
                self.mask = None if count == self.size else lanes
                self.merge = None if alone and not waiting and not self.parked else self.mask
                if self.launch.counters:
                    self._count(self.launch.counters, block, lanes)
                for step in code.steps:
                    step(self)
                step = None
                self._jump(block, code, lanes)
            except Fault as fault:
                culprit = block.instructions[code.steps.index(step) if step else -1]
                thread = self._thread(fault.lane)
                raise SimulationError(f"{kernel.entry.name}: {fault}, at {culprit} in {thread}") from None

    def _count(self, counters: Counters, block: BasicBlock, lanes: Array) -> None:
        by_block = lanes.reshape(-1, self.width // WARP, WARP).any(axis=2).sum(axis=1)
        warps, mma = int(by_block.sum()), 0
        for instruction in block.instructions:
            self.launch.lines[instruction].executed += warps
            mma += instruction.opcode.startswith("mma.")
        if mma:
            for index, count in enumerate(by_block.tolist(), self.first_block):
                counters.mma_by_block[index] += mma * count

    def _jump(self, block: BasicBlock, code: Code, lanes: Array) -> None:
        if block.jump is None:
            self._send(block.fallthrough, lanes)
            return
        if code.condition:
            taken = self.full(code.condition(self))
            self._send(block.fallthrough, lanes & ~taken)
            lanes = lanes & taken
        if code.selector is None:
            self._send(block.targets[0], lanes)
            return
        index = code.selector(self)
        if (wild := lanes & (index >= len(block.targets))).any():
            raise Fault("out of bounds: the index is past the table of branch targets", int(wild.argmax()))
        for choice, target in enumerate(block.targets):
            self._send(target, lanes & (index == choice))

    def _send(self, target: int, lanes: Array) -> None:
        if not np.count_nonzero(lanes):
            return
        if target == EXIT:
            self.alive = self.alive & ~lanes
            self.progress += 1
        else:
            self.waiting[target] = self.waiting[target] | lanes if target in self.waiting else lanes
