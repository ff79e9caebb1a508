"""What the structure of a traced mask proves about the keys that a query can see."""

from collections.abc import Iterator
from typing import NamedTuple

from qgen.ir.expr import Program


class Bounds(NamedTuple):
    """The mask keeps no key that `causal=` and `window=` would hide. If it `is_exact`, it hides no others."""

    causal: bool
    window: int | None
    is_exact: bool


def bounds_of(mask: Program) -> Bounds:
    causal, windows, is_exact = False, [], True
    for term in _conjuncts(mask, mask.outputs[0]):
        match _tree(mask, term):
            case ("less_equal", "kv_pos", "q_pos"):
                causal = True
            case ("greater", "kv_pos", ("subtract", "q_pos", int(window))) if window > 0:
                windows.append(window)
            case (
                "equal",
                ("floor_divide", ("subtract", "kv_pos", ("param", _, "b") as start), int(chunk)),
                ("floor_divide", ("subtract", "q_pos", same_start), same_chunk),
            ) if (start, chunk) == (same_start, same_chunk) and chunk > 0:
                # Two positions in one chunk are less than a chunk apart, wherever the request's chunks start.
                windows.append(chunk)
                is_exact = False
            case _:
                is_exact = False
    return Bounds(causal, min(windows, default=None), is_exact)


def _conjuncts(program: Program, position: int) -> Iterator[int]:
    node = program.nodes[position]
    if node.op == "logical_and":
        for arg in node.args:
            yield from _conjuncts(program, arg)
    else:
        yield position


def _tree(program: Program, position: int, depth: int = 4) -> object:
    """The top of an expression as nested tuples, with inputs as their names and integer constants as themselves."""
    node = program.nodes[position]
    if node.op == "input":
        return node.attr
    if node.op == "const":
        return int(node.value) if node.dtype == "int64" else node
    if not depth:
        return node
    args = [_tree(program, arg, depth - 1) for arg in node.args]
    return (node.op, node.attr, *args) if node.op == "param" else (node.op, *args)
