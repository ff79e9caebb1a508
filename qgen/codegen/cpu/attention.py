"""Chooses the kernels of an attention call. How they share it out among threads is left to cpu/tasks.h."""

from qgen.codegen.cpu import decode, prefill
from qgen.codegen.plan import Choose, Launch, Plan, choose_default
from qgen.codegen.variant import Problem, Variant
from qgen.ir.target import Target


def plan(variant: Variant, problem: Problem, target: Target, choose: Choose) -> Plan:
    is_invariant = variant.spec.batch_invariant
    choose = choose_default if is_invariant else choose
    short = decode.TILE_ROWS // variant.spec.gqa  # the most queries of a request that the decode kernel takes
    launches = []
    if short and (problem.ragged or problem.q_len <= short):
        is_single = is_invariant or problem.q_len <= (problem.batch if problem.ragged else 1)
        module = decode.module(variant, target, choose(decode.schedules(variant, target, is_single)))
        launches.append(Launch(module, "decode", scalars={"max_queries": short}))
    if problem.q_len > short or not launches:
        module = prefill.module(variant, target, choose(prefill.schedules(variant, target)))
        launches.append(Launch(module, "prefill", scalars={"min_queries": short + 1, "max_queries": problem.q_len}))
    if problem.weights:
        launches.append(_weights(variant, problem, target))
    return Plan(tuple(launches))


def _weights(variant: Variant, problem: Problem, target: Target) -> Launch:
    is_summed = problem.weights == "sum" and problem.q_len > 1
    scalars = {
        "first_query": max(problem.q_len - 1, 0) if problem.weights == "last" else 0,
        "task_queries": problem.q_len if is_summed else decode.TILE_ROWS,
        "is_summed": is_summed,
    }
    return Launch(decode.weights_module(variant, target), "weights", scalars=scalars)
