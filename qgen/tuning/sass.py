"""Reads the machine code in a cubin, to say what a kernel's main loop costs. It needs nvdisasm, but no GPU."""

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qgen.errors import BackendUnavailableError, QgenError

_TIMEOUT_SECONDS = 120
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


def find_nvdisasm() -> Path:
    """The one that pip installed, which matches NVRTC, or else the CUDA toolkit's."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    found = next((str(file.locate()) for file in files if file.name == "nvdisasm"), shutil.which("nvdisasm"))
    if found is None:
        raise BackendUnavailableError("reading SASS needs nvdisasm; run: pip install nvidia-cuda-nvdisasm")
    return Path(found)


def disassemble(cubin: bytes) -> dict[str, list[Instruction]]:
    """Each kernel's instructions, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [str(find_nvdisasm()), "--print-code", "--no-dataflow", str(path)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise QgenError(f"nvdisasm did not run: {error}") from error
    if result.returncode:
        raise QgenError(f"nvdisasm cannot read the cubin: {result.stderr.strip()}")
    return parse(result.stdout)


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
    whole = _successors(code)
    whole = _within(whole, {0, *_reached(whole, 0)})
    working = {position for position, instruction in enumerate(code) if instruction.mnemonic == work}
    best = _busiest_cycle(whole, working)
    if not best:
        raise QgenError(f"the kernel has no loop with {work} in it")
    while best & working <= (inner := _busiest_cycle(_within(whole, _body(whole, best)), working)):
        best = inner
    forward = _within(whole, best)

    # The shortest way round that leaves out none of the work, and no access to memory.
    stops = sorted(position for position in best if code[position].mnemonic in (work, "LDGSTS", "LDG", "LD", "STS"))
    steady = []
    for start, position in zip(stops, stops[1:] + stops[:1], strict=True):
        came_from = _reached(forward, start, position)
        while (position := came_from[position]) != start:
            steady.append(position)
    iteration = tuple(code[position] for position in sorted(steady + stops))
    return Loop(iteration, _has_cycle(_within(whole, _body(whole, best))))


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
        following = [position + 1] if position + 1 < len(code) else []
        target = _TARGET.search(instruction.operands)
        # BRA.DIV is taken only by a warp that has diverged, which none has where it runs a collective instruction.
        if instruction.mnemonic == "BRA" and target and ".DIV" not in instruction.opcode:
            is_conditional = instruction.predicate or target.start() > 0
            following = [places[target[1]], *(following if is_conditional else [])]
        elif instruction.mnemonic in ("EXIT", "RET") and not instruction.predicate:
            following = []
        graph[position] = following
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
