"""Grids and workspaces for the two schedulers, cuda/balanced_scheduler.h and cuda/grid_scheduler.h."""

from functools import lru_cache
from typing import Literal, NamedTuple

from qgen.codegen.cuda import limits, tile_map
from qgen.codegen.cuda.limits import WARP_SIZE, ceil_div
from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.signature import Field, scalar
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule

Scheduler = Literal["balanced", "grid"]

_FIELDS: dict[Scheduler, tuple[Field, ...]] = {
    "balanced": (
        scalar("max_queries", "int", "A request with more is left to the next launch."),
        scalar("max_rows", "int", "No valid request has more on one KV head."),
        scalar("min_run", "int", "A block takes at least this much cost."),
        scalar("splits", "int", "With batch_invariant, no tile has more."),
    ),
    "grid": (
        scalar("min_queries", "int", "A request with fewer was served by the launch before."),
        scalar("row_tiles", "int", "Without cu_seqlens_q, each request has this many."),
        scalar("splits", "int"),
    ),
}

_SHORT_ROWS = 16


class Work(NamedTuple):
    """One launch's part of a problem: the requests that have from `min_queries` to `max_queries` queries."""

    scheduler: Scheduler
    queries: int  # No valid one of them has more.
    min_queries: int
    max_queries: int


class Kernel(NamedTuple):
    """A module whose entry calls `for_splits`, and what its blocks need."""

    module: Module
    schedule: Schedule
    shared_bytes: int
    resident: int  # An SM holds this many blocks.
    min_keys: int  # Fewer keys are not worth a split.


def fields(variant: Variant, scheduler: Scheduler) -> tuple[Field, ...]:
    return *_FIELDS[scheduler], *tile_map.fields(variant)


def count_row_tiles(variant: Variant, problem: Problem, queries: int, tile_rows: int) -> int:
    """The tiles of rows that a request with this many queries has on one KV head."""
    together = problem.list_queries(queries)
    return ceil_div(together * variant.spec.gqa, tile_rows) * ceil_div(queries, max(together, 1))


def short_queries(variant: Variant) -> int:
    """The most queries of a request that counts as decoding, where that must follow from the request alone."""
    return max(1, _SHORT_ROWS // variant.spec.gqa)


def divides_pages(variant: Variant, keys: int) -> bool:
    """A tile of keys must lie in one of a cache's pages."""
    return not variant.cache or variant.cache.page_tokens % keys == 0


def plan(variant: Variant, problem: Problem, work: Work, kernel: Kernel) -> Plan:
    grid, scalars, partials = (_balanced if work.scheduler == "balanced" else _grid)(variant, problem, work, kernel)
    module, block = kernel.module, kernel.schedule.warps * WARP_SIZE
    partial_bytes = 16 + 16 * ceil_div(variant.v.width, 4)  # This is sizeof(Partial).
    workspace_bytes = limits.WORKSPACE_HEADER_BYTES + partials * partial_bytes if partials or problem.ragged else 0
    attending = Plan((Launch(module, module.name, grid, block, kernel.shared_bytes, scalars),), workspace_bytes)
    if work.scheduler == "grid":
        maps, request_maps = grid[0] // problem.kv_heads, 0 if problem.ragged else scalars["row_tiles"]
    else:
        request_maps = max(count_row_tiles(variant, problem, work.queries, kernel.schedule.rows), 1)
        maps = problem.batch * request_maps
    return tile_map.with_maps(variant, problem, attending, maps, request_maps)


# These are the grid, the scalars and the number of partials.
_Layout = tuple[tuple[int, int, int], dict[str, int], int]


def _balanced(variant: Variant, problem: Problem, work: Work, kernel: Kernel) -> _Layout:
    schedule, rows = kernel.schedule, work.queries * variant.spec.gqa
    heads = problem.batch * problem.kv_heads
    iterations = ceil_div(_usual_keys(variant, problem, work.queries), schedule.keys)
    passes = 2 if variant.cache else 1
    tiles = heads * count_row_tiles(variant, problem, work.queries, schedule.rows)
    cost = tiles * (iterations * limits.ITERATION_COST + passes * limits.SPLIT_COST)
    if problem.ragged:
        cost += problem.q_len  # Blocks also fill the rows that no request owns.
    elif problem.padded:
        cost += problem.batch * problem.q_len
    min_run = ceil_div(kernel.min_keys, schedule.keys) * limits.ITERATION_COST + limits.SPLIT_COST
    blocks = max(1, min(ceil_div(cost, min_run), problem.processors * kernel.resident))

    splits = fixed_splits(variant, problem, work.queries) if variant.spec.batch_invariant else 0
    if variant.spec.batch_invariant:
        partials = heads * rows * splits if splits > 1 else 0
    else:
        partials = 2 * (blocks - 1) * min(rows, schedule.rows)
    scalars = {"max_queries": work.max_queries, "max_rows": rows, "min_run": min_run, "splits": splits}
    return (blocks, 1, 1), scalars, partials


def _grid(variant: Variant, problem: Problem, work: Work, kernel: Kernel) -> _Layout:
    rows, tile_rows = problem.q_len * variant.spec.gqa, kernel.schedule.rows
    row_tiles = count_row_tiles(variant, problem, problem.q_len, tile_rows)
    if problem.ragged:
        busy, numbers = row_tiles, rows // tile_rows + problem.batch
        numbers += problem.q_len // problem.lists.block_queries if problem.lists else 0
    elif problem.padded:  # Only one request need be long. The kernel divides its splits among all that are.
        busy, numbers = row_tiles, row_tiles * problem.batch
    else:
        busy = numbers = row_tiles * problem.batch
        rows *= problem.batch
    # With batch_invariant, many queries are never split: at a fixed size, partials would grow as queries times keys.
    splits = 1
    if not variant.spec.batch_invariant:
        splits = even_splits(variant, problem, busy * problem.kv_heads, kernel.resident, kernel.min_keys)
    scalars = {"min_queries": work.min_queries, "row_tiles": row_tiles, "splits": splits}
    return (max(numbers * problem.kv_heads, 1), splits, 1), scalars, rows * problem.kv_heads * splits * (splits > 1)


def _usual_keys(variant: Variant, problem: Problem, queries: int) -> int:
    """The most that a tile sees, unless a window comes with a q_offset and without `causal`."""
    if problem.lists:
        return problem.lists.listed_blocks * problem.lists.block_keys
    return min(problem.kv_len, problem.window + queries) if variant.spec.window else problem.kv_len


def fixed_splits(variant: Variant, problem: Problem, queries: int) -> int:
    """The most splits that batch_invariant can give a tile."""
    keys = problem.kv_len + (WARP_SIZE if variant.cache else 0)  # In a cache, a tile's origin may lie before key 0.
    if problem.lists:
        keys = _usual_keys(variant, problem, queries)
    elif variant.spec.window and variant.spec.causal:
        keys = min(keys, problem.window + queries + WARP_SIZE)  # A tile's origin is at most a warp's keys early.
    return min(max(1, ceil_div(keys, limits.FIXED_SPLIT_KEYS)), limits.MAX_SPLITS)


def even_splits(variant: Variant, problem: Problem, tiles: int, resident: int, min_keys: int) -> int:
    """How many splits of `min_keys` or more to make of each tile, where an SM holds `resident` blocks."""
    most = min(max(1, _usual_keys(variant, problem, problem.most_queries) // min_keys), limits.MAX_SPLITS)
    return _split_count(max(tiles, 1), problem.processors * resident, most)


@lru_cache(maxsize=4096)
def _split_count(blocks: int, room: int, most: int) -> int:
    """Splits for `blocks` on a GPU that holds `room` at once: the fewest that fill its waves nearly as well as any."""
    if blocks >= 0.8 * room:
        return 1
    filled = [blocks * splits / (ceil_div(blocks * splits, room) * room) for splits in range(1, most + 1)]
    enough = 0.85 * max(filled)
    return next(splits for splits, share in enumerate(filled, 1) if share >= enough)
