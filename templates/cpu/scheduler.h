/*# Needs cpu/pool.h, cpu/batch.h and cpu/partial.h. #*/
//% if spec.key_blocks
//% include "cpu/lists.h"
//% endif
// ---- Dividing a call between threads (cpu/scheduler.h)
//
// A task is a tile of rows on one KV head. Where that would leave threads idle, its keys are split between several
// tasks, and whichever ends last merges their partials in a fixed order.
//
// A long float32 sum drops the small terms that follow a large one. So a kernel gets at most MAX_RUN keys at a time,
// and partials merge in a tree, at most FAN_IN at each node.
//
// The heads of a small page lie side by side, and share entries of the TLB. So BY_PAGES, a split has few pages, and one
// thread takes it on every head in turn, unless that would leave others idle.
//
// A Kernel has attend(args, tile, partials), its Config, TASKS_PER_THREAD, and INVARIANT_SPLITS, which is the most
// splits of a tile when their number must follow from the request alone.

template <class Kernel, bool BY_PAGES>
class TileScheduler {
  using C = typename Kernel::Config;
  static constexpr int MIN_SPLIT_KEYS = 512, SPLIT_PAGES = 128, MOST_PAGE_SPLITS = 64;
  static constexpr int MAX_RUN = C::KEYS * (Spec::Q_TYPE == Type::FLOAT32 ? 64 : 1024), FAN_IN = 32, LEVELS = 4;
  static_assert(int64(MAX_RUN) * FAN_IN * FAN_IN * FAN_IN * FAN_IN >= 1ll << 31 && Kernel::INVARIANT_SPLITS <= FAN_IN);
  static constexpr double MIN_THREAD_WORK = 1 << 18;  // Fewer multiplications end before another thread has woken.

  // The size of a request's work. `rows` and `keys` are those of its largest tile.
  struct Extent {
    int tiles, rows, keys;

    INLINE Extent(const Args& args, const Request& request)
        : tiles(request.queries ? count_row_tiles<C>(args, request) * args.kv_heads : 0),
          rows(min(rows_in_block(args, request), C::ROWS)),
          keys(max(keys_scheduled(args, request, request.queries - 1).end -
                   keys_scheduled(args, request, 0).begin, 0)) {
      if constexpr (Spec::WINDOW && Spec::CAUSAL) keys = int(min<int64>(keys, args.window + C::ROWS));
      if constexpr (Spec::KEY_BLOCKS) keys = min(keys, args.listed_blocks * args.block_keys);
    }

    INLINE double tile_work() const { return double(rows) * (keys + 16) * (Spec::HEAD_DIM + Spec::V_HEAD_DIM); }
  };

  struct RequestTasks {
    Request request;
    int64 first_task, first_partial, first_counter;
    int splits, tasks;  // These are for each tile. A lone task does all the splits in turn.
  };

  struct Scratch {
    Kernel kernel;
    Partial partials[Spec::BATCH_INVARIANT && Kernel::INVARIANT_SPLITS > 1 ? 2 * C::ROWS : C::ROWS];
    Partial branches[LEVELS][C::ROWS];
  };

  const Args& args;
  int threads;
  double work = 0, largest_task = 0;
  RequestTasks* requests = nullptr;
  Partial* partials = nullptr;
  int* counters = nullptr;  // Each tile that is split between tasks counts those that have ended.

  // Fills `requests`, if it has been allocated. The result's first task, partial and counter are the totals.
  NOINLINE RequestTasks assign_tasks() {
    RequestTasks next = {};
    for (int index = 0; index < args.batch; index++) {
      next.request = served_request(args, index);
      const Extent extent(args, next.request);
      const int most = max(extent.keys / MIN_SPLIT_KEYS, 1);
      double fair = threads > 1 ? extent.tile_work() / work * threads * Kernel::TASKS_PER_THREAD : 1;
      if (BY_PAGES && args.kv_heads > 1)
        fair = max<double>(fair, min(extent.keys / SPLIT_PAGES / max(args.page_size, 1), MOST_PAGE_SPLITS));
      next.splits = Spec::BATCH_INVARIANT ? min(most, Kernel::INVARIANT_SPLITS) : int(clamp<double>(fair, 1, most));
      next.tasks = fair >= 2 ? next.splits : 1;
      if (BY_PAGES && extent.tiles) largest_task = max(largest_task, extent.tile_work() / next.tasks);
      if (requests) requests[index] = next;
      next.first_task += extent.tiles * next.tasks;
      if (next.tasks == 1) continue;
      next.first_partial += int64(extent.tiles) * next.tasks * extent.rows;
      next.first_counter += extent.tiles;
    }
    return next;
  }

  INLINE const RequestTasks& owner_of(int64 task) const {
    int index = 0;
    for (int beyond = args.batch; beyond - index > 1;) {
      const int middle = index + (beyond - index) / 2;
      (requests[middle].first_task <= task ? index : beyond) = middle;
    }
    return requests[index];
  }

  static NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials, Scratch& own, int level = 0) {
    const int count = Spec::KEY_BLOCKS ? tile.extent() : tile.keys.end - tile.keys.begin;
    const int runs = min(ceil_div<int64>(count, MAX_RUN), int64(FAN_IN));
    if (runs <= 1 || level == LEVELS) return own.kernel.attend(args, tile, partials);
    for (int run = 0; run < runs; run++) {
      attend(args, split_of<C>(tile, run, runs), run ? own.branches[level] : partials, own, level + 1);
      if (run) merge(partials, own.branches[level], tile.rows);
    }
  }

  INLINE void run_task(int64 task, Scratch& own) const {
    const auto& [request, first_task, first_partial, first_counter, splits, tasks] = owner_of(task);
    const int row_tiles = count_row_tiles<C>(args, request);
    int64 index = task - first_task;
    if constexpr (BY_PAGES) index = index % args.kv_heads * row_tiles * tasks + index / args.kv_heads;
    const int number = int(index / tasks);
    // Late queries go first, since under `causal` they take longest.
    const int first_row = first_row_of<C>(args, request, row_tiles - 1 - number % row_tiles);
    RowTile tile = row_tile<C>(args, request, number / row_tiles, first_row);
    if (tile.rows == 0) return;
//% if spec.key_blocks
    trim_list(args, tile);
    const int shares = clamp(tile.extent() / MIN_SPLIT_KEYS, 1, splits);  // Any further splits are left out.
//% else
    const int shares = splits;
//% endif

    Partial* merged = own.partials;
    if (tasks == 1) {
      for (int split = 0; split < shares; split++) {
        attend(args, split_of<C>(tile, split, shares), merged + (split ? C::ROWS : 0), own);
        if (split) merge(merged, merged + C::ROWS, tile.rows);
      }
    } else {
      const int split = int(index % tasks), rows = min(rows_in_block(args, request), C::ROWS);
      merged = partials + first_partial + int64(number) * tasks * rows;
      if (split < shares) attend(args, split_of<C>(tile, split, shares), merged + split * rows, own);
      if (__atomic_add_fetch(counters + first_counter + number, 1, __ATOMIC_ACQ_REL) < tasks) return;
      for (int step = 1; step < shares; step *= FAN_IN)
        for (int other = step; other < shares; other += step)
          if (const int first = other - other % (step * FAN_IN); first != other)
            merge(merged + first * rows, merged + other * rows, tile.rows);
    }
    store_rows(args, tile, merged);
  }

 public:
  INLINE TileScheduler(const Args& args, int threads) : args(args), threads(threads) {}

  INLINE Status run(const Pool& pool) {
    const auto add_work = [&](const Request& request) INLINE_LAMBDA {
      const Extent extent(args, request);
      work += extent.tiles * extent.tile_work();
    };
    if (!check_requests<C>(args, add_work)) return BAD_INDICES;
//% if spec.key_blocks
    if (const Status status = check_lists(args, pool, threads)) return status;
//% endif
    const int all_threads = threads;
    threads = int(clamp<double>(work / MIN_THREAD_WORK, 1, threads));

    // A lone thread needs no shared partials, unless BY_PAGES gives a tile several tasks.
    const RequestTasks needed = threads > 1 || BY_PAGES ? assign_tasks() : RequestTasks{};
    const int64 bytes = needed.first_partial * sizeof(Partial) + args.batch * sizeof(RequestTasks);
    partials = static_cast<Partial*>(pool.shared_memory(bytes + needed.first_counter * sizeof(int)));
    if (!partials) return OUT_OF_MEMORY;
    requests = reinterpret_cast<RequestTasks*>(partials + needed.first_partial);
    counters = reinterpret_cast<int*>(requests + args.batch);
    for (int64 i = 0; i < needed.first_counter; i++) counters[i] = 0;

    const int64 count = assign_tasks().first_task;
    // A thread takes a split on all heads only if each gets four such turns, so that none waits long for the last.
    const bool is_balanced = threads == 1 || largest_task * args.kv_heads * threads * 4 <= work;
    const int heads = BY_PAGES && is_balanced ? max(args.kv_heads, 1) : 1;
    const auto task = [this, heads](int64 index, void* scratch) {
      for (int head = 0; head < heads; head++) run_task(index * heads + head, *static_cast<Scratch*>(scratch));
    };
    const Status status = parallel_for(pool, threads, count / heads, sizeof(Scratch), true, task);
    return status == DONE ? clear_padding(args, pool, all_threads) : status;
  }
};

template <class Kernel, bool BY_PAGES = false>
inline Status run_tiles(const Args& args, const Pool& pool, int threads) {
  return TileScheduler<Kernel, BY_PAGES>(args, threads).run(pool);
}
