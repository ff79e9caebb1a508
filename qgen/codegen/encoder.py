"""A format's encoding rule, as the statements of `encode` in common/conversion.h."""

from dataclasses import dataclass, replace

import numpy as np

from qgen.codegen import printer
from qgen.ir.element import Element
from qgen.ir.encoder import per_element_nodes
from qgen.ir.expr import REDUCTIONS, Node, Program
from qgen.ir.format import Format


@dataclass(frozen=True)
class Statement:
    """`head` alone, or with a `body`, a call whose last argument is a function of each element that gives `result`."""

    head: str
    body: tuple[str, ...] = ()
    result: str = ""


# Reductions of the values themselves, which the CPU finds on their bits: see cpu/extremes.h.
_OF_RANGE = {"block_min": "range.low", "block_max": "range.high", "first_largest": "first_largest(blocks, range)"}
_RANGE = Statement("const Range range = blocks.range();")


def print_encoder(format: Format, input_dtype: str, on_cpu: bool, may_overwrite: bool) -> list[Statement]:
    """What a block shares is computed once. What varies within it is computed anew in each pass over its elements.

    With `may_overwrite`, a last reduction that sums something of the elements leaves them in the values' place.
    """
    program = _with_clips(format.encoder)
    if on_cpu and format.element.kind in ("signed", "unsigned"):
        program = _with_short_rounding(program, input_dtype)
    varying = per_element_nodes(program)
    constants = {
        position: f"{'real' if node.dtype == 'float32' else 'truth'}({printer.constant(node)})"
        for position, node in enumerate(program.nodes)
        if node.op == "const"
    }
    shared: dict[int, str] = {}
    elements, *scale_and_bias = program.outputs
    keeper = _last_sum_of(program, elements) if may_overwrite and elements in varying else None

    def over_elements(head: str, position: int, keeps: bool = False) -> Statement:
        known = constants | {at: f"own({name})" for at, name in shared.items()}
        outputs = [position, *[elements] * keeps]
        body, (result, *kept) = printer.print_program(program, printer.EXACT, outputs, known, input_dtype)
        return Statement(head, (*body, *(f"own.keep({text});" for text in kept)), result)

    statements: list[Statement] = []
    for position, node in enumerate(program.nodes):
        if position in varying or position in constants:
            continue
        declared = f"const auto t{position} ="
        if node.op in REDUCTIONS:
            reduction, operand = node.op, node.args[0]
            if reduction == "block_max" and program.nodes[operand].op == "absolute":
                reduction, operand = "block_amax", program.nodes[operand].args[0]
            of_values = on_cpu and program.nodes[operand].op == "input"
            if of_values and reduction == "block_amax":
                statements.append(Statement(f"{declared} blocks.amax();"))
            elif of_values and reduction in _OF_RANGE:
                statements += [] if _RANGE in statements else [_RANGE]
                statements.append(Statement(f"{declared} {_OF_RANGE[reduction]};"))
            else:
                statements.append(over_elements(f"{declared} {reduction}(blocks", operand, position == keeper))
        else:
            _, (text,) = printer.print_program(program, printer.EXACT, [position], constants | shared, input_dtype)
            statements.append(Statement(f"{declared} {text};"))
        shared[position] = f"t{position}"

    scale, bias, *_ = *((constants | shared)[at] for at in scale_and_bias), "Real{}", "Real{}"
    # The CPU takes the last function back, and calls it once it has several groups of blocks' scales.
    head = f"{'return ' * on_cpu}blocks.finish({scale}, {bias}"
    return [*statements, over_elements(head, elements) if keeper is None else Statement(head, result="x")]


def _last_sum_of(program: Program, position: int) -> int | None:
    """The program's last reduction, if it is a sum that depends on that node."""
    dependents, last = {position}, None
    for at, node in enumerate(program.nodes):
        if dependents.intersection(node.args):
            dependents.add(at)
        if node.op in REDUCTIONS:
            last = at if at in dependents and node.op in ("block_sum", "block_mean") else None
    return last


def _with_clips(program: Program) -> Program:
    """A maximum or a minimum with a constant takes one instruction, as only one side can be NaN and ties are known."""

    def cheaper(node: Node) -> Node:
        if node.op not in ("maximum", "minimum") or (bound := program.nodes[node.args[1]]).op != "const":
            return node
        if abs(bound.value) > 0:
            return node._replace(op="clip_below" if node.op == "maximum" else "clip_above")
        is_plus_zero = bound.value == 0 and not np.signbit(bound.value)
        return node._replace(op="clip_at_zero") if node.op == "maximum" and is_plus_zero else node

    return replace(program, nodes=tuple(map(cheaper, program.nodes)))


def _with_short_rounding(program: Program, input_dtype: str) -> Program:
    """An element that is rounded to bfloat16 only to become an integer needs no care at the ends of that type."""
    elements, *scale_and_bias = program.outputs
    node = program.nodes[elements]
    if node.op != "round_to" or (input_dtype if node.attr == "input" else node.attr) != "bfloat16":
        return program
    short = Node("bfloat16_for_code", "float32", node.args)
    return Program((*program.nodes, short), (len(program.nodes), *scale_and_bias))


def table_steps(element: Element) -> list[tuple[float, int]]:
    """A table's codes by rising level, each with the float32 midpoint above which it is nearer than the one before."""
    order = np.argsort(element.levels)
    levels = np.array(element.levels)[order]
    midpoints = ((levels[:-1] + levels[1:]) / 2).astype(np.float32)
    return list(zip([-np.inf, *midpoints.tolist()], order.tolist(), strict=False))
