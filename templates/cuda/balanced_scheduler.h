/*# Needs cuda/splits.h. qgen/tuning/balance.py models it. #*/
//% include "cuda/packing.h"
// ---- An equal run of work for each block (cuda/balanced_scheduler.h)
//
// For requests with few queries, whose lengths only the device knows. Their tiles lie end to end on a line, each as
// long as it costs, and every block takes an equal run of that line. A tile is a series of steps, and a block does
// those that begin in its run. A step is one iteration, or with batch_invariant one whole split of a fixed size.

constexpr int ITERATION_COST = ${limits.ITERATION_COST};
constexpr int SPLIT_COST = ${limits.SPLIT_COST};  // This pays for filling the pipeline, and for finishing the rows.
constexpr int EMPTY_TILE_COST = ${limits.EMPTY_TILE_COST};

// A request's stretch of the line. All its tiles are charged for the keys that any of its queries sees.
template <class C>
struct RequestWork {
  Request request;
  int row_tiles, tiles;
  int steps, step_keys, step_cost, tile_cost;

  INLINE RequestWork(const Args& args, int index) : request(checked_request<C>(args, index)) {
    row_tiles = request.queries <= args.max_queries ? count_row_tiles<C>(args, request) : 0;
    tiles = row_tiles * args.kv_heads;
    const int begin = keys_scheduled(args, request, 0).begin;
    const int end = keys_scheduled(args, request, request.queries - 1).end;
    const auto extent = [&] {
      return Spec::KEY_BLOCKS ? args.listed_blocks * args.block_keys : end - origin_of<C>(args, request, begin);
    };
    int keys = tiles > 0 && begin < end ? extent() : 0;
    step_keys = Spec::BATCH_INVARIANT ? fixed_split_keys<C>(keys) : C::KEYS;
    // A trimmed list may have smaller splits, and so more of them.
    if (Spec::KEY_BLOCKS && step_keys > FIXED_SPLIT_KEYS) keys = MAX_SPLITS * step_keys;
    step_cost = step_keys / C::KEYS * ITERATION_COST + Spec::BATCH_INVARIANT * SPLIT_COST;
    steps = max(ceil_div<uint32>(keys, step_keys), 1u);
    // A cache's unquantized tokens fill a pipeline of their own.
    const int splits = (Spec::BATCH_INVARIANT ? steps : 1) + IS_CACHE<C>;
    tile_cost = keys ? ceil_div<uint32>(keys, C::KEYS) * ITERATION_COST + splits * SPLIT_COST : EMPTY_TILE_COST;
  }

  // Even a request with no tiles costs something, so that no one block has to walk past thousands of them.
  INLINE int64 cost() const { return max<int64>(int64(tiles) * tile_cost, 1); }
};

//% if has_maps
// The tile of a map's number. It has no rows if its request is too short to have it, or is served by another launch.
template <class C>
INLINE RowTile numbered_tile(const Args& args, uint32 number, int kv_head) {
  const Request request = checked_request<C>(args, number / args.request_maps);
  if (request.queries > args.max_queries) return {};
  return row_tile<C>(args, request, kv_head, number % args.request_maps * C::ROWS);
}

//% endif
// A block's run of the line, and the request in which it begins.
struct BlockRun {
  int64 length, begin, end;  // The last runs are cut short, or empty.
  int request;
  int64 request_begin;
};

// Each thread sums the costs of some requests, and a prefix sum finds the thread in whose requests the run begins. If
// that thread has several, the search repeats over just those.
template <class C>
INLINE BlockRun find_run(const Args& args, int requests) {
  struct Scan {
    int64 warp_costs[C::WARPS], begin;
    Span requests;
  };
  Scan& scan = shared_memory<Scan>();
  BlockRun run = {};
  Span range = {0, requests};
  do {
    const int each = ceil_div<uint32>(range.end - range.begin, C::THREADS), first = range.begin + threadIdx.x * each;
    const Span own = {first, min(first + each, range.end)};
    int64 cost = 0;
    NO_UNROLL for (int index = own.begin; index < own.end; ++index) cost += RequestWork<C>(args, index).cost();

    int64 end = cost, total = 0;
    UNROLL for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      const int64 earlier = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane_index() >= distance) end += earlier;
    }
    if (lane_index() == WARP_SIZE - 1) scan.warp_costs[warp_index()] = end;
    __syncthreads();
    UNROLL for (int warp = 0; warp < C::WARPS; ++warp) {
      if (warp == warp_index()) end += run.request_begin + total;
      total += scan.warp_costs[warp];
    }

    if (run.length == 0) {
      run.length = max<int64>(ceil_div<uint64>(total, gridDim.x), args.min_run);
      run.begin = blockIdx.x * run.length, run.end = min(run.begin + run.length, total);
      if (run.begin >= run.end) return run;
    }
    if (end - cost <= run.begin && run.begin < end) scan.begin = end - cost, scan.requests = own;
    __syncthreads();
    range = scan.requests, run.request_begin = scan.begin;
  } while (range.end - range.begin > 1);
  run.request = range.begin;
  return run;
}

// Calls attend(split) for each split in this block's run.
template <class C, class Attend>
INLINE void for_splits(const Args& args, Attend attend) {
  int requests = args.batch;
  if (args.cu_seqlens_q.data) {
    requests = fill_unowned_rows<C>(args);
    if (blockIdx.x == 0 && threadIdx.x == 0) Workspace::of(args).requests = requests;
  } else if (IS_CACHE<C> && args.seq_lens.data) {
    fill_padding<C>(args);
  }

  // The kernels need all their registers, so the scheduler keeps its state in shared memory.
  struct State {
    BlockRun run;
    Split split;
  };
  static_assert(sizeof(State) <= SCHEDULER_BYTES);
  State& state = shared_memory<State, 0>();

  BlockRun run = find_run<C>(args, requests);
  while (run.begin < run.end) {
    const RequestWork<C> work(args, run.request);
    const int number = uint64(run.begin - run.request_begin) / uint32(work.tile_cost);
    const int64 tile_begin = run.request_begin + int64(number) * work.tile_cost;
    const auto steps_before = [&](int64 position) -> int {
      const uint32 offset = min<int64>(position - tile_begin, work.tile_cost);
      return min<int>(ceil_div<uint32>(offset, work.step_cost), work.steps);
    };
    const int first = steps_before(run.begin);
    const int last = min(steps_before(run.end), Spec::BATCH_INVARIANT ? first + 1 : work.steps);

    // What is left of the run begins with the tile's next step, or else the next tile, or else the next request.
    if (last < work.steps) run.begin = first < last ? tile_begin + last * work.step_cost : run.end;
    else if (number + 1 < work.tiles) run.begin = tile_begin + work.tile_cost;
    else run.begin = run.request_begin += work.cost(), ++run.request;
    if (work.tiles == 0 || first == last) continue;

    const int kv_head = uint32(number) / work.row_tiles;
    const int first_row = first_row_of<C>(args, work.request, number - kv_head * work.row_tiles);
    Split split = {trimmed(args, row_tile<C>(args, work.request, kv_head, first_row))};
    if (Spec::KEY_BLOCKS && split.tile.rows == 0) continue;
    if (IS_CACHE<C> && split.tile.keys.begin < split.tile.keys.end)
      split.tile.origin = origin_of<C>(args, work.request, split.tile.keys.begin);
    int steps = work.steps, step_keys = work.step_keys;
    if constexpr (Spec::KEY_BLOCKS && Spec::BATCH_INVARIANT) {  // The line has room for the padding too.
      step_keys = fixed_split_keys<C>(split.tile.extent());
      steps = max(ceil_div<uint32>(split.tile.extent(), step_keys), 1u);
      if (first >= steps) continue;
    }
    split.tile = split.tile.slice(first * step_keys, last * step_keys);
    if constexpr (Spec::BATCH_INVARIANT) {
      const int64 row = (int64(work.request.index) * args.kv_heads + kv_head) * args.max_rows + first_row;
      split.index = first, split.count = steps;
      split.partials = Workspace::of(args).partials(row * args.splits);
    } else {
      // A tile in n blocks needs n places. The next tile that needs any begins at least n - 1 blocks later.
      const int first_block = uint64(tile_begin) / run.length;
      const int last_block = uint64(tile_begin + (work.steps - 1) * work.step_cost) / run.length;
      split.index = blockIdx.x - first_block, split.count = last_block - first_block + 1;
      split.partials = Workspace::of(args).partials(2 * first_block * min(args.max_rows, C::ROWS));
    }
    __syncthreads();
    if (threadIdx.x == 0) state = {run, split};
    __syncthreads();
    attend(state.split);
    run = state.run;
  }
}
