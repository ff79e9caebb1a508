"""A format's encoding rule, as the statements of `encode` in common/encoder.h."""

from dataclasses import dataclass

import numpy as np

from qgen.codegen import printer
from qgen.ir.element import Element
from qgen.ir.encoder import per_element_nodes
from qgen.ir.expr import REDUCTIONS, Program


@dataclass(frozen=True)
class Statement:
    """`head` alone, or with a `body`, a call whose last argument is a function of each element that gives `result`."""

    head: str
    body: tuple[str, ...] = ()
    result: str = ""


def print_encoder(program: Program, input_dtype: str) -> list[Statement]:
    """What a block shares is computed once. What varies within it is computed anew in each pass over its elements."""
    varying = per_element_nodes(program)
    constants = {
        position: f"{'real' if node.dtype == 'float32' else 'truth'}({printer.constant(node)})"
        for position, node in enumerate(program.nodes)
        if node.op == "const"
    }
    shared: dict[int, str] = {}

    def over_elements(head: str, position: int) -> Statement:
        known = constants | {at: f"own({name})" for at, name in shared.items()}
        body, (result,) = printer.print_program(program, printer.EXACT, [position], known, input_dtype)
        return Statement(head, tuple(body), result)

    statements = []
    for position, node in enumerate(program.nodes):
        if position in varying or position in constants:
            continue
        declared = f"const auto t{position} ="
        if node.op in REDUCTIONS:
            reduction, operand = node.op, node.args[0]
            if reduction == "block_max" and program.nodes[operand].op == "absolute":
                reduction, operand = "block_amax", program.nodes[operand].args[0]
            statements.append(over_elements(f"{declared} {reduction}(blocks", operand))
        else:
            _, (text,) = printer.print_program(program, printer.EXACT, [position], constants | shared, input_dtype)
            statements.append(Statement(f"{declared} {text};"))
        shared[position] = f"t{position}"

    elements, *sides = program.outputs
    scale, bias, *_ = *((constants | shared)[side] for side in sides), "Real{}", "Real{}"
    return [*statements, over_elements(f"blocks.finish({scale}, {bias}", elements)]


def table_steps(element: Element) -> list[tuple[float, int]]:
    """A table's codes by rising level, each with the float32 midpoint above which it is nearer than the one before."""
    order = np.argsort(element.levels)
    levels = np.array(element.levels)[order]
    midpoints = ((levels[:-1] + levels[1:]) / 2).astype(np.float32)
    return list(zip([-np.inf, *midpoints.tolist()], order.tolist(), strict=False))
