/*# Needs cpu/pool.h, cpu/scores.h and the constants ROWS and KEYS. #*/
// ---- Sharing a call out among threads (cpu/tasks.h)
//
// A task is a tile of rows on one KV head. Where that would leave threads idle, its keys are split between several
// tasks, and whichever ends last merges their results in a fixed order.

constexpr int V_VECTORS = ceil_div(V::WIDTH, LANES);

// What some keys give for one row.
struct Result {
  Floats mean[V_VECTORS];  // of their values, over the tensor's scale
  float largest, total;    // of the scores, and of exp(score - largest); -inf and 0 if no key was seen
  int finished;            // in a tile's first Result, how many of its splits are
};

NOINLINE inline void merge(Result* into, const Result* from, int rows) {
  for (; rows > 0; rows--, into++, from++) {
    const float largest = max(into->largest, from->largest);
    const float ours = into->total * shrinkage(into->largest, largest);
    const float theirs = from->total * shrinkage(from->largest, largest);
    const float total = ours + theirs, inverse = total == 0 ? 0 : 1 / total;
    for (int v = 0; v < V_VECTORS; v++)
      into->mean[v] = into->mean[v] * (ours * inverse) + from->mean[v] * (theirs * inverse);
    into->largest = largest, into->total = total;
  }
}

NOINLINE inline void store_rows(const Args& args, const Tile& tile, const Result* results) {
  for (int row = 0; row < tile.rows; row++) {
    const Result& result = results[row];
    const int index = tile.request.index, head = tile.head(row), query = tile.request.first_query + tile.query(row);
    const Denominator whole(args, head, result.largest, result.total);
    if (args.lse.data) store<float>(args.lse.at(index, head, query), whole.largest + __builtin_logf(whole.total));
    float factor = args.v_tensor_scale;
    if (args.sinks.data) factor *= result.total * shrinkage(result.largest, whole.largest) * whole.inverse();
    char* out = args.out.at(index, head, query);
    for_steps<V::WIDTH>([&](int channel, auto count) INLINE_LAMBDA {
      store_floats<OUT_TYPE, count.VALUE>(out + channel * size_of(OUT_TYPE), result.mean[channel / LANES] * factor);
    });
  }
}

// A request that another kernel serves has no queries here.
NOINLINE inline Request served_request(const Args& args, int index) {
  Request request = load_request(args, index);
  if (index == 0) request.valid &= request.first_query == 0;
  if (index == args.batch - 1) request.valid &= request.first_query + request.queries == args.q_len;
  if (request.queries < args.min_queries || request.queries > args.max_queries) request.queries = 0;
  return request;
}

inline bool has_its_pages(const Args& args, const Request& request) {
  if (!PAGED || request.keys.begin == request.keys.end) return true;
  for (int entry = request.keys.begin / args.page_size; entry <= (request.keys.end - 1) / args.page_size; entry++)
    if (page_of(args, request, entry) < 0) return false;
  return true;
}

// A request's tiles, on all KV heads.
struct Tiles {
  int count, rows, keys;  // the last two are those of the largest

  INLINE Tiles(const Args& args, const Request& request)
      : count(ceil_div(request.queries * GQA, ROWS) * args.kv_heads), rows(min(request.queries * GQA, ROWS)) {
    keys = max(keys_seen(args, request, request.queries - 1).end - keys_seen(args, request, 0).begin, 0);
    if constexpr (WINDOW && CAUSAL) keys = int(min<int64>(keys, args.window + ROWS));
  }

  INLINE double work() const { return double(rows) * (keys + 16) * (K::WIDTH + V::WIDTH); }  // multiplications, of one
};

// A Skeleton has attend(args, tile, results), TASKS_PER_THREAD, and INVARIANT_SPLITS: the most that it makes of a tile
// when their number must follow from the request alone.
template <class Skeleton>
inline Status run_tasks(const Args& args, const Pool& pool, int threads) {
  constexpr int LEAST_SPLIT_KEYS = 512;
  constexpr double WORTH_A_THREAD = 1 << 18;  // less is done before another thread has woken

  double work = 0;
  for (int index = 0; index < args.batch; index++) {
    const Request request = served_request(args, index);
    if (!request.valid || !has_its_pages(args, request)) return BAD_INDICES;
    const Tiles tiles(args, request);
    work += tiles.count * tiles.work();
  }
  threads = int(clamp<double>(work / WORTH_A_THREAD, 1, threads));

  struct Share {
    int64 first_task, first_result;
    int splits, tasks;  // of each tile; a lone task does all the splits in turn
  };
  const auto share_out = [&](auto visit) {
    Share share = {};
    for (int index = 0; index < args.batch; index++) {
      const Tiles tiles(args, served_request(args, index));
      const int most = max(tiles.keys / LEAST_SPLIT_KEYS, 1);
      const double fair = threads > 1 ? tiles.work() / work * threads * Skeleton::TASKS_PER_THREAD : 1;
      share.splits = BATCH_INVARIANT ? min(most, Skeleton::INVARIANT_SPLITS) : int(clamp<double>(fair, 1, most));
      share.tasks = fair >= 2 ? share.splits : 1;
      visit(index, share, tiles);
      share.first_task += tiles.count * share.tasks;
      if (share.tasks > 1) share.first_result += int64(tiles.count) * share.tasks * tiles.rows;
    }
    return share;
  };
  const Share end = share_out([](int, const Share&, const Tiles&) {});
  void* memory = pool.shared_memory(end.first_result * sizeof(Result) + args.batch * sizeof(Share));
  if (!memory) return OUT_OF_MEMORY;
  Result* const partials = static_cast<Result*>(memory);
  Share* const shares = reinterpret_cast<Share*>(partials + end.first_result);
  share_out([&](int index, const Share& share, const Tiles& tiles) {
    shares[index] = share;
    for (int i = 0; share.tasks > 1 && i < tiles.count; i++)
      partials[share.first_result + int64(i) * share.tasks * tiles.rows].finished = 0;
  });

  struct Scratch {
    Skeleton skeleton;
    Result results[BATCH_INVARIANT && Skeleton::INVARIANT_SPLITS > 1 ? 2 * ROWS : ROWS];
  };
  return parallel_for(pool, threads, end.first_task, sizeof(Scratch), true, [&](int64 task, void* own) {
    int index = 0;
    for (int beyond = args.batch; beyond - index > 1;) {
      const int middle = index + (beyond - index) / 2;
      (shares[middle].first_task <= task ? index : beyond) = middle;
    }
    const Share& share = shares[index];
    const Request request = served_request(args, index);
    const int number = int((task - share.first_task) / share.tasks), row_tiles = ceil_div(request.queries * GQA, ROWS);
    // Late queries go first: under `causal` they take longest.
    const Tile whole = tile_of<ROWS>(args, request, number / row_tiles, (row_tiles - 1 - number % row_tiles) * ROWS);
    auto& [skeleton, own_results] = *static_cast<Scratch*>(own);

    Result* results = own_results;
    if (share.tasks == 1) {
      for (int split = 0; split < share.splits; split++) {
        skeleton.attend(args, split_of<KEYS, ALIGN>(whole, split, share.splits), results + (split ? ROWS : 0));
        if (split) merge(results, results + ROWS, whole.rows);
      }
    } else {
      const int split = int((task - share.first_task) % share.tasks), rows = min(request.queries * GQA, ROWS);
      results = partials + share.first_result + int64(number) * share.tasks * rows;
      skeleton.attend(args, split_of<KEYS, ALIGN>(whole, split, share.splits), results + split * rows);
      if (__atomic_add_fetch(&results->finished, 1, __ATOMIC_ACQ_REL) < share.tasks) return;
      for (int other = 1; other < share.splits; other++) merge(results, results + other * rows, whole.rows);
    }
    store_rows(args, whole, results);
  });
}
