"""Prints a user's function over the CPU's vectors (cpu/functions.h)."""

from typing import NamedTuple

from qgen.codegen import printer
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.expr import COMPARISONS, Node, Program
from qgen.ir.stages import stages_of

# common/numpy.h has no functions of these names to fall back on, so cpu/numpy.h covers all their types.
_ALWAYS_VECTORS = COMPARISONS | {"input", "param", "cast", "divide", "logical_and", "logical_or"}


class Terms(NamedTuple):
    """How to fill the table of one side, the rows or the keys."""

    halves: int  # A term takes one, or two if it has 64 bits.
    offsets: int
    statements: list[str]


class VectorFunction(NamedTuple):
    row: Terms
    key: Terms
    pair: list[str]
    scalar_ops: list[str]  # These go lane by lane, unless they have a vector form for their type.


def print_vectors(program: Program, gqa: int) -> VectorFunction:
    nodes, stages = program.nodes, stages_of(program, gqa)
    sides = {"row": stages.row_terms, "key": stages.key_terms}
    reads = [at for at in stages.pair if nodes[at].op == "param"]
    operands = {*program.outputs, *(arg for at in stages.pair if at not in reads for arg in nodes[at].args)}
    constants = {at: printer.constant(node) for at, node in enumerate(nodes) if node.op == "const"}
    text = {at: f"every_lane<{printer.c_type(nodes[at].dtype)}>({value})" for at, value in constants.items()}

    tables = []
    for side, terms in sides.items():
        statements, values = printer.print_program(program, printer.SCALAR, terms)
        scalars, halves = dict(zip(terms, values, strict=True)), 0
        for at in sorted(operands.intersection(terms)):
            c_type = printer.c_type(nodes[at].dtype)
            statements.append(f"this->template set<{c_type}>({halves}, at, {scalars[at]});")
            text[at] = f"term<{c_type}>({side}, {halves})"
            halves += 2 if c_type == "double" or ITEMSIZE.get(nodes[at].dtype) == 8 else 1
        indices = scalars | constants if side == "row" else scalars
        for index, at in enumerate(reads):
            statements.append(f"this->offsets[{index}][at] = {' + '.join(_offsets(nodes[at], indices)) or 0};")
        tables.append(Terms(halves, len(reads), statements))

    pair = []
    for at in stages.pair:
        node = nodes[at]
        if node.op == "param":
            spilled = {arg: f"i{at}_{arg}" for arg in node.args if arg in stages.pair}
            pair += [f"const Scalars {name}({text[arg]});" for arg, name in spilled.items()]
            offsets = [f"{side}.offset({reads.index(at)}, i)" for side in sides]
            offsets += _offsets(node, {arg: f"{name}[i]" for arg, name in spilled.items()})
            element = f"element{node.attr}(args, {' + '.join(offsets)})"
            value = f"gather<{printer.c_type(node.dtype)}>([&](int i) INLINE_LAMBDA {{ return {element}; }})"
        else:
            value = "score" if node.op == "input" else _operation(node, nodes, [text[arg] for arg in node.args])
        text[at] = f"t{at}"
        pair.append(f"const auto t{at} = {value};")
    pair.append(f"return {text[program.outputs[0]]};")
    return VectorFunction(tables[0], tables[1], pair, sorted({nodes[at].op for at in stages.pair} - _ALWAYS_VECTORS))


def _offsets(read: Node, indices: dict[int, str]) -> list[str]:
    """The bytes that a read goes along each axis whose index is among those given."""
    return [f"offset{read.attr}(args, {axis}, {indices[arg]})" for axis, arg in enumerate(read.args) if arg in indices]


def _operation(node: Node, nodes: tuple[Node, ...], args: list[str]) -> str:
    if node.op in ("floor_divide", "remainder") and node.dtype in ("int32", "int64"):
        divisor = nodes[node.args[1]]
        if divisor.op == "const" and 0 < divisor.value < 2**31:
            args[1] = f"Constant<{divisor.value}>{{}}"
    name = f"cast<{printer.c_type(node.dtype)}>" if node.op == "cast" else node.op
    return f"lanes::{name}({', '.join(args)})"
