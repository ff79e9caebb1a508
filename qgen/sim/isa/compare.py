"""Comparison and selection."""

from collections.abc import Callable

import numpy as np

from qgen.sim.isa.floating import half_values
from qgen.sim.isa.opcode import Builder, Opcode, instruction
from qgen.sim.isa.operands import FLUSHED, elements, pure, reader, readers, same_length, writer
from qgen.sim.machine import Machine, Step
from qgen.sim.syntax import DTYPES, Array, Instruction

_TESTS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F80_0000}


def _comparison(op: Opcode, source: str) -> tuple[Callable[[Array, Array], Array], str]:
    """The test, which gives two answers a lane for a pair of halves, and the type to read its sources as."""
    test, ftz, name = _TESTS[op.need(*_TESTS)], bool(op.take("ftz")), source.removesuffix("x2")
    if name in ("f16", "bf16"):
        return lambda a, b: test(*[half_values(each, name, ftz) for each in same_length(a, b)]), source
    return test, FLUSHED if ftz and source == "f32" else source


@instruction("setp")
def _set_predicate(op: Opcode) -> Builder:
    test, source = _comparison(op, op.type)
    combine, paired = _COMBINE.get(op.take(*_COMBINE)), op.type.endswith("x2")
    simple = pure(test, "pred", source, source)

    def build(ins: Instruction) -> Step:
        targets = elements(ins.operands[0])
        if len(targets) == 1 and not combine and not paired:
            return simple(ins)
        writes = [writer(target, "pred", ins) for target in targets]
        a, b = readers(ins.operands[1:3], source, source)
        c = reader(ins.operands[3] if combine else "1", "pred")

        def step(m: Machine) -> None:
            answer, other = test(a(m), b(m)), c(m)
            results = (answer[::2], answer[1::2]) if paired else (answer, ~answer)
            for write, result in zip(writes, results, strict=False):
                write(m, (combine or np.logical_and)(result, other))

        return step

    return build


@instruction("set")
def _set(op: Opcode) -> Builder:
    result, compared = op.types
    test, source = _comparison(op, compared)
    combine, halves = _COMBINE.get(op.take(*_COMBINE)), 2 if compared.endswith("x2") else 1
    size = DTYPES[result].itemsize // halves
    true = np.array([_ONE.get(result.removesuffix("x2"), 256**size - 1)], f"u{size}")

    def values(a: Array, b: Array, c: Array | None = None) -> Array:
        if combine is None or c is None:
            answer = test(a, b)
        else:
            a, b, c = same_length(a, b, c)
            answer = combine(test(a, b), c.repeat(halves))
        bits: Array = answer * true
        return bits.view(DTYPES[result])

    return pure(values, result, source, source, *["pred"] * bool(combine))


def _choose(a: Array, b: Array, first: Array) -> Array:
    count = np.count_nonzero(first)
    return a if count == len(first) else np.where(first, a, b) if count else b


@instruction("selp")
def _select(op: Opcode) -> Builder:
    return pure(_choose, op.type, op.type, op.type, "pred")


@instruction("slct")
def _select_by_sign(op: Opcode) -> Builder:
    result, tested = op.types
    return pure(lambda a, b, c: _choose(a, b, c >= 0), result, result, result, FLUSHED if op.take("ftz") else tested)
