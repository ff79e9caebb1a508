"""Chooses the kernels of an attention call. How they divide it between threads is left to cpu/scheduler.h."""

from collections.abc import Sequence

from qgen.codegen.cpu import decode, prefill
from qgen.codegen.plan import Launch, Plan
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule, pick
from qgen.ir.target import Target

_MOST_FLOAT_ROWS = 8


def candidates(variant: Variant, problem: Problem, target: Target) -> tuple[Schedule, ...]:
    """The legal schedules of the main launch, the default first."""
    if not _has_decode(variant, problem, target):
        return prefill.schedules(variant, target)
    together = problem.list_queries(problem.most_queries)
    # A packed batch with no more queries than requests most likely has one in each.
    is_single = together <= 1 or (problem.ragged and problem.q_len <= problem.batch)
    # So do the short requests of a cache's step that also has a prompt.
    is_single |= variant.cache is not None and together > _most_decode_queries(variant, target)
    return decode.schedules(variant, target, is_single or variant.spec.batch_invariant)


def plan(variant: Variant, problem: Problem, target: Target, preferred: Sequence[Schedule]) -> Plan:
    """The first launch checks every request, and clears the rows that belong to none."""
    launches: list[Launch] = []
    short = _most_decode_queries(variant, target)
    if problem.list_queries(problem.most_queries) <= short:  # Then even long requests have short tiles.
        short = max(short, problem.most_queries)
    if _has_decode(variant, problem, target):
        module = decode.module(variant, target, pick(candidates(variant, problem, target), preferred))
        launches.append(Launch(module, "decode", scalars={"min_queries": 0, "max_queries": short}))
    if problem.most_queries > short or not launches:
        module = prefill.module(variant, target, pick(prefill.schedules(variant, target), preferred))
        served = {"min_queries": short + 1 if launches else 0, "max_queries": problem.q_len}
        launches.append(Launch(module, "prefill", scalars=served))
    if problem.weights:
        launches.append(_weights(variant, problem, target))
    return Plan(tuple(launches))


def _most_decode_queries(variant: Variant, target: Target) -> int:
    """Where only prefill multiplies in 16 bits, it overtakes decode sooner. But it splits no invariant request."""
    is_overtaken = prefill.methods(variant, target)[0] != "float32" and not all(decode.in_words(variant, target))
    rows = _MOST_FLOAT_ROWS if is_overtaken and not variant.spec.batch_invariant else decode.TILE_ROWS
    return rows // variant.spec.gqa


def _has_decode(variant: Variant, problem: Problem, target: Target) -> bool:
    """Whether some request may be short enough for the decode kernel."""
    short = _most_decode_queries(variant, target)
    return short > 0 and (problem.ragged or problem.padded or problem.list_queries(problem.most_queries) <= short)


def _weights(variant: Variant, problem: Problem, target: Target) -> Launch:
    is_summed = problem.weights == "sum" and problem.q_len > 1
    scalars = {
        "first_query": max(problem.q_len - 1, 0) if problem.weights == "last" else 0,
        "task_queries": problem.q_len if is_summed else decode.TILE_ROWS,
        "is_summed": is_summed,
    }
    return Launch(decode.weights_module(variant, target), "weights", scalars=scalars)
