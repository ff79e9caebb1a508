"""Grids over tiles of rows and splits of keys, for every skeleton that includes cuda/splits.h."""

from functools import lru_cache

from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.signature import scalar
from qgen.codegen.variant import SERVED_QUERIES, Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

FIELDS = (
    scalar("starts_at", "int64", "with cu_seqlens_q, where in the workspace order_requests writes"),
    *SERVED_QUERIES,
    scalar("row_tiles", "int", "of each request; 0 if they differ"),
    scalar("splits", "int"),
    scalar("split_keys", "int", "0 to divide each tile's keys evenly"),
    scalar("is_merged", "int", "whether rows go to the workspace, for merge_splits"),
)

WARP_SIZE = 32
MERGE_THREADS = 128
INVARIANT_SPLIT_KEYS = 1024  # a multiple of every tile of keys
_MOST_SPLITS = 256
_MOST_INVARIANT_SPLITS = 65535  # a grid's y; the last split takes whatever is left
_SHORT_ROWS = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def has_tensor_cores(variant: Variant, target: Target) -> bool:
    return variant.spec.dtype != "float32" and target.capability >= 80


def short_queries(variant: Variant) -> int:
    """The most queries of a request that counts as decoding, where that must follow from the request alone."""
    return max(1, _SHORT_ROWS // variant.spec.gqa)


@lru_cache(maxsize=4096)
def split_count(blocks: int, room: int, most: int) -> int:
    """Splits for `blocks` on a GPU that holds `room` at once: the fewest that fill its waves nearly as well as any."""
    if blocks >= 0.8 * room:
        return 1
    filled = [blocks * splits / (ceil_div(blocks * splits, room) * room) for splits in range(1, most + 1)]
    enough = 0.85 * max(filled)
    return next(splits for splits, share in enumerate(filled, 1) if share >= enough)


def split_scalars(variant: Variant, problem: Problem, blocks: int, resident: int, least_keys: int) -> dict[str, int]:
    """How to split the keys of `blocks` tiles, of which an SM holds `resident`, into runs of `least_keys` or more."""
    spec, keys = variant.spec, problem.kv_len
    if spec.batch_invariant:
        # Many queries are never split: at a fixed size, their partials would grow as queries times keys.
        if problem.ragged or problem.q_len > short_queries(variant):
            return {"splits": 1, "split_keys": 0, "is_merged": 0}
        if spec.window and spec.causal:
            keys = min(keys, problem.window + INVARIANT_SPLIT_KEYS)  # with room for the queries, and for alignment
        splits = min(max(1, ceil_div(keys, INVARIANT_SPLIT_KEYS)), _MOST_INVARIANT_SPLITS)
        return {"splits": splits, "split_keys": INVARIANT_SPLIT_KEYS, "is_merged": 1}
    if spec.window:
        keys = min(keys, problem.window + problem.q_len)
    splits = split_count(blocks, problem.processors * resident, min(max(1, keys // least_keys), _MOST_SPLITS))
    return {"splits": splits, "split_keys": 0, "is_merged": splits > 1}


def split_plan(
    variant: Variant,
    problem: Problem,
    schedule: Schedule,
    module: Module,
    entry: str,
    shared_bytes: int,
    *,
    resident: int = 1,
    least_keys: int = 256,
) -> Plan:
    """A launch of `entry`, which finds its work by `locate_tile<schedule.rows, ...>`, and the merge if it needs one."""
    gqa = variant.spec.gqa
    row_tiles = ceil_div(problem.q_len * gqa, schedule.rows)
    if problem.ragged:
        queries, busy, slots = problem.q_len, row_tiles, problem.q_len * gqa // schedule.rows + problem.batch
    else:
        queries, busy, slots = problem.q_len * problem.batch, row_tiles * problem.batch, row_tiles * problem.batch
    scalars = split_scalars(variant, problem, busy * problem.kv_heads, resident, least_keys)
    scalars |= {"max_queries": problem.q_len, "row_tiles": 0 if problem.ragged else row_tiles}

    grid = (slots * problem.kv_heads, scalars["splits"], 1)
    attend = Launch(module, entry, grid, schedule.warps * WARP_SIZE, shared_bytes, scalars)
    if not scalars["is_merged"]:
        return Plan((attend,))
    rows = queries * problem.kv_heads * gqa
    merge = Launch(module, "merge_splits", (rows, 1, 1), MERGE_THREADS, 0, scalars)
    partial_bytes = 16 + 16 * ceil_div(variant.v.width, 4)  # sizeof(Partial)
    return Plan((attend, merge), rows * scalars["splits"] * partial_bytes)
