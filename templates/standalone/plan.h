/*# qgen/codegen/cuda/scheduler.py, for one kernel. A test holds the two together. #*/
// ---- The grid, and the scheduler's scalars (standalone/plan.h)

constexpr int THREADS = ${kernel.schedule.warps * limits.WARP_SIZE}, SHARED_BYTES = ${kernel.shared_bytes};
constexpr int64 TILE_ROWS = ${kernel.schedule.rows}, TILE_KEYS = ${kernel.schedule.keys};
constexpr int64 RESIDENT = ${kernel.resident};  // An SM holds this many blocks.
constexpr int64 MIN_KEYS = ${kernel.min_keys};  // Fewer are not worth a split.

struct Plan {
  dim3 grid;
  int64 partials;
};

// A plan has the next power of two in place of a length, so the workspace seldom changes as a cache grows.
inline int64 bound(int64 length) {
  int64 power = length > 0;
  while (power < length) power *= 2;
  return power;
}

inline int64 usual_keys(const Args& args) {
//% if spec.window
  return min(bound(args.kv_len), bound(args.window) + args.max_query_len);
//% else
  return bound(args.kv_len);
//% endif
}

//% if scheduler == "balanced"
inline Plan plan_launch(Args& args, bool is_packed, int processors) {
  constexpr int64 ITERATION = ${limits.ITERATION_COST}, SPLIT = ${limits.SPLIT_COST};  // These are costs.
  const int64 rows = args.max_query_len * ${spec.gqa};
  args.max_queries = args.q_len, args.max_rows = int(rows), args.splits = 0;
  args.min_run = int(ceil_div(MIN_KEYS, TILE_KEYS) * ITERATION + SPLIT);

  const int64 room = processors * RESIDENT;
  const int64 tiles = int64(args.batch) * args.kv_heads * ceil_div(rows, TILE_ROWS);
  const int64 cost = tiles * (ceil_div(usual_keys(args), TILE_KEYS) * ITERATION + SPLIT) + (is_packed ? args.q_len : 0);
  const int64 blocks = clamp<int64>(ceil_div<int64>(cost, args.min_run), 1, room);
  return {dim3(uint32(blocks)), 2 * (blocks - 1) * min(rows, TILE_ROWS)};
}
//% else
// The fewest splits that fill the waves of a GPU, which holds `room` blocks at once, nearly as well as any.
inline int count_splits(int64 blocks, int64 room, int64 most) {
  if (blocks >= 0.8 * room) return 1;
  const auto filled = [&](int splits) { return double(blocks * splits) / (ceil_div(blocks * splits, room) * room); };
  double best = 0;
  for (int splits = 1; splits <= most; splits++) best = max(best, filled(splits));
  int splits = 1;
  while (filled(splits) < 0.85 * best) splits++;
  return splits;
}

inline Plan plan_launch(Args& args, int processors) {
  const int64 rows = int64(args.q_len) * ${spec.gqa}, heads = int64(args.batch) * args.kv_heads;
  args.min_queries = 0, args.row_tiles = int(ceil_div(rows, TILE_ROWS));
  const int64 blocks = max<int64>(args.row_tiles * heads, 1);
  const int64 most = clamp<int64>(usual_keys(args) / MIN_KEYS, 1, ${limits.MAX_SPLITS});
  args.splits = count_splits(blocks, processors * RESIDENT, most);
  return {dim3(uint32(blocks), args.splits), args.splits > 1 ? rows * heads * args.splits : 0};
}
//% endif
