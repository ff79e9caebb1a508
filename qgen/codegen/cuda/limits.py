"""The numbers that the planners, the templates and the model of the scheduler must agree on."""

WARP_SIZE = 32
SCHEDULER_BYTES = 160  # The scheduler takes this much of each block's shared memory.
WORKSPACE_HEADER_BYTES = 16  # This is sizeof(Workspace), which one launch may leave for the next.

MAX_SPLITS = 256  # Neither the host nor batch_invariant gives a tile more.
FIXED_SPLIT_KEYS = 1024  # With batch_invariant no split is shorter. Every tile of keys divides it.

# What cuda/balanced_scheduler.h charges. A request with no tile costs 1.
ITERATION_COST = 8
SPLIT_COST = 8
EMPTY_TILE_COST = 2

MAP_BYTES = 256  # cuda/tile_map.h keeps this much for each tile of rows.
MAP_THREADS = 128
GRANULE_KEYS = 16  # A map judges at least this many keys together. It must be a power of two.
CACHE_GRANULE_ALIGN = 64  # Granules begin in step with a cache's pages.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
