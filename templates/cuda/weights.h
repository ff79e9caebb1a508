/*# Needs cuda/attention.h. #*/
//% include "cuda/scores.h"
// ---- Attention weights, for the last q_len - args.first_query queries (cuda/weights.h)
//
// They come from scores and a softmax of their own, so they sum to 1 whatever the main kernel has rounded.

struct RowStats {
  float row_max, sum;
};
static_assert(sizeof(RowStats) == 8, "Python sizes the workspace");

// A padded request has fewer queries than q has rows, and so its last ones begin earlier.
INLINE int first_weighted_query(const Args& args, const Request& request) {
  return max(request.queries - (args.q_len - args.first_query), 0);
}

// A row has stats for each split.
INLINE RowStats* stats_of(const Args& args, const RowTile& tile, int row) {
  const int wanted = tile.query(row) - first_weighted_query(args, tile.request);
  const int64 query = int64(tile.request.index) * (args.q_len - args.first_query) + wanted;
  const int64 number = query * args.kv_heads * Spec::GQA + tile.head(row);
  return reinterpret_cast<RowStats*>(args.workspace.data) + number * args.splits;
}

// A whole warp reads the splits together. Empty ones change no bit.
INLINE Denominator denominator_of(const Args& args, int head, const RowStats* splits) {
  float row_max = -INF, sum = 0;
  for (int i = lane_index(); i < args.splits; i += WARP_SIZE) row_max = fmaxf(row_max, splits[i].row_max);
  row_max = warp_max(row_max);
  for (int i = lane_index(); i < args.splits; i += WARP_SIZE)
    sum = fmaf(splits[i].sum, exp_below(splits[i].row_max, finite_max(row_max)), sum);
  return denominator_of(args, head, row_max, warp_sum(sum));
}

// A tile of the rows whose weights are asked for: all of a request's, or its last query's, which share one list.
template <class C>
INLINE RowTile weights_tile(const Args& args, int index, int kv_head, int number) {
  const Request request = checked_request<C>(args, index);
  const bool is_all = args.first_query == 0 && request.queries > 0;
  const int offset = is_all ? first_row_of<C>(args, request, number) : number * C::ROWS;
  return row_tile<C>(args, request, kv_head, first_weighted_query(args, request) * Spec::GQA + offset);
}

template <class C>
INLINE RowTile numbered_tile(const Args& args, uint32 number, int kv_head) {
  return weights_tile<C>(args, number / args.row_tiles, kv_head, number % args.row_tiles);
}

// blockIdx.x names a request, a KV head, and one of that head's `blocks`.
template <class C>
INLINE RowTile block_tile(const Args& args, int blocks, int number) {
  const int head = blockIdx.x / blocks;
  return weights_tile<C>(args, head / args.kv_heads, head % args.kv_heads, number);
}

// There is a block for each tile of rows and split of keys.
template <class C>
INLINE void sum_split(const Args& args) {
  const RowTile whole = trimmed(args, block_tile<C>(args, args.row_tiles, blockIdx.x % args.row_tiles));
  if (whole.rows == 0) return;
  const int fixed = fixed_split_keys<C>(whole.extent()), split = blockIdx.y;
  const bool is_fixed = Spec::BATCH_INVARIANT && args.splits > 1;
  const RowTile tile =
      is_fixed ? whole.slice(split * fixed, (split + 1) * fixed) : split_of<C>(whole, split, args.splits);
  load_float_q<C>(args, tile);
  FloatRows<C> rows;
  Carry<FloatRows<C>, C::LANE_KEYS> carry;
  uint32 tiles = 0;
  bool has_bad_page = false;
  for_all_key_tiles<C>(args, tile, [&](const auto& keys) {
    float scores[C::WARP_ROWS][C::LANE_KEYS];
    compute_scores(keys, FloatLoader(keys, has_bad_page), scores);
    UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) rows.softmax[r].add(scores[r]);
    carry.take(rows, ++tiles);
  });
  carry.give_back(rows, tiles);
  const bool is_invalid = __syncthreads_or(has_bad_page) || !tile.request.valid;
  UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
    const RowStats stats = {rows.softmax[r].row_max, is_invalid ? NOT_A_NUMBER : warp_sum(rows.softmax[r].sum)};
    if (row_of_warp<C>(r) < tile.rows && lane_index() == 0) stats_of(args, tile, row_of_warp<C>(r))[split] = stats;
  }
}

// The same rows over only these positions. A list may name them in any of its slots.
INLINE RowTile within(RowTile tile, Span positions) {
  const int begin = scheduled_number(tile.request, positions.begin);
  const int end = scheduled_number(tile.request, positions.end);
  if constexpr (!Spec::KEY_BLOCKS) return tile.slice(begin - tile.origin, end - tile.origin);
  tile.keys = {clamp(begin, tile.keys.begin, tile.keys.end), clamp(end, tile.keys.begin, tile.keys.end)};
  return tile;
}

INLINE float& weight_of(const Args& args, const RowTile& tile, int head, int query, int key) {
  return reinterpret_cast<float*>(args.weights.at(tile.request.index, tile.kv_head * Spec::GQA + head, query))[key];
}

// Puts the weight of each pair that is seen in shared.p[row][column_of(i)], where i is the key's number in the tile.
template <class C, class Keys, class Column>
INLINE void compute_weights(const Keys& keys, Column column_of) {
  const RowTile& tile = keys.tile;
  bool has_bad_page = false;  // The stats already show it.
  float scores[C::WARP_ROWS][C::LANE_KEYS];
  compute_scores(keys, FloatLoader(keys, has_bad_page), scores);
  UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
    const int row = row_of_warp<C>(r);
    const Denominator all = denominator_of(keys.args, tile.head(row), stats_of(keys.args, tile, row));
    UNROLL for (int j = 0; j < C::LANE_KEYS; ++j)
      if (scores[r][j] != -INF)
        shared_memory<FloatShared<C>>().p[row][column_of(key_of_lane(j))] =
            exp_below(scores[r][j], all.row_max) * all.inverse;
  }
}

// Stores a column of shared.p as one head's weights of `key`. A sum over queries takes them in order.
template <class C>
INLINE void store_column(const Args& args, const RowTile& tile, int head, int column, int key) {
  constexpr int GQA = Spec::GQA;
  for (int row = (head + GQA - tile.first_row % GQA) % GQA; row < tile.rows; row += GQA) {
    const float weight = shared_memory<FloatShared<C>>().p[row][column];
    float& stored = weight_of(args, tile, head, tile.query(row), key);
    stored = args.weights.stride[2] == 0 ? stored + weight : weight;
  }
}

template <class C>
INLINE void fill_own_weights(float value) {
  UNROLL for (int r = 0; r < C::WARP_ROWS; ++r)
    UNROLL for (int j = 0; j < C::LANE_KEYS; ++j)
      shared_memory<FloatShared<C>>().p[row_of_warp<C>(r)][key_of_lane(j)] = value;
}

//% if spec.key_blocks
// There is a block for each tile of keys. It writes what a key that no list names will keep.
template <class C>
INLINE void clear_key_tile(const Args& args) {
  const int first_key = blockIdx.x % args.key_tiles * C::KEYS, count = min(C::KEYS, args.kv_len - first_key);
  const RowTile tile = block_tile<C>(args, args.key_tiles, 0);
  for (int query = 0; query < (args.weights.stride[2] == 0 ? 1 : args.q_len); ++query) {
    const float value = tile.request.valid || query >= tile.request.queries ? 0.0f : NOT_A_NUMBER;
    for (int i = threadIdx.x; i < Spec::GQA * count; i += C::THREADS)
      weight_of(args, tile, i / count, query, first_key + i % count) = value;
  }
}

// A KV head has gridDim.y blocks, which divide each list's slots and take every row in turn. Where a sum spans several
// lists, which may name a key in different slots, they divide the keys instead. So no two blocks add to one weight.
template <class C>
INLINE void write_listed_keys(const Args& args) {
  const int part = blockIdx.y, part_keys = ceil_div<uint32>(args.kv_len, gridDim.y);
  const bool is_sum = args.weights.stride[2] == 0 && args.first_query == 0;
  for (int number = 0; number < args.row_tiles; ++number) {
    const RowTile whole = block_tile<C>(args, 1, number);
    if (whole.rows == 0) break;
    const RowTile tile = is_sum && whole.request.queries > args.block_queries
                             ? within(whole, {part * part_keys, (part + 1) * part_keys})
                             : split_of<C>(whole, part, gridDim.y);
    if (tile.keys.begin < tile.keys.end) load_float_q<C>(args, tile);
    for_all_key_tiles<C>(args, tile, [&](const auto& keys) {
      fill_own_weights<C>(0);
      compute_weights<C>(keys, [](int i) { return i; });
      __syncthreads();
      UNROLL for (int j = 0; j < C::LANE_KEYS; ++j)
        for (int head = warp_index(); head < Spec::GQA && keys.own[j] != NO_KEY; head += C::WARPS)
          store_column<C>(args, tile, head, key_of_lane(j), keys.own[j]);
      __syncthreads();
    });
    __syncthreads();
  }
}
//% else
// There is a block for each tile of keys. It takes every row in turn, so sums over queries have a fixed order.
template <class C>
INLINE void write_key_tile(const Args& args) {
  const int first_key = blockIdx.x % args.key_tiles * C::KEYS, count = min(C::KEYS, args.kv_len - first_key);
  if (count <= 0) return;
  const RowTile first = block_tile<C>(args, args.key_tiles, 0);
  // One thread owns each head's weight of a key.
  const auto for_owned = [&](auto visit) {
    for (int i = threadIdx.x; i < Spec::GQA * count; i += C::THREADS) visit(i / count, i % count);
  };
  if (args.weights.stride[2] == 0)
    for_owned([&](int head, int key) { weight_of(args, first, head, 0, first_key + key) = 0; });
  else
    for (int query = first.request.queries; query < args.q_len; ++query)
      for_owned([&](int head, int key) { weight_of(args, first, head, query, first_key + key) = 0; });

  for (int number = 0; number < args.row_tiles; ++number) {
    const RowTile whole = block_tile<C>(args, args.key_tiles, number);
    if (whole.rows == 0) break;
    const RowTile tile = within(whole, {first_key, first_key + count});
    if (tile.keys.begin < tile.keys.end) load_float_q<C>(args, tile);
    fill_own_weights<C>(tile.request.valid ? 0.0f : NOT_A_NUMBER);
    // In a cache these positions may lie in several places, each with tiles of its own.
    for_all_key_tiles<C>(args, tile, [&](const auto& keys) {
      compute_weights<C>(keys, [&](int i) { return key_at(keys, i) - first_key; });
    });
    __syncthreads();
    for_owned([&](int head, int key) { store_column<C>(args, tile, head, key, first_key + key); });
    __syncthreads();
  }
}
//% endif
