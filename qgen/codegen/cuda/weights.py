"""The launches that give attention weights, after the main kernel."""

from functools import lru_cache

from qgen.codegen.cuda import general, scheduler, tile_map, vectors
from qgen.codegen.cuda.limits import WARP_SIZE, ceil_div
from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.signature import scalar
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

_FIELDS = (
    scalar("first_query", "int", "Earlier queries' weights are not wanted."),
    scalar("row_tiles", "int", "Each request has this many."),
    scalar("key_tiles", "int", "These cover kv_len, and perhaps more."),
    scalar("splits", "int"),
)
_TOTALS_BYTES = 8


@lru_cache(maxsize=1024)
def _module(variant: Variant, target: Target, schedule: Schedule, aligned: bool) -> Module:
    context = general.context(variant, schedule, aligned)
    return variant.module("weights", "cuda/weights.cu", target, *_FIELDS, *tile_map.fields(variant), **context)


def plan(variant: Variant, problem: Problem, target: Target) -> Plan:
    if problem.kv_len == 0:
        return Plan(())
    queries = min(problem.q_len, 1) if problem.weights == "last" else problem.q_len
    heads, rows = problem.batch * problem.kv_heads, queries * variant.spec.gqa
    together = queries if variant.spec.batch_invariant else problem.list_queries(queries)
    legal = general.schedules(variant, problem, target, together * variant.spec.gqa)
    schedule = next(each for each in legal if not each.method)  # There is no V to keep K for.
    row_tiles = scheduler.count_row_tiles(variant, problem, queries, schedule.rows)
    key_tiles = ceil_div(problem.kv_len, schedule.keys)
    resident = general.resident_blocks(variant, target, schedule)
    if not variant.spec.batch_invariant:
        splits = scheduler.even_splits(variant, problem, heads * row_tiles, resident, general.MIN_KEYS)
    elif queries <= scheduler.short_queries(variant):
        splits = scheduler.fixed_splits(variant, problem, queries)
    else:
        splits = 1

    module = _module(variant, target, schedule, vectors.is_aligned(variant, problem))
    scalars = {"first_query": problem.q_len - queries, "row_tiles": row_tiles, "key_tiles": key_tiles, "splits": splits}
    grids = {"total_weights": (heads * row_tiles, splits, 1)}
    if problem.lists:
        parts = scheduler.even_splits(variant, problem, heads, resident, general.MIN_KEYS)
        grids |= {"clear_weights": (heads * key_tiles, 1, 1), "write_weights": (heads, parts, 1)}
    else:
        grids["write_weights"] = heads * key_tiles, 1, 1
    block, shared_bytes = schedule.warps * WARP_SIZE, general.shared_bytes(variant, schedule)
    launches = (Launch(module, entry, grid, block, shared_bytes, scalars) for entry, grid in grids.items() if grid[0])
    unmapped = Plan(tuple(launches), heads * rows * splits * _TOTALS_BYTES)
    return tile_map.with_maps(variant, problem, unmapped, problem.batch * row_tiles, row_tiles)
