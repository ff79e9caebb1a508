"""Chooses the kernels of an attention call."""

from qgen.codegen.plan import Choose, Plan
from qgen.codegen.variant import Problem, Variant
from qgen.ir.target import Target


def plan(variant: Variant, problem: Problem, target: Target, choose: Choose) -> Plan:
    raise NotImplementedError
