"""Prints a `mask_mod` in stages, for cuda/terms.h."""

from typing import NamedTuple

from qgen.codegen import printer
from qgen.ir.spec import AttentionSpec
from qgen.ir.stages import stages_of


class Stage(NamedTuple):
    declarations: list[str]
    results: list[str]
    types: list[str]


class MaskStages(NamedTuple):
    row: Stage
    key: Stage
    pair: Stage


def print_stages(spec: AttentionSpec) -> MaskStages:
    """Without a function there are no terms, and every pair is kept."""
    if (program := spec.mask_program) is None:
        return MaskStages(Stage([], [], []), Stage([], [], []), Stage([], ["true"], ["bool"]))
    stages, printed = stages_of(program, spec.gqa), []
    known: dict[int, str] = {}
    for side, terms in (("of_row", stages.row_terms), ("of_key", stages.key_terms)):
        types = [printer.c_type(program.nodes[at].dtype) for at in terms]
        printed.append(Stage(*printer.print_program(program, printer.SCALAR, list(terms)), types))
        known |= {at: f"{side}.term{index}" for index, at in enumerate(terms)}
    pair = Stage(*printer.print_program(program, printer.SCALAR, known=known), ["bool"])
    return MaskStages(printed[0], printed[1], pair)
