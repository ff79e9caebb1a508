"""Chooses the launches of an attention call, and the kernel of each."""

from collections.abc import Sequence
from typing import Protocol

from qgen.codegen.cuda import decode, general, hopper_mla, hopper_prefill, prefill, scheduler, weights
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, Work, short_queries
from qgen.codegen.plan import Plan
from qgen.codegen.variant import Problem, Variant
from qgen.ir import schedule as schedules
from qgen.ir.schedule import CheckedSchedule, Schedule
from qgen.ir.target import WGMMA, Target

_FEW_QUERIES = 16  # The device balances the keys of drafts up to this long, and of all that decode takes.
_MANY_QUERIES = 4096  # With batch_invariant, this stands for any long request.


class Generator(Protocol):
    def schedules(self, variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
        """The legal ones for requests of `rows` rows, the default first; none if the kernel cannot take them."""

    def kernel(
        self, variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler
    ) -> Kernel: ...


def candidates(variant: Variant, problem: Problem, target: Target) -> tuple[Schedule, ...]:
    return tuple(_choose(variant, problem, target, _divide(variant, problem)[0]))


def plan(variant: Variant, problem: Problem, target: Target, preferred: Sequence[Schedule]) -> Plan:
    parts = []
    for work in _divide(variant, problem) if problem.q_len else ():
        kernel = _checked_kernel(variant, problem, target, work, preferred)
        if kernel is None:
            generators = _choose(variant, problem, target, work)
            schedule = schedules.pick(tuple(generators), preferred)
            kernel = generators[schedule].kernel(variant, problem, target, schedule, work.scheduler)
        parts.append(scheduler.plan(variant, problem, work, kernel))
    if problem.weights:
        parts.append(weights.plan(variant, problem, target))
    launches = tuple(launch for part in parts for launch in part.launches)
    return Plan(launches, max((part.workspace_bytes for part in parts), default=0))


def default_kernel(variant: Variant, problem: Problem, target: Target) -> tuple[Work, Kernel]:
    """The main launch's work and kernel, where no schedule is preferred."""
    work = _divide(variant, problem)[0]
    schedule, generator = next(iter(_choose(variant, problem, target, work).items()))
    return work, generator.kernel(variant, problem, target, schedule, work.scheduler)


def most_balanced_queries(variant: Variant) -> int:
    """Of a request that the balanced scheduler takes, where the host knows that none is longer."""
    return max(_FEW_QUERIES, decode.MAX_ROWS // variant.spec.gqa)


def _checked_kernel(
    variant: Variant, problem: Problem, target: Target, work: Work, preferred: Sequence[Schedule]
) -> Kernel | None:
    """sm_90 gets a wgmma kernel only if the tuner has checked that very source, whatever options shaped it."""
    if target.capability != WGMMA.capability:
        return None
    for checked in preferred:
        if isinstance(checked, CheckedSchedule) and (
            generator := _choose(variant, problem, WGMMA, work).get(checked.plain)
        ):
            kernel = generator.kernel(variant, problem, WGMMA, checked.plain, work.scheduler)
            if kernel.module.digest == checked.digest:
                return kernel
    return None


def _divide(variant: Variant, problem: Problem) -> tuple[Work, ...]:
    """The host cannot see which packed or padded requests are short, so each of two launches may pick out its own."""
    most, short = problem.most_queries, short_queries(variant)
    is_invariant, is_known = variant.spec.batch_invariant, not problem.ragged or problem.max_query_len is not None
    few = most_balanced_queries(variant) if is_known and not is_invariant else short
    if most <= few:
        return (Work("balanced", most, 0, problem.q_len),)
    if not problem.ragged and not problem.padded:
        return (Work("grid", most, 0, problem.q_len),)
    if problem.ragged and problem.q_len <= problem.batch and not is_invariant:  # Most requests then have one query.
        short = 1
    return Work("balanced", short, 0, short), Work("grid", most, short + 1, problem.q_len)


def _choose(variant: Variant, problem: Problem, target: Target, work: Work) -> dict[Schedule, Generator]:
    """The legal schedules, the default first, and the kernel of each."""
    is_short, queries = work.scheduler == "balanced", problem.list_queries(work.queries)
    if variant.spec.batch_invariant:  # The choice may follow only from whether a request is short.
        queries = short_queries(variant) if is_short else _MANY_QUERIES
    has_tensor_cores = variant.spec.dtype != "float32" and target.capability >= 80
    has_few_rows = is_short or variant.spec.key_blocks  # Lists can cut a long request into such tiles.
    in_order: tuple[Generator, ...] = (decode, prefill, general) if has_few_rows else (prefill, general)
    rivals: tuple[Generator, ...] = (hopper_mla,) if is_short else (hopper_mla, hopper_prefill)

    def offers(generator: Generator) -> dict[Schedule, Generator]:
        return dict.fromkeys(generator.schedules(variant, problem, target, queries * variant.spec.gqa), generator)

    # Hopper's own kernels go first, and the portable one stays for a tuner to compare.
    ahead = {schedule: rival for rival in rivals if has_tensor_cores for schedule in offers(rival)}
    for generator in in_order if has_tensor_cores else in_order[-1:]:
        if legal := offers(generator):
            return ahead | legal
    raise AssertionError("the general kernel takes every problem")
