/*# Needs cuda/splits.h. #*/
//% include "cuda/softmax.h"
//% include "cuda/unpack.h"
//% include "cuda/decode_staging.h"
//% include "cuda/decode_operands.h"
// ---- Attention for a few rows over many keys, on tensor cores (cuda/decode.h)
//
// The products are transposed, S' = K q' and O' = V' P', so tokens fill an mma's 16 rows and the few queries its 8
// columns. A lane has two rows of each tile of eight. Warps take turns at tiles of keys, and meet only at the end.

template <class C>
struct DecodeShared {
  union {
    alignas(16) char stages[C::WARPS][C::STAGES][C::STAGE_BYTES];
    struct {
      float row_max, sum, values[16 * C::StagedV::STEPS + 2];
    } results[C::WARPS][C::ROWS];
  };
  uint16 q[C::ROWS][16 * C::StagedK::STEPS + 8];  // It is zero past the head size.
};

template <class C>
struct DecodeWarp {
  using K = typename C::StagedK;
  using V = typename C::StagedV;
  static constexpr int ROW_TILES = C::ROWS / 8, KEY_TILES = C::WARP_KEYS / 16;

  uint32 q[ROW_TILES][K::STEPS][2];
  float out[ROW_TILES][V::STEPS][4] = {};
  OnlineSoftmax<4, WARP_SIZE> softmax[ROW_TILES][2];
  float scores[ROW_TILES][KEY_TILES][4];

  // This lane's row i of tile n, and that row's score for key 8 j + lane / 4.
  static INLINE int row_of(int n, int i) { return n * 8 + lane_index() % 4 * 2 + i; }
  INLINE float& score(int n, int i, int j) { return scores[n][j / 2][j % 2 * 2 + i]; }

  // It goes by way of shared memory, so that the block reads q once.
  INLINE void load_q(DecodeShared<C>& shared, const Args& args, const RowTile& tile) {
    for (int row = warp_index(); row < tile.rows; row += C::WARPS)
      for (int channel = lane_index(); channel < 16 * K::STEPS; channel += WARP_SIZE)
        shared.q[row][channel] = channel < K::WIDTH ? load<uint16>(tile.q_row(args, row) + 2 * channel) : 0;
    __syncthreads();
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      const uint16* row = shared.q[min(n * 8 + lane_index() / 4, tile.rows - 1)];
      const auto element = [&](int field, int half) -> uint32 {
        return row[channel_of<K>(field, lane_index() % 4 * 2 + half)];
      };
      UNROLL for (int field = 0; field < 2 * K::STEPS; ++field)
        q[n][field / 2][field % 2] = element(field, 0) | element(field, 1) << 16;
    }
  }

  INLINE void multiply_keys(const char* stage, float inner, Scaler scaled) {
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      float dots[ROW_TILES][4] = {};
      for_operands<K, false>(stage, 16 * m, inner, [&](int step, const uint32(&k)[4]) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<Spec::Q_TYPE>(dots[n], k, q[n][step][0], q[n][step][1]);
      });
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 4; ++i) scores[n][m][i] = scaled(dots[n][i]);
    }
  }

  INLINE void mask(const WarpKeys<C>& keys) {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const RowMask masked(keys.args, keys.tile, row_of(n, i));
        UNROLL for (int j = 0; j < 2 * KEY_TILES; ++j)
          score(n, i, j) = masked(keys.first_key + 8 * j + lane_index() / 4, score(n, i, j));
      }
  }

  INLINE void update_row_max() {
    float lane_max[ROW_TILES][2];
    bool needs_rescale = false;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        lane_max[n][i] = score(n, i, 0);
        UNROLL for (int j = 1; j < 2 * KEY_TILES; ++j) lane_max[n][i] = fmaxf(lane_max[n][i], score(n, i, j));
        needs_rescale |= softmax[n][i].needs_rescale(lane_max[n][i]);
      }
    if (!__any_sync(ALL_LANES, needs_rescale)) return;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float rescale = softmax[n][i].update_max(lane_max[n][i]);
        UNROLL for (auto& sums : out[n]) sums[i] *= rescale, sums[i + 2] *= rescale;
      }
  }

  INLINE void multiply_values(const char* stage, float inner, float shift) {
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      uint32 p[ROW_TILES][2];
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int j = 2 * m; j < 2 * m + 2; ++j)
          p[n][j % 2] = movmatrix(
              pack<Spec::Q_TYPE>(softmax[n][0].add(score(n, 0, j), shift), softmax[n][1].add(score(n, 1, j), shift)));
      for_operands<V, true>(stage, 16 * m, inner, [&](int step, const uint32(&v)[4]) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<Spec::Q_TYPE>(out[n][step], v, p[n][0], p[n][1]);
      });
    }
  }

  INLINE void store_results(DecodeShared<C>& shared, float shift) const {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        auto& result = shared.results[warp_index()][row_of(n, i)];
        const float sum = softmax[n][i].row_sum(shift);
        if (lane_index() < 4) result.row_max = softmax[n][i].row_max, result.sum = sum;
        UNROLL for (int field = 0; field < 2 * V::STEPS; ++field)
          result.values[channel_of<V>(field, lane_index() / 4)] = out[n][field / 2][field % 2 * 2 + i];
      }
  }
};

// Joins the warps' results, in their order.
template <class C>
INLINE void join_warps(const Args& args, const Split& split, const DecodeShared<C>& shared, float factor,
                       bool has_bad_page) {
  for (int row = warp_index(); row < split.tile.rows; row += C::WARPS) {
    float row_max = -INF, sum = has_bad_page ? NOT_A_NUMBER : 0, rescales[C::WARPS];
    UNROLL for (int w = 0; w < C::WARPS; ++w) row_max = fmaxf(row_max, shared.results[w][row].row_max);
    UNROLL for (int w = 0; w < C::WARPS; ++w) {
      rescales[w] = exp_below(shared.results[w][row].row_max, row_max);
      sum = fmaf(shared.results[w][row].sum, rescales[w], sum);
    }
    RowWriter writer = finish_row(args, split.tile, split.destination(), row, row_max, sum, lane_index() == 0);
    writer.factor *= factor;
    for (int channel = lane_index(); channel < Spec::V_HEAD_DIM; channel += WARP_SIZE) {
      float sum = 0;
      UNROLL for (int w = 0; w < C::WARPS; ++w) sum = fmaf(shared.results[w][row].values[channel], rescales[w], sum);
      writer.write(channel, sum);
    }
  }
}

template <class C>
INLINE void attend_decode(const Args& args, const Split& split) {
  auto& shared = shared_memory<DecodeShared<C>>();
  auto& stages = shared.stages[warp_index()];
  const RowTile tile = split.tile;  // A copy stays in registers.
  const Factors<typename C::StagedK> k_factors(C::k(args, tile).scale);
  const Factors<typename C::StagedV> v_factors(C::v(args, tile).scale);
  const Scaler scaled(args, k_factors.outer);
  const float shift = shift_of(tile);
  Merger<C> merger(split);
  DecodeWarp<C> warp;
  bool has_bad_page = false;

  if (tile.keys.begin < tile.keys.end) {
    auto keys = WarpKeys<C>::first(args, tile, warp_index());
    Loader<C> loader(keys);
    if constexpr (C::READS_PADDING) {  // No copy writes it.
      for (int at = 16 * lane_index(); at < sizeof stages; at += 16 * WARP_SIZE) store<uint4>(stages[0] + at, {});
      __syncwarp();
    }
    NO_UNROLL for (int stage = 0; stage < C::STAGES - 1; ++stage)
      loader.start(keys.ahead(stage), stages[stage]).finish();
    warp.load_q(shared, args, tile);

    for (int stage = 0, spare = C::STAGES - 1; keys; ++keys) {
      __syncwarp();  // The spare stage has been read.
      const StageCopy<C> copy = loader.start(keys.ahead(C::STAGES - 1), stages[spare]);
      cp_async_wait<C::STAGES - 1>();
      __syncwarp();
      warp.multiply_keys(stages[stage], k_factors.inner, scaled);
      if (keys.needs_mask()) warp.mask(keys);
      warp.update_row_max();
      warp.multiply_values(stages[stage], v_factors.inner, shift);
      copy.finish();
      spare = stage, stage = stage + 1 < C::STAGES ? stage + 1 : 0;
    }
    cp_async_wait<0>();
    has_bad_page = __syncthreads_or(loader.has_bad_page);
  }

  warp.store_results(shared, shift);
  __syncthreads();
  join_warps(args, split, shared, ex2(-shift) * v_factors.outer, has_bad_page);
  merger.finish(args);
}
