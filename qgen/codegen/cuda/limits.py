"""The numbers that the planners, the templates and the model of the scheduler must agree on."""

WARP_SIZE = 32
SCHEDULER_BYTES = 160  # of each block's shared memory
WORKSPACE_HEADER_BYTES = 16  # This is sizeof(Workspace), which one launch may leave for the next.

MAX_SPLITS = 256  # of a tile, where the host or batch_invariant decides them
FIXED_SPLIT_KEYS = 1024  # the least in a split with batch_invariant; a multiple of every tile of keys

# What cuda/balanced_scheduler.h charges. A request with no tile costs 1.
ITERATION_COST = 8
SPLIT_COST = 8
EMPTY_TILE_COST = 2

MAP_BYTES = 256  # for a tile of rows, in cuda/tile_map.h
MAP_THREADS = 128
GRANULE_KEYS = 16  # the least; a power of two
CACHE_GRANULE_ALIGN = 64  # Granules begin in step with a cache's pages.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
