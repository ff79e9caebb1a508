"""Basic blocks in an order that reconverges, and the slots of registers.

The machine always runs the earliest block at which any lane waits. Blocks are sorted topologically, with each loop kept
together and ended by an empty latch that collects its back edges. So lanes that part wait for each other at the first
block that they share, wherever the compiler placed it in the text.

In a kernel with specialised warps, an instruction that may have to wait starts a block, and warps are parked before it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from qgen.sim.syntax import Address, Instruction, Negated, Operand, Register

EXIT = -1
_JUMPS = ("bra", "brx", "ret", "exit")
_NO_RESULT = ("st", "red", "cp", "bar", "barrier", "brx", "stmatrix", "prefetch", "prefetchu", "nanosleep")
_BARRIERS = ("bar.", "barrier.")
_SPECIALISING = ("mbarrier.", "cp.async.mbarrier.", "wgmma.", "setmaxnreg.")
_POLLING = ("mbarrier.try_wait", "mbarrier.test_wait")
_WAITING = (*_POLLING, "wgmma.fence", "wgmma.wait_group", "setmaxnreg.")
_FLUSHING = ("add", "sub", "mul", "fma", "mad", "div", "min", "max", "ex2", "rcp")


@dataclass
class BasicBlock:
    body: list[Instruction] = field(default_factory=list)
    jump: Instruction | None = None
    targets: list[int] = field(default_factory=list)  # Where the jump goes
    fallthrough: int = EXIT  # Where lanes go that do not jump

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.body, self.jump] if self.jump else self.body

    @property
    def successors(self) -> list[int]:
        return [index for index in (*self.targets, self.fallthrough) if index != EXIT]


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode.startswith(_BARRIERS) and ".warp." not in instruction.opcode


def is_specialised(code: list[Instruction]) -> bool:
    """Whether warps wait for each other in any other way than at a barrier for the whole block."""
    return any(
        each.opcode.startswith(_SPECIALISING)
        or (_is_barrier(each) and len(each.operands) > (3 if ".red." in each.opcode else 1))
        for each in code
    )


def basic_blocks(code: list[Instruction]) -> list[BasicBlock]:
    blocks = _cut(code)
    if not blocks:
        return [BasicBlock()]
    predecessors: dict[int, list[int]] = {index: [] for index in blocks}
    for index, block in blocks.items():
        for successor in block.successors:
            predecessors[successor].append(index)
    order = _nest(_reverse_postorder(blocks), predecessors)
    rank = {node: place for place, node in enumerate(order)}
    ordered = []
    for place, (index, is_latch) in enumerate(order):
        if is_latch:
            ordered.append(BasicBlock(fallthrough=rank[index, False]))
            continue
        block = blocks[index]
        *block.targets, block.fallthrough = (
            EXIT if target == EXIT else rank[target, rank[target, False] <= place]
            for target in (*block.targets, block.fallthrough)
        )
        ordered.append(block)
    return ordered


def reachable(blocks: list[BasicBlock], start: int) -> set[int]:
    seen, stack = {start}, [start]
    while stack:
        fresh = set(blocks[stack.pop()].successors) - seen
        seen |= fresh
        stack += fresh
    return seen


def _cut(code: list[Instruction]) -> dict[int, BasicBlock]:
    """Blocks by the position of their first instruction."""
    jumps = {place for place, instruction in enumerate(code) if instruction.opcode.partition(".")[0] in _JUMPS}
    starts = {0, len(code)} | {place + 1 for place in jumps}
    starts |= {label.position for place in jumps for label in code[place].targets}
    if is_specialised(code):
        starts |= {place for place, each in enumerate(code) if _is_barrier(each) or each.opcode.startswith(_WAITING)}

    def destination(place: int) -> int:
        leaves = place == len(code) or (code[place].opcode in ("ret", "exit") and code[place].guard is None)
        return EXIT if leaves else place

    blocks = {}
    for start, end in pairwise(sorted(starts)):
        if end - 1 in jumps:
            jump = code[end - 1]
            targets = [destination(label.position) for label in jump.targets] or [EXIT]
            blocks[start] = BasicBlock(code[start : end - 1], jump, targets, destination(end) if jump.guard else EXIT)
        else:
            blocks[start] = BasicBlock(code[start:end], fallthrough=destination(end))
    return blocks


def _reverse_postorder(blocks: dict[int, BasicBlock]) -> list[int]:
    seen, finished, stack = {0}, [], [(0, iter(blocks[0].successors))]
    while stack:
        child = next((index for index in stack[-1][1] if index not in seen), None)
        if child is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(blocks[child].successors)))
    return finished[::-1]


def _nest(nodes: list[int], predecessors: dict[int, list[int]]) -> list[tuple[int, bool]]:
    """(block, is_latch) for nodes in reverse postorder: Kosaraju's components, each split again below its header."""
    order, free = [], set(nodes)
    for header in nodes:
        if header not in free:
            continue
        free.remove(header)
        loop, stack = set(), [header]
        while stack:
            fresh = free.intersection(predecessors[stack.pop()])
            free -= fresh
            loop |= fresh
            stack += fresh
        order.append((header, False))
        if loop or header in predecessors[header]:
            order += [*_nest([node for node in nodes if node in loop], predecessors), (header, True)]
    return order


def _registers(operands: Iterable["Operand | None"]) -> list[Register]:
    found = []
    for operand in operands:
        if isinstance(operand, Register):
            found.append(operand)
        elif isinstance(operand, tuple):
            found += _registers(operand)
        elif isinstance(operand, Address):
            found += _registers([operand.base])
        elif isinstance(operand, Negated):
            found += _registers([operand.predicate])
    return found


def reads_and_writes(instruction: Instruction) -> tuple[list[Register], list[Register]]:
    opcode, operands = instruction.opcode, instruction.operands
    has_result = opcode.partition(".")[0] not in _NO_RESULT or ".red." in opcode
    results = int(has_result and bool(operands) and not isinstance(operands[0], Address))
    sources = operands if opcode.startswith("wgmma.") else operands[results:]
    return _registers([instruction.guard, *sources]), _registers(operands[:results])


def ignored_wait(code: list[Instruction]) -> Instruction | None:
    """A wait for an mbarrier whose result nothing reads. Parking would hide that it does not block on a GPU."""
    waits = [each for each in code if each.opcode.startswith(_POLLING)]
    read = {register for each in code if waits for register in reads_and_writes(each)[0]}
    return next((each for each in waits if read.isdisjoint(reads_and_writes(each)[1])), None)


def wgmma_registers(code: list[Instruction]) -> set[Register]:
    """The accumulators and operand registers of wgmma, and all that are copied to or from them."""
    found = {
        register
        for each in code
        if each.opcode.startswith("wgmma.mma_async")
        for register in _registers(operand for operand in each.operands if isinstance(operand, tuple))
    }
    copies = [set(_registers(each.operands)) for each in code if found and is_copy(each)]
    while fresh := {register for pair in copies if pair & found for register in pair} - found:
        found |= fresh
    return found


def is_copy(instruction: Instruction) -> bool:
    """Whether it moves a whole register or a constant to a register."""
    return instruction.opcode.startswith("mov.") and not any(isinstance(each, tuple) for each in instruction.operands)


def assign_slots(blocks: list[BasicBlock]) -> tuple[list[Register], int]:
    """Number the registers. Returns the lasting ones, which come first, and the number of slots.

    PTX names thousands of temporaries. Sharing slots between them frees their arrays while those are still in cache.
    """
    home: dict[Register, int] = {}
    first: dict[Register, int] = {}
    last: dict[Register, int] = {}
    time = 0
    for index, block in enumerate(blocks):
        for instruction in block.instructions:
            time += 1
            opcode = instruction.opcode
            mnemonic = opcode.partition(".")[0]
            reads, writes = reads_and_writes(instruction)
            for register in reads:
                if home.setdefault(register, EXIT) != index:
                    register.temporary = False
                last[register] = time
            for register in writes:
                if home.setdefault(register, EXIT if instruction.guard else index) != index:
                    register.temporary = False
                if not (mnemonic in _FLUSHING and opcode.endswith(".ftz.f32")):
                    register.flushed = False
                first.setdefault(register, time)
                last[register] = time
    lasting = [register for register in home if not register.temporary]
    for slot, register in enumerate(lasting):
        register.slot = slot
    count = len(lasting)
    free: list[int] = []
    released: dict[int, list[int]] = {}
    time = 0
    for register, start in first.items():
        if not register.temporary:
            continue
        while time < start:
            free += released.pop(time, ())
            time += 1
        if not free:
            free.append(count)
            count += 1
        register.slot = free.pop()
        released.setdefault(last[register], []).append(register.slot)
    return lasting, count
