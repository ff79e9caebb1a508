"""The entry to attention's planners."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qgen.codegen.append import plan_append
from qgen.codegen.cpu import attention as cpu
from qgen.codegen.cuda import attention as cuda
from qgen.codegen.plan import Module, Plan
from qgen.codegen.variant import Problem, Variant, variant_of
from qgen.ir import validate
from qgen.ir.options import BlockLists
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import Target

PHASES = {"decode": (1, 32768), "prefill": (2048, 2048)}  # These queries and keys stand for each phase.
_QUERY_COUNTS = (*range(1, 130), 4096)  # No planner tells longer requests apart.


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


def typical_page_size(variant: Variant) -> int:
    """A page holds whole blocks of tokens. Without pages, it is 0."""
    return max(16, variant.k.token_unit, variant.v.token_unit) if variant.spec.paged else 0


def typical_problem(variant: Variant, phase: str, processors: int = 132) -> Problem:
    """A problem that stands for `phase` where there are no arrays, as when a source is printed."""
    validate.one_of("phase", phase, PHASES)
    q_len, kv_len = PHASES[phase]
    page_size = typical_page_size(variant)
    lists = BlockLists(min(q_len, 128), 128, kv_len // 1024) if variant.spec.key_blocks else None
    return Problem(1, 8, q_len, kv_len, processors, page_size=page_size, window=1024 * variant.spec.window, lists=lists)


def every_module(variant: Variant, target: Target, preferred: Sequence[Schedule] = ()) -> list[Module]:
    """All that calls of the variant can take, with `preferred` and without, on arrays that are aligned as allocated."""
    plans = (
        plan_attention(variant, problem, target, schedules)
        for schedules in {(), tuple(preferred)}
        for problem in _every_kind_of_problem(variant)
    )
    return list({launch.module.source: launch.module for plan in plans for launch in plan.launches}.values())


def _every_kind_of_problem(variant: Variant) -> Iterator[Problem]:
    """A plan's sources follow from its longest request, from whether most have one query, and from its weights."""
    decoding, many = typical_problem(variant, "decode"), _QUERY_COUNTS[-1]
    for queries in _QUERY_COUNTS:
        typical = replace(decoding, lists=decoding.lists and decoding.lists._replace(block_queries=queries))
        yield replace(typical, q_len=queries, weights="all")
        yield replace(typical, q_len=many)
        for batch in (1, many):
            yield replace(typical, batch=batch, q_len=queries, ragged=True)
            yield replace(typical, batch=batch, q_len=many, ragged=True, max_query_len=queries)


def attention_source(spec: AttentionSpec, target: Target, phase: str) -> str:
    """The kernel that serves `phase`, under its default schedule."""
    variant = variant_of(spec)
    return plan_attention(variant, typical_problem(variant, phase), target).main.module.source
