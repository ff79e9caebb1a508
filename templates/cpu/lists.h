/*# Needs cpu/pool.h and cpu/key_walk.h. #*/
// ---- The lists of key_blocks (cpu/lists.h)

// Whether a list has a block twice. `table` has 2^bits places, which is at least four for each entry.
inline bool has_repeat(const Args& args, const char* list, int64* table, int bits) {
  __builtin_memset(table, -1, sizeof(int64) << bits);
  for (int entry = 0; entry < args.listed_blocks; entry++) {
    const int64 block = load_integer(list + entry * args.key_blocks.stride[3], args.key_blocks.type);
    if (block < 0) continue;
    uint64 place = uint64(block) * 0x9e3779b97f4a7c15 >> (64 - bits);
    for (; table[place] >= 0; place = (place + 1) & ((1ull << bits) - 1))
      if (table[place] == block) return true;
    table[place] = block;
  }
  return false;
}

// A repeated block would be counted twice. Only a call's first launch looks for one, and in a shared list only once.
inline Status check_lists(const Args& args, const Pool& pool, int threads) {
  if (args.min_queries > 0 || args.listed_blocks < 2) return DONE;
  const auto distinct = [&](int axis, int size) { return args.key_blocks.stride[axis] ? size : min(size, 1); };
  const int64 heads = distinct(1, args.kv_heads), each = distinct(2, ceil_div(args.max_query_len, args.block_queries));
  const int64 lists = distinct(0, args.batch) * heads * each, per_task = ceil_div(1 << 14, args.listed_blocks);
  const int64 tasks = ceil_div(lists, per_task);
  const int bits = 34 - __builtin_clz(args.listed_blocks - 1);
  bool is_bad = false;
  const auto task = [&](int64 index, void* table) {
    for (int64 list = index * per_task; list < min(lists, (index + 1) * per_task); list++) {
      const char* first = args.key_blocks.at(list / each / heads, list / each % heads, list % each);
      if (has_repeat(args, first, static_cast<int64*>(table), bits)) __atomic_store_n(&is_bad, true, __ATOMIC_RELAXED);
    }
  };
  const Status status = parallel_for(pool, tasks > 1 ? threads : 1, tasks, sizeof(int64) << bits, true, task);
  return is_bad ? BAD_INDICES : status;
}

// Leaves out the padding at the end of a list, so that it has no effect on where the splits fall.
INLINE void trim_list(const Args& args, RowTile& tile) {
  int entries = tile.rows > 0 ? tile.slots.end / args.block_keys : 0;
  while (entries > 0 && listed_block(args, tile.request, tile.kv_head, tile.query(0), entries - 1) < 0) entries--;
  tile.slots.end = entries * args.block_keys;
}
