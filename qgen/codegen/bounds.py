"""Prints a `mask_mod` over intervals (common/bounds.h), so that a kernel can judge a whole tile at once."""

from typing import NamedTuple

from qgen.codegen import printer
from qgen.ir.dtypes import INTEGERS
from qgen.ir.expr import COMPARISONS, Node, Program
from qgen.ir.stages import stages_of

_DIALECT = printer.Dialect("bounds", {})
_WHOLE_NUMBERS = frozenset({"bool", *INTEGERS}) - {"uint64"}  # Rules work in int64.
_RULES = {
    "cast", "where", "param", "negative", "invert", "absolute", "add", "subtract", "multiply", "minimum", "maximum",
    "floor_divide", "remainder", "bitwise_and", "right_shift", "logical_and", "logical_or", "logical_xor",
    "logical_not",
}  # fmt: skip

Printed = tuple[list[str], list[str]]


class MaskBounds(NamedTuple):
    """The terms are computed for each row and each key, and only the pair stage goes by rules."""

    row_terms: Printed
    key_terms: Printed
    pair: Printed
    arrays: list[int]  # The pair stage reads these params.


def print_bounds(program: Program, gqa: int) -> MaskBounds:
    nodes, stages = program.nodes, stages_of(program, gqa)
    known = {at: f"bounds::exactly({printer.constant(node)})" for at, node in enumerate(nodes) if _is_number(node)}
    bounded = set(known)
    for position in (*stages.row_terms, *stages.key_terms, *stages.pair):
        node = nodes[position]
        if position in stages.pair and _has_rule(node) and bounded.issuperset(node.args):
            bounded.add(position)
        elif node.dtype in _WHOLE_NUMBERS:
            bounded.add(position)
            known[position] = f"bounds::anything<{node.dtype}>()"

    needed = set(program.outputs)
    for position in reversed(stages.pair):
        if position in needed and position not in known:
            needed.update(nodes[position].args)
    printed = []
    for side, terms in (("row", stages.row_terms), ("key", stages.key_terms)):
        used = [position for position in terms if position in needed]
        known |= {at: f"bounds::cast<{nodes[at].dtype}>({side}[{index}])" for index, at in enumerate(used)}
        printed.append(printer.print_program(program, printer.SCALAR, used))
    arrays = {int(str(nodes[at].attr)) for at in needed.difference(known) if nodes[at].op == "param"}
    return MaskBounds(printed[0], printed[1], printer.print_program(program, _DIALECT, known=known), sorted(arrays))


def _is_number(node: Node) -> bool:
    return node.op == "const" and node.dtype != "uint64" and bool(node.value == node.value)


def _has_rule(node: Node) -> bool:
    """Float arithmetic has none, since it can give NaN. An integer may still be cast and compared as a float."""
    if node.op in COMPARISONS or (node.op == "cast" and node.dtype.startswith("float")):
        return True
    return node.op in _RULES and node.dtype in _WHOLE_NUMBERS
