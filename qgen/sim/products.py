"""The registers that wgmma holds until its wait, and those that were touched since the last wgmma.fence.

A set of lanes is the bits of an int here, because hundreds of instructions a tile ask about it.
"""

from dataclasses import dataclass

import numpy as np

from qgen.sim.syntax import Array, Fault, Instruction, Register


def lane_bits(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _first(lanes: int) -> int:
    return (lanes & -lanes).bit_length() - 1


@dataclass(slots=True)
class Product:
    """A wgmma in flight."""

    instruction: Instruction
    columns: int
    accumulators: frozenset[Register]
    operands: frozenset[Register]
    mask: Array
    lanes: int
    groups: Array  # How many groups each lane had committed before it
    time: int


class Products:
    def __init__(self, size: int) -> None:
        self.in_flight: list[Product] = []
        self.commits = np.zeros(size, np.int64)
        self.fenced = 0  # The lanes that have run a wgmma.fence
        self.read: dict[Register, int] = {}  # By which lanes, since their last one
        self.written: dict[Register, int] = {}
        self._everyone = (1 << size) - 1
        self._latest: tuple[Array | None, int] = None, self._everyone

    def lanes(self, mask: Array | None) -> int:
        if mask is not self._latest[0]:
            self._latest = mask, self._everyone if mask is None else lane_bits(mask)
        return self._latest[1]

    def _check(self, product: Product, lanes: int, reads: frozenset[Register], writes: frozenset[Register]) -> None:
        if not product.accumulators.isdisjoint(reads):
            act = "read of an accumulator"
        elif not product.accumulators.isdisjoint(writes):
            act = "write to an accumulator"
        elif not product.operands.isdisjoint(writes):
            act = "write to an operand register"
        else:
            return
        message = f"{act} before the wait for the wgmma of PTX line {product.instruction.line}"
        raise Fault(message, _first(lanes & product.lanes))

    def touch(self, lanes: int, reads: frozenset[Register], writes: frozenset[Register]) -> None:
        for product in self.in_flight:
            if product.lanes & lanes:
                self._check(product, lanes, reads, writes)
        for registers, record in ((reads, self.read), (writes, self.written)):
            for register in registers:
                record[register] = record.get(register, 0) | lanes

    def move(self, lanes: int, target: Register, source: Register | None) -> None:
        """ptxas gives both sides of a copy one register, and sets constants early. So a mov only passes on a state."""
        for product in self.in_flight:
            if not product.lanes & lanes:
                continue
            if source in product.accumulators and target not in product.operands:
                product.accumulators |= {target}
            else:
                self._check(product, lanes, frozenset(), frozenset([target]))
        inherited = self.written.get(source, 0) & lanes if source else 0
        self.written[target] = self.written.get(target, 0) & ~lanes | inherited

    def fence(self, lanes: int) -> None:
        self.fenced |= lanes
        self.read, self.written = (
            {register: rest for register, by in record.items() if (rest := by & ~lanes)}
            for record in (self.read, self.written)
        )

    def issue(self, new: Product) -> None:
        for product in self.in_flight:
            if product.lanes & new.lanes:
                # Only a wgmma of the same shape, on all the same accumulators, may follow one without a wait.
                chains = product.columns == new.columns and new.accumulators <= product.accumulators
                self._check(product, new.lanes, new.operands, frozenset() if chains else new.accumulators)
        if unfenced := new.lanes & ~self.fenced:
            raise Fault("missing wgmma.fence before the first wgmma", _first(unfenced))
        for record, registers in ((self.written, new.accumulators | new.operands), (self.read, new.accumulators)):
            for register in record.keys() & registers:
                if unfenced := record[register] & new.lanes:
                    raise Fault("missing wgmma.fence after an access to one of its registers", _first(unfenced))
        self.in_flight.append(new)

    def wait(self, mask: Array, allowed: int) -> Array:
        """Complete all but the newest `allowed` groups. Returns the time of each lane's latest that completed, or 0."""
        horizon, times = (self.commits - allowed) * mask, np.zeros(len(mask), np.int64)
        for product in self.in_flight:
            done = product.mask & (product.groups < horizon)
            times[done] = product.time
            product.mask = product.mask & ~done
            product.lanes = lane_bits(product.mask)
        self.in_flight = [product for product in self.in_flight if product.lanes]
        return times
