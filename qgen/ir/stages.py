"""Splits a user's function by what its values depend on, so that a kernel computes each no more often than it must."""

from enum import Flag, auto
from typing import NamedTuple

from qgen.ir.expr import Node, Program


class Varies(Flag):
    """With what a value changes, within one tile. A tile has one request and one KV head."""

    NEVER = 0
    ROW = auto()
    KEY = auto()
    PAIR = ROW | KEY


class Stages(NamedTuple):
    """Positions in the program. A *term* is a value of one row, or of one key, that the pair stage reads."""

    row_terms: tuple[int, ...]  # These include what is the same for the whole tile, but no constants.
    key_terms: tuple[int, ...]
    pair: tuple[int, ...]


def stages_of(program: Program, gqa: int) -> Stages:
    nodes = program.nodes
    varies: list[Varies] = []
    for node in nodes:
        found = Varies.NEVER
        if node.op == "input":
            head = Varies.ROW if gqa > 1 else Varies.NEVER
            inputs = {"score": Varies.PAIR, "b": Varies.NEVER, "h": head, "q_pos": Varies.ROW, "kv_pos": Varies.KEY}
            found = inputs[str(node.attr)]
        elif not _follows_kv_head(nodes, node, gqa):
            for arg in node.args:
                found |= varies[arg]
        varies.append(found)
    pair = tuple(position for position, found in enumerate(varies) if found is Varies.PAIR)
    read = {*program.outputs, *(arg for position in pair for arg in nodes[position].args)}
    terms = sorted(position for position in read.difference(pair) if nodes[position].op != "const")
    return Stages(
        tuple(position for position in terms if varies[position] is not Varies.KEY),
        tuple(position for position in terms if varies[position] is Varies.KEY),
        pair,
    )


def _follows_kv_head(nodes: tuple[Node, ...], node: Node, gqa: int) -> bool:
    """Whether the node is `h // n`, which is the same for all heads of a group."""
    if node.op != "floor_divide":
        return False
    dividend, divisor = (nodes[arg] for arg in node.args)
    return dividend.attr == "h" and divisor.op == "const" and divisor.value > 0 and divisor.value % gqa == 0


def reads(program: Program, name: str) -> bool:
    """Whether the function's result depends on this argument."""
    return any(node.op == "input" and node.attr == name for node in program.nodes)
