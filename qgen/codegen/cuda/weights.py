"""The two launches that give attention weights, after the main kernel."""

from dataclasses import replace

from qgen.codegen.cuda import general, pieces, splits
from qgen.codegen.cuda.splits import WARP_SIZE, ceil_div
from qgen.codegen.plan import Launch, Plan
from qgen.codegen.signature import scalar
from qgen.codegen.variant import Problem, Variant
from qgen.ir.target import Target

_FIRST_QUERY = scalar("first_query", "int", "the first whose weights are wanted")
_TOTALS_BYTES = 8


def plan(variant: Variant, problem: Problem, target: Target) -> Plan:
    if problem.kv_len == 0:
        return Plan(())
    wanted = replace(problem, q_len=min(problem.q_len, 1) if problem.weights == "last" else problem.q_len)
    schedule = general.schedules(variant, wanted, target)[0]
    module = general.scores_module(
        "weights", variant, target, schedule, pieces.is_aligned(variant, problem), _FIRST_QUERY
    )
    heads, rows = problem.batch * problem.kv_heads, wanted.q_len * variant.spec.gqa
    row_tiles = ceil_div(rows, schedule.rows)
    resident = general.resident_blocks(variant, target, schedule)
    scalars = splits.split_scalars(variant, wanted, max(heads * row_tiles, 1), resident, least_keys=128)
    scalars |= {"first_query": problem.q_len - wanted.q_len, "max_queries": wanted.q_len, "row_tiles": row_tiles}

    grids = {
        "total_weights": (heads * row_tiles, scalars["splits"], 1),
        "write_weights": (heads * ceil_div(problem.kv_len, schedule.keys), 1, 1),
    }
    block, shared_bytes = schedule.warps * WARP_SIZE, general.shared_bytes(variant, schedule)
    launches = (Launch(module, entry, grid, block, shared_bytes, scalars) for entry, grid in grids.items() if grid[0])
    return Plan(tuple(launches), heads * rows * scalars["splits"] * _TOTALS_BYTES)
