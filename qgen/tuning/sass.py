"""Reads the machine code in a cubin, to say what a kernel's main loop costs. It needs nvdisasm, but no GPU."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from qgen.errors import QgenError
from qgen.runtime.nvdisasm import listing_of

_SHARED_STORES = ("STS", "STSM", "LDGSTS")
_LABEL = re.compile(r"([.\w$]+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([\w.]+)\s*(.*?)\s*;")
_TARGET = re.compile(r"`\(([.\w$]+)\)")

Graph = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Instruction:
    predicate: str  # as in "@!P0", or empty
    opcode: str  # with its modifiers, as in "HMMA.16816.F32"
    operands: str
    labels: tuple[str, ...] = ()

    @property
    def mnemonic(self) -> str:
        return self.opcode.partition(".")[0]

    def __str__(self) -> str:
        return " ".join(filter(None, (self.predicate, self.opcode, self.operands)))


@dataclass(frozen=True)
class Loop:
    steady: tuple[Instruction, ...]  # an iteration that branches around all it can, such as masking and rescaling
    has_inner_loops: bool


def count_mnemonics(instructions: Sequence[Instruction]) -> Counter[str]:
    return Counter(instruction.mnemonic for instruction in instructions)


def disassemble(cubin: bytes) -> dict[str, list[Instruction]]:
    """Each kernel's instructions, by its name."""
    return parse(listing_of(cubin))


def parse(listing: str) -> dict[str, list[Instruction]]:
    kernels: dict[str, list[Instruction]] = {}
    code: list[Instruction] = []
    labels: list[str] = []
    for line in listing.splitlines():
        if label := _LABEL.fullmatch(line.strip()):
            if label[1].startswith(".text."):
                code = kernels[label[1].removeprefix(".text.")] = []
            labels.append(label[1])
        elif match := _INSTRUCTION.match(line):
            code.append(Instruction((match[1] or "").strip(), match[2], match[3], tuple(labels)))
            labels = []
    return kernels


def main_loop(code: Sequence[Instruction], work: str = "HMMA") -> Loop:
    """Of the loops with the most instructions of the mnemonic `work`, the innermost."""
    whole, working = _flow_of(code), _positions(code, work)
    best = _busiest_cycle(whole, working)
    if not best:
        raise QgenError(f"the kernel has no loop with {work} in it")
    while best & working <= (inner := _busiest_cycle(_within(whole, _body(whole, best)), working)):
        best = inner
    return _loop(code, whole, best, working)


def consumer_loop(code: Sequence[Instruction]) -> Loop:
    """Of a wgmma kernel's innermost loops that multiply, the one that does so most."""
    whole, products = _flow_of(code), _positions(code, "HGMMA")
    loops = list(_innermost(whole, whole, products))
    if not loops:
        raise QgenError("the kernel has no loop with HGMMA in it")
    return _loop(code, whole, max(loops, key=lambda loop: len(loop & products)), products)


def producer_loop(code: Sequence[Instruction]) -> Loop:
    """Of the innermost loops that wait on an mbarrier and do not multiply, the one that most fills shared memory."""
    whole, products, stores = _flow_of(code), _positions(code, "HGMMA"), _positions(code, *_SHARED_STORES)
    loops = [loop for loop in _innermost(whole, whole, stores, _waits(code)) if not loop & products]
    if not loops:
        raise QgenError("the kernel has no loop that waits on an mbarrier and fills shared memory")
    return _loop(code, whole, max(loops, key=lambda loop: len(loop & stores)), stores)


def _flow_of(code: Sequence[Instruction]) -> Graph:
    whole = _successors(code)
    return _within(whole, {0, *_reached(whole, 0)})


def _positions(code: Sequence[Instruction], *mnemonics: str) -> set[int]:
    return {position for position, instruction in enumerate(code) if instruction.mnemonic in mnemonics}


def _waits(code: Sequence[Instruction]) -> set[int]:
    return {position for position, instruction in enumerate(code) if instruction.opcode.startswith("SYNCS.PHASECHK")}


def _innermost(whole: Graph, part: Graph, *kinds: set[int]) -> Iterator[set[int]]:
    """The loops in `part` that hold an instruction of each kind, and no smaller loop that does."""
    left = set(kinds[0])
    while loop := _busiest_cycle(part, left):
        left -= loop
        if all(loop & kind for kind in kinds):
            yield from list(_innermost(whole, _within(whole, _body(whole, loop)), *kinds)) or [loop]


def _loop(code: Sequence[Instruction], whole: Graph, members: set[int], working: set[int]) -> Loop:
    """Its steady iteration is the shortest way round that leaves out none of the work, and no access to memory."""
    forward = _within(whole, members)
    stops = sorted(members & (working | _positions(code, "LDGSTS", "LDG", "LD", "STS")))
    steady = []
    for start, position in zip(stops, stops[1:] + stops[:1], strict=True):
        came_from = _reached(forward, start, position)
        while (position := came_from[position]) != start:
            steady.append(position)
    iteration = tuple(code[position] for position in sorted(steady + stops))
    # Spinning on an mbarrier is no inner loop: a warp that waits leaves the issue slots to others.
    return Loop(iteration, _has_cycle(_within(whole, _body(whole, members) - _waits(code))))


def _within(graph: Graph, members: set[int]) -> Graph:
    return {position: [target for target in graph[position] if target in members] for position in members}


def _body(graph: Graph, loop: set[int]) -> set[int]:
    """A loop without the instructions at which it is entered, so that only its inner loops remain cycles."""
    return loop - {0} - {target for position, targets in graph.items() if position not in loop for target in targets}


def _busiest_cycle(forward: Graph, working: set[int]) -> set[int]:
    """The strongly connected part that has the most of `working`, or nothing."""
    backward: dict[int, list[int]] = {position: [] for position in forward}
    for position, targets in forward.items():
        for target in targets:
            backward[target].append(position)
    unplaced, best = working & forward.keys(), set[int]()
    while unplaced:
        start = min(unplaced)
        cycle = _reached(forward, start).keys() & _reached(backward, start).keys()
        unplaced -= cycle | {start}
        best = max(best, cycle, key=lambda members: len(members & working))
    return best


def _successors(code: Sequence[Instruction]) -> Graph:
    places = {label: position for position, instruction in enumerate(code) for label in instruction.labels}
    graph = {}
    for position, instruction in enumerate(code):
        successors = [position + 1] if position + 1 < len(code) else []
        target = _TARGET.search(instruction.operands)
        # BRA.DIV is taken only by a warp that has diverged, which none has where it runs a collective instruction.
        if instruction.mnemonic == "BRA" and target and ".DIV" not in instruction.opcode:
            is_conditional = instruction.predicate or target.start() > 0
            successors = [places[target[1]], *(successors if is_conditional else [])]
        elif instruction.mnemonic in ("EXIT", "RET") and not instruction.predicate:
            successors = []
        graph[position] = successors
    return graph


def _reached(graph: Graph, start: int, goal: int | None = None) -> dict[int, int]:
    """Whatever lies one or more steps from `start`, each with the step before it on a shortest way there."""
    came_from: dict[int, int] = {}
    queue = deque([start])
    while queue and goal not in came_from:
        position = queue.popleft()
        for target in graph[position]:
            if target not in came_from:
                came_from[target] = position
                queue.append(target)
    return came_from


def _has_cycle(graph: Graph) -> bool:
    jumps_back = (target for position, targets in graph.items() for target in targets if target <= position)
    return any(target in _reached(graph, target) for target in jumps_back)
