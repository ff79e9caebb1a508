"""Chooses the kernels of an attention call."""

from dataclasses import replace
from typing import Protocol

from qgen.codegen.cuda import decode, general, prefill, weights
from qgen.codegen.cuda.splits import WARP_SIZE, short_queries
from qgen.codegen.plan import Choose, Launch, Plan, choose_default
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target


class Skeleton(Protocol):
    def schedules(self, variant: Variant, problem: Problem, target: Target) -> tuple[Schedule, ...]:
        """The legal ones, the default first; none if the skeleton cannot take the problem."""

    def plan(self, variant: Variant, problem: Problem, target: Target, schedule: Schedule) -> Plan: ...


# In order of preference. The general kernel takes everything.
_FOR_MANY_ROWS: tuple[Skeleton, ...] = (prefill, general)
_FOR_ANY_ROWS: tuple[Skeleton, ...] = (decode, *_FOR_MANY_ROWS)


def plan(variant: Variant, problem: Problem, target: Target, choose: Choose) -> Plan:
    if problem.ragged:
        return _ragged(variant, problem, target, choose)
    main = _by_one_kernel(variant, problem, target, choose) if problem.q_len else Plan(())
    if not problem.weights:
        return main
    after = weights.plan(variant, problem, target)
    return Plan(main.launches + after.launches, max(main.workspace_bytes, after.workspace_bytes))


def _by_one_kernel(variant: Variant, problem: Problem, target: Target, choose: Choose) -> Plan:
    asked, is_long = problem, problem.ragged
    if variant.spec.batch_invariant:
        # The choice may follow only from whether a request is short.
        is_long = is_long or problem.q_len > short_queries(variant)
        q_len = 4096 if is_long else short_queries(variant)
        asked = replace(problem, batch=1, q_len=q_len, kv_len=4096, processors=128, ragged=False)
        choose = choose_default
    for skeleton in _FOR_MANY_ROWS if is_long else _FOR_ANY_ROWS:
        if legal := skeleton.schedules(variant, asked, target):
            return skeleton.plan(variant, problem, target, choose(legal))
    raise AssertionError("the general kernel takes every problem")


def _ragged(variant: Variant, problem: Problem, target: Target, choose: Choose) -> Plan:
    """The host cannot see which requests are short, so each of two kernels picks out its own."""
    mostly_single = problem.q_len <= problem.batch and not variant.spec.batch_invariant
    few = 1 if mostly_single else min(short_queries(variant), problem.q_len)
    # To its kernel, the short part looks like an even batch in which some queries are missing.
    parts = [(0, _by_one_kernel(variant, replace(problem, q_len=few, ragged=False), target, choose))]
    if problem.q_len > few:
        parts.append((few + 1, _by_one_kernel(variant, problem, target, choose)))

    starts_at = max(part.workspace_bytes for _, part in parts)
    launches = [
        replace(launch, scalars={**launch.scalars, "starts_at": starts_at, "min_queries": least})
        for least, part in parts
        for launch in part.launches
    ]
    order = Launch(launches[0].module, "order_requests", block=WARP_SIZE, scalars={"starts_at": starts_at})
    return Plan((order, *launches), starts_at + 4 * (problem.batch + 1))
