//% include "common/prelude.h"
//% include "common/attention.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/splits.h"
//% include "cuda/pieces.h"
//% include "cuda/scores.h"

// ---- Attention weights, for the queries from args.first_query on (cuda/weights.cu)
//
// They come from scores and a softmax of their own, so they sum to 1 whatever the main kernel has rounded.

struct Totals {
  float largest, sum;
};

INLINE Totals* totals_of(const Args& args, const Tile& tile, int row) {
  const int64 query = int64(tile.request.index) * args.max_queries + tile.query(row) - args.first_query;
  return reinterpret_cast<Totals*>(args.workspace.data) + (query * args.kv_heads * GQA + tile.head(row)) * args.splits;
}

// blockIdx.x names a KV head, a request and one of `parts`.
INLINE Tile tile_at(const Args& args, int parts, int row_tile) {
  const int head = blockIdx.x / parts;
  const Request request = served_request(args, head / args.kv_heads);
  return tile_of<ROWS>(args, request, head % args.kv_heads, args.first_query * GQA + row_tile * ROWS);
}

// A block for each tile of rows and split of keys.
KERNEL(THREADS) total_weights(const Args args) {
  const Tile tile = split_of<KEYS>(tile_at(args, args.row_tiles, blockIdx.x % args.row_tiles), blockIdx.y, args.splits,
                                   args.split_keys);
  load_q(args, tile);
  RunningSoftmax softmax[WARP_ROWS];
  bool is_lost = !tile.request.valid;
  for (int first_key = tile.keys.begin; first_key < tile.keys.end; first_key += KEYS) {
    float scores[WARP_ROWS][LANE_KEYS];
    compute_scores(args, tile, Places(args, tile, first_key, is_lost), first_key, scores);
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) softmax[r].absorb(scores[r]);
  }
  is_lost = __syncthreads_or(is_lost);
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    const Totals totals = {softmax[r].largest, is_lost ? NOT_A_NUMBER : warp_sum(softmax[r].sum)};
    if (row_of_warp(r) < tile.rows && lane_index() == 0) totals_of(args, tile, row_of_warp(r))[blockIdx.y] = totals;
  }
}

// A block for each run of keys. It takes every row in turn, so sums over queries have a fixed order.
KERNEL(THREADS) write_weights(const Args args) {
  Shared& shared = shared_memory();
  const int runs = ceil_div(args.kv_len, KEYS), first_key = blockIdx.x % runs * KEYS;
  const int keys = min(KEYS, args.kv_len - first_key);
  const Tile first = tile_at(args, runs, 0);
  // One thread owns each head's weight of a key.
  const auto for_owned = [&](auto visit) {
    for (int i = threadIdx.x; i < GQA * keys; i += THREADS) visit(i / keys, i % keys);
  };
  const auto weight = [&](int head, int query, int key) -> float& {
    char* row = args.weights.at(first.request.index, first.kv_head * GQA + head, query);
    return reinterpret_cast<float*>(row)[first_key + key];
  };
  const bool is_summed = args.weights.stride[2] == 0;
  if (is_summed) for_owned([&](int head, int key) { weight(head, 0, key) = 0; });

  for (int row_tile = 0; row_tile < args.row_tiles; ++row_tile) {
    const Tile tile = tile_at(args, runs, row_tile);
    const bool is_seen = max(first_key, tile.keys.begin) < min(first_key + KEYS, tile.keys.end);
    float scores[WARP_ROWS][LANE_KEYS];
    if (is_seen) {
      bool is_lost = false;  // the totals tell
      load_q(args, tile);
      compute_scores(args, tile, Places(args, tile, first_key, is_lost), first_key, scores);
    }
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
      const int row = row_of_warp(r);
      const Denominator whole = denominator_of(args, tile.head(row), totals_of(args, tile, row));
      UNROLL for (int j = 0; j < LANE_KEYS; ++j) {
        const bool is_hidden = !is_seen || scores[r][j] == -INF;
        const float share = is_hidden ? 0.0f : exp_below(scores[r][j], whole.pivot) * whole.inverse;
        shared.p[row][key_of_lane(j)] = tile.request.valid ? share : NOT_A_NUMBER;
      }
    }
    __syncthreads();
    for_owned([&](int head, int key) {
      for (int row = (head + GQA - tile.first_row % GQA) % GQA; row < tile.rows; row += GQA) {
        float& stored = weight(head, tile.query(row), key);
        stored = is_summed ? stored + shared.p[row][key] : shared.p[row][key];
      }
    });
    __syncthreads();
  }
}

}  // namespace qgen
