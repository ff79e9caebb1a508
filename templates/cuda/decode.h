/*# Needs cuda/splits.h. #*/
//% include "cuda/softmax.h"
//% include "cuda/unpack.h"
//% include "cuda/decode_staging.h"
//% include "cuda/decode_operands.h"
// ---- Attention for a few rows over many keys, on tensor cores (cuda/decode.h)
//
// The products are transposed, S' = K q' and O' = V' P', so tokens fill an mma's 16 rows and the few queries its 8
// columns. A lane has two rows of each tile of eight. Warps take turns at tiles of keys, and meet only at the end.

// A row of q, rotated. The values are divided by `power`, which brings the largest near 1.
template <int CHANNELS>
struct alignas(16) RotatedQuery {
  float values[CHANNELS], power, sum;
};

template <class C>
struct DecodeShared {
  static constexpr int Q_CHANNELS = 16 * C::StagedK::STEPS;
  union {
    alignas(16) char stages[C::WARPS][C::WARP_BYTES];
    struct {
      float row_max, sum, values[16 * C::StagedV::STEPS + 2];
    } results[C::WARPS][C::ROWS];
  };
  union {  // Both are zero past the head size.
    uint16 q[C::ROWS][Q_CHANNELS + 8];
    RotatedQuery<Q_CHANNELS> rotated_q[C::K::IS_ROTATED ? C::ROWS : 1];
  };
};

// Rotated formats have products of their own, in cuda/decode_rotated.h.
template <class C, bool = C::K::IS_ROTATED> struct RotatedKeys {};
template <class C, bool = C::V::IS_ROTATED> struct RotatedValues {};

// A warp's rows, in the order of channels that source C's formats have.
template <class C, class Shared>
struct DecodeWarp {
  using K = typename C::StagedK;
  using V = typename C::StagedV;
  static constexpr int ROW_TILES = C::ROWS / 8, KEY_TILES = C::WARP_KEYS / 16;
  static constexpr int ROWS = 2 * ROW_TILES, VALUES = 2 * V::STEPS;  // A lane holds this many.

  uint32 q[ROW_TILES][K::STEPS][2];
  float out[ROW_TILES][V::STEPS][4] = {};
  OnlineSoftmax<4, WARP_SIZE> softmax[ROW_TILES][2];
  float scores[ROW_TILES][KEY_TILES][4];
  RotatedKeys<C> rotated_keys;
  RotatedValues<C> rotated_values;

  // This lane's row i of tile n, and that row's score for key 8 j + lane / 4.
  static INLINE int row_of(int n, int i) { return n * 8 + lane_index() % 4 * 2 + i; }
  INLINE float& score(int n, int i, int j) { return scores[n][j / 2][j % 2 * 2 + i]; }
  INLINE auto& softmax_of(int row) { return softmax[row / 2][row % 2]; }
  INLINE float& value(int row, int field) { return out[row / 2][field / 2][field % 2 * 2 + row % 2]; }

  // q passes through shared memory, so that the block reads q once.
  INLINE void load_q(Shared& shared, const Args& args, const RowTile& tile) {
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
      constexpr bool IS_FACTORED = K::ROUTE == Route::FACTORED;
      float dots[ROW_TILES][4] = {}, unscaled[ROW_TILES][4] = {};
      for_operands<K, false>(stage, 16 * m, inner, [&](int step, const uint32(&k)[4], const auto& fragment) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n)
          mma<Spec::Q_TYPE>(IS_FACTORED ? unscaled[n] : dots[n], k, q[n][step][0], q[n][step][1]);
        if (!IS_FACTORED || !ends_block<K>(step)) return;
        UNROLL for (int n = 0; n < ROW_TILES; ++n)
          UNROLL for (int i = 0; i < 4; ++i) {
            dots[n][i] = fmaf(unscaled[n][i], fragment.scale(2 * step, i / 2, 0, inner), dots[n][i]);
            unscaled[n][i] = 0;
          }
      });
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 4; ++i) scores[n][m][i] = scaled(dots[n][i]);
    }
  }

  template <class Keys>
  INLINE void mask(const Keys& keys) {
    const bool tests = verdict_of(keys, 0, C::WARP_KEYS).some_hidden;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const RowMask masked(keys, row_of(n, i), tests);
        UNROLL for (int j = 0; j < 2 * KEY_TILES; ++j)
          score(n, i, j) = masked(key_at(keys, 8 * j + lane_index() / 4), score(n, i, j));
      }
  }

  // The carry shares this rare branch, since one of its own would cost the shortest loops 4%.
  INLINE void update_row_max(Carry<DecodeWarp, C::WARP_KEYS>& carry, uint32 tiles) {
    float lane_max[ROW_TILES][2];
    bool needs_rescale = carry.is_due(tiles);
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        lane_max[n][i] = score(n, i, 0);
        UNROLL for (int j = 1; j < 2 * KEY_TILES; ++j) lane_max[n][i] = fmaxf(lane_max[n][i], score(n, i, j));
        needs_rescale |= softmax[n][i].needs_rescale(lane_max[n][i]);
      }
    if (!__any_sync(ALL_LANES, needs_rescale)) return;
    if constexpr (V::IS_ROTATED) rotated_values.remove_gains(out);
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float rescale = softmax[n][i].update_max(lane_max[n][i]);
        UNROLL for (auto& sums : out[n]) sums[i] *= rescale, sums[i + 2] *= rescale;
        if constexpr (V::IS_ROTATED) rotated_values.rescale(n, i, rescale);
      }
    carry.take(*this, tiles);
    if constexpr (V::IS_ROTATED) rotated_values.apply_gains(out);
  }

  INLINE void multiply_values(const char* stage, float inner, float shift) {
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      uint32 p[ROW_TILES][2];
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int j = 2 * m; j < 2 * m + 2; ++j)
          p[n][j % 2] = movmatrix(
              pack<Spec::Q_TYPE>(softmax[n][0].add(score(n, 0, j), shift), softmax[n][1].add(score(n, 1, j), shift)));
      for_operands<V, true>(stage, 16 * m, inner, [&](int step, const uint32(&v)[4], const auto&) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<Spec::Q_TYPE>(out[n][step], v, p[n][0], p[n][1]);
      });
    }
  }

  INLINE void store_results(Shared& shared, float shift) const {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        auto& result = shared.results[warp_index()][row_of(n, i)];
        const float sum = softmax[n][i].row_sum(shift);
        if (lane_index() < 4) result.row_max = softmax[n][i].row_max, result.sum = sum;
        UNROLL for (int field = 0; field < 2 * V::STEPS; ++field)
          result.values[channel_of<V>(field, lane_index() / 4)] = out[n][field / 2][field % 2 * 2 + i];
      }
    if constexpr (V::IS_ROTATED) rotated_values.rotate_back(shared);
  }

  // Resumes from the results that this warp stored for another source, and multiplies their values by `factor`.
  INLINE void load_results(const Shared& shared, float shift, float factor) {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const auto& result = shared.results[warp_index()][row_of(n, i)];
        softmax[n][i] = {result.row_max, lane_index() < 4 ? result.sum * ex2(shift) : 0};
        UNROLL for (int field = 0; field < 2 * V::STEPS; ++field)
          out[n][field / 2][field % 2 * 2 + i] = result.values[channel_of<V>(field, lane_index() / 4)] * factor;
      }
  }

  // The output must still be multiplied by this after a pass over this source.
  static INLINE float output_factor(const Args& args, const RowTile& tile) {
    return Factors<V>(C::v(args, tile).scale).outer;
  }

  // Adds a piece's keys, and returns whether the block met a bad page. The tile is a copy, to stay in registers.
  INLINE bool attend(Shared& shared, const Args& args, const RowTile tile, float shift) {
    auto& stages = reinterpret_cast<char(&)[C::STAGES][C::STAGE_BYTES]>(shared.stages[warp_index()]);
    static_assert(sizeof stages <= C::WARP_BYTES);
    const Factors<K> k_factors(C::k(args, tile).scale);
    const Factors<V> v_factors(C::v(args, tile).scale);
    const Scaler scaled(args, k_factors.outer);

    const auto first = WarpKeys<C>::first(args, tile, warp_index());
    Loader<C> loader(first);
    if constexpr (C::READS_PADDING) {  // No copy writes it.
      for (int at = 16 * lane_index(); at < sizeof stages; at += 16 * WARP_SIZE) store<uint4>(stages[0] + at, {});
      __syncwarp();
    }
    NO_UNROLL for (int stage = 0; stage < C::STAGES - 1; ++stage) loader.start(stages[stage]).finish();
    if constexpr (K::IS_ROTATED) rotated_keys.load_q(shared, args, tile, scaled);
    else load_q(shared, args, tile);
    if constexpr (V::IS_ROTATED) rotated_values.apply_gains(out);

    Carry<DecodeWarp, C::WARP_KEYS> carry;
    uint32 tiles = 0;
    auto keys = ${"loader.arrived()" if spec.key_blocks else "first"};
    for (int stage = 0, spare = C::STAGES - 1; keys; ++keys) {
      __syncwarp();  // The spare stage has been read.
      const StageCopy<C> copy = loader.start(stages[spare]);
      cp_async_wait<C::STAGES - 1>();
      __syncwarp();
      if constexpr (K::IS_ROTATED) rotated_keys.multiply(stages[stage], scaled, scores);
      else multiply_keys(stages[stage], k_factors.inner, scaled);
      if (keys.needs_mask()) mask(keys);
      update_row_max(carry, ++tiles);
      if constexpr (V::IS_ROTATED) rotated_values.multiply(*this, stages[stage], shift);
      else multiply_values(stages[stage], v_factors.inner, shift);
      copy.finish();
      spare = stage, stage = stage + 1 < C::STAGES ? stage + 1 : 0;
    }
    if constexpr (V::IS_ROTATED) rotated_values.remove_gains(out);
    carry.give_back(*this, tiles);
    cp_async_wait<0>();
    return __syncthreads_or(loader.has_bad_page);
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
  const RowTile& tile = split.tile;
  const float shift = shift_of(tile);
  Merger<C> merger(split);
  DecodeWarp<C, DecodeShared<C>> warp;
  bool has_bad_page = false;

  for_pieces<C>(args, tile, [&](const RowTile& piece) { has_bad_page = warp.attend(shared, args, piece, shift); });
  warp.store_results(shared, shift);
  __syncthreads();
  float factor = warp.output_factor(args, tile);

  // Unquantized rows put the channels in another order, so the output passes through shared memory.
  if constexpr (IS_CACHE<C>)
    for_pieces<Unquantized<C>>(args, tile, [&](const RowTile& piece) {
      DecodeWarp<Unquantized<C>, DecodeShared<C>> rest;
      rest.load_results(shared, shift, factor / rest.output_factor(args, tile));
      __syncthreads();  // The stages overwrite the results.
      rest.attend(shared, args, piece, shift);
      rest.store_results(shared, shift);
      __syncthreads();
      factor = rest.output_factor(args, tile);
    });
  join_warps(args, split, shared, ex2(-shift) * factor, has_bad_page);
  merger.finish(args);
}
