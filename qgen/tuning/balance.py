"""A model of cuda/balanced_scheduler.h: which keys each block takes, and how evenly that loads the SMs."""

from collections.abc import Sequence
from typing import NamedTuple

from qgen.codegen.cuda.limits import EMPTY_TILE_COST, ITERATION_COST, SPLIT_COST, ceil_div
from qgen.codegen.plan import Launch
from qgen.codegen.variant import Variant
from qgen.ir.schedule import Schedule


class Batch(NamedTuple):
    """Requests whose queries are their newest tokens, without batch_invariant."""

    lengths: Sequence[int]
    queries: int  # Each request has this many.
    kv_heads: int
    window: int = 0


def is_balanced(launch: Launch) -> bool:
    return "min_run" in launch.scalars


def keys_by_block(variant: Variant, schedule: Schedule, launch: Launch, batch: Batch) -> list[int]:
    """A key counts once for each tile of rows that is charged for it."""
    tiles = batch.kv_heads * ceil_div(batch.queries * variant.spec.gqa, schedule.rows)
    align = 1
    if schedule.kernel == "decode":
        align = min(schedule.keys // schedule.warps, max(variant.k.token_unit, variant.v.token_unit))
    firsts = [max(length - batch.queries + 1 - batch.window, 0) if batch.window else 0 for length in batch.lengths]
    spans = [length - first // align * align for length, first in zip(batch.lengths, firsts, strict=True)]
    costs = [ceil_div(keys, schedule.keys) * ITERATION_COST + SPLIT_COST if keys else EMPTY_TILE_COST for keys in spans]

    blocks, min_run = launch.grid[0], launch.scalars["min_run"]
    assert isinstance(min_run, int)
    run = max(ceil_div(tiles * sum(costs), blocks), min_run)

    def keys_before(offset: int, keys: int, cost: int) -> int:
        """Of a request, in the iterations that begin before `offset` on its stretch of the line."""
        whole_tiles, rest = divmod(min(max(offset, 0), tiles * cost), cost)
        return whole_tiles * keys + min(ceil_div(rest, ITERATION_COST) * schedule.keys, keys)

    taken, begin = [0] * blocks, 0
    for keys, cost in zip(spans, costs, strict=True):
        end = begin + tiles * cost
        for block in range(begin // run, ceil_div(end, run)):
            offset = block * run - begin
            taken[block] += keys_before(offset + run, keys, cost) - keys_before(offset, keys, cost)
        begin = end
    return taken


def imbalance(keys: Sequence[int], sms: int) -> float:
    """The busiest SM's keys over an equal share, if the busiest blocks all meet on one SM.

    A GPU gives every SM a block before it gives any another, so no SM has more than its part of the grid.
    """
    return sum(sorted(keys, reverse=True)[: ceil_div(len(keys), sms)]) * sms / sum(keys)
