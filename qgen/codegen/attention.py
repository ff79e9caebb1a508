"""The entry to attention's planners."""

from collections.abc import Sequence

from qgen.codegen.append import plan_append
from qgen.codegen.cpu import attention as cpu
from qgen.codegen.cuda import attention as cuda
from qgen.codegen.plan import Plan
from qgen.codegen.variant import Problem, Variant, variant_of
from qgen.ir import validate
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import Target

PHASES = {"decode": (1, 32768), "prefill": (2048, 2048)}  # the queries and keys that stand for each


def candidates(variant: Variant, problem: Problem, target: Target) -> tuple[Schedule, ...]:
    """The legal schedules of the problem's main launch, the default first."""
    return (cuda.candidates if target.is_cuda else cpu.candidates)(variant, problem, target)


def plan_attention(variant: Variant, problem: Problem, target: Target, preferred: Sequence[Schedule] = ()) -> Plan:
    """Each launch takes the first `preferred` schedule that is legal for it, or else its default."""
    plan = Plan(())
    if problem.q_len or (problem.weights in ("last", "sum") and problem.kv_len):
        planner = cuda.plan if target.is_cuda else cpu.plan
        plan = planner(variant, problem, target, () if variant.spec.batch_invariant else preferred)
    if problem.new_len:  # It comes last, so that a call that fails has changed nothing.
        plan = Plan((*plan.launches, plan_append(variant, problem, target)), plan.workspace_bytes)
    return plan


def typical_problem(variant: Variant, phase: str, processors: int = 132) -> Problem:
    """A problem that stands for `phase` where there are no arrays, as when a source is printed."""
    validate.one_of("phase", phase, PHASES)
    q_len, kv_len = PHASES[phase]
    page_size = max(16, variant.k.token_block, variant.v.token_block) * variant.spec.paged
    return Problem(1, 8, q_len, kv_len, processors, page_size=page_size, window=1024 * variant.spec.window)


def attention_source(spec: AttentionSpec, target: Target, phase: str) -> str:
    """The kernel that serves `phase`, under its default schedule."""
    variant = variant_of(spec)
    return plan_attention(variant, typical_problem(variant, phase), target).main.module.source
