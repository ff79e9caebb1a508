/*# Needs cuda/splits.h, cuda/softmax.h and cuda/vectors.h. #*/
//% include "cuda/terms.h"
// ---- The rows that a warp of a prefill kernel holds (cuda/warp_rows.h)
//
// A warp has ROW_TILES tiles of 16 rows, and a lane two rows of each, as the tensor cores leave them.

// Starts to copy q into a tile in shared memory.
template <class C, class To>
INLINE void load_q(To& to, const Args& args, const RowTile& tile) {
  for (int i = threadIdx.x; i < C::ROWS * to.VECTORS; i += C::THREADS) {
    const int row = i / to.VECTORS, vector = i % to.VECTORS;
    const char* from = tile.q_row(args, row) + 16 * vector;
    if ((vector + 1) * VECTOR <= Spec::HEAD_DIM && uint64(from) % 16 == 0) {
      cp_async<16>(to.address(row, vector), from);
    } else {
      uint16* values = reinterpret_cast<uint16*>(&to.at(row, vector));
      NO_UNROLL for (int j = 0; j < VECTOR; ++j)
        values[j] = vector * VECTOR + j < Spec::HEAD_DIM ? load<uint16>(from + 2 * j) : 0;
    }
  }
}

// The output must still be multiplied by this after a pass over source S, whose values VLoad loads.
template <class S, class VLoad>
INLINE float output_factor(const Args& args, const RowTile& tile) {
  return VLoad::outer({S::v(args, tile), tile.kv_head});
}

// Warps that have the same rows, and divide V's channels, are neighbours. Or else each warpgroup has one part of V.
template <class C, bool BY_WARPGROUP = false>
struct WarpRows {
  static constexpr int ROW_TILES = C::ROWS * C::V_PARTS / C::WARPS / 16, KEY_STEPS = C::KEYS / 16;
  static constexpr int V_STEPS = ceil_div(Spec::V_HEAD_DIM, 16 * C::V_PARTS), LANE_KEYS = C::KEYS / 4;
  static constexpr int ROWS = 2 * ROW_TILES, VALUES = 4 * V_STEPS;  // A lane holds this many.

  float out[ROW_TILES][2 * V_STEPS][4] = {};
  OnlineSoftmax<1, 4> softmax[ROW_TILES][2];
  float scores[ROW_TILES][2 * KEY_STEPS][4];

  // This lane's row i of tile m, its key j, and their score.
  static INLINE int first_row() {
    return (BY_WARPGROUP ? warp_index() % 4 : warp_index() / C::V_PARTS) * ROW_TILES * 16;
  }
  static INLINE int row_of(int m, int i) { return first_row() + 16 * m + 8 * i + lane_index() / 4; }
  static INLINE int key_of(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }
  INLINE float& score(int m, int i, int j) { return scores[m][j / 2][2 * i + j % 2]; }
  INLINE auto& softmax_of(int row) { return softmax[row / 2][row % 2]; }
  INLINE float& value(int row, int i) { return out[row / 2][i / 2][row % 2 * 2 + i % 2]; }

  template <class Keys>
  INLINE void mask(const Keys& keys) {
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const RowMask masked(keys, row_of(m, i), false);
        UNROLL for (int j = 0; j < LANE_KEYS; ++j) score(m, i, j) = masked(key_at(keys, key_of(j)), score(m, i, j));
      }
    UNROLL for (int first = 0; first < C::KEYS; first += WARP_SIZE) {
      const Verdict verdict = verdict_of(keys, first, WARP_SIZE);
      if (!verdict.some_hidden) continue;
      uint32 kept[ROW_TILES][2] = {};
      if (verdict.some_kept) test(keys, first, kept);
      UNROLL for (int m = 0; m < ROW_TILES; ++m)
        UNROLL for (int i = 0; i < 2; ++i)
          UNROLL for (int j = 0; j < min(LANE_KEYS, WARP_SIZE / 4); ++j)
            if (!(kept[m][i] >> key_of(j) & 1)) score(m, i, first / 4 + j) = -INF;
    }
  }

  // Gives this lane's rows a bit for each of 32 keys. A lane has the terms of one key and of one row, so reads
  // coalesce, and rows that are alike share a test.
  template <class Keys>
  static INLINE void test(const Keys& keys, int first_key, uint32 (&kept)[ROW_TILES][2]) {
    constexpr int WARP_ROWS = 16 * ROW_TILES;
    constexpr int TESTS =
        ceil_div(WARP_ROWS % SAME_MASK_ROWS ? WARP_ROWS + SAME_MASK_ROWS - 1 : WARP_ROWS, SAME_MASK_ROWS);
    const Args& args = keys.args;
    const RowTile& tile = keys.tile;
    const int key = existing_key(tile, key_at(keys, first_key + lane_index()));
    const int first = first_row() - uint32(tile.first_row + first_row()) % SAME_MASK_ROWS;
    const KeyTerms of_key = KeyTerms::of(args, tile.request, tile.head(0), key);
    RowTerms own = {};
    if (const int row = first + lane_index() * SAME_MASK_ROWS; lane_index() < TESTS)
      own = RowTerms::of(args, tile.request, tile.head(row), tile.query(row));
    UNROLL for (int n = 0; n < TESTS; ++n) {
      const int row = first + n * SAME_MASK_ROWS;
      const bool holds = is_kept(args, tile.request, tile.head(row), tile.query(row), key, from_lane(own, n), of_key);
      const uint32 bits = __ballot_sync(ALL_LANES, holds);
      UNROLL for (int m = 0; m < ROW_TILES; ++m)
        UNROLL for (int i = 0; i < 2; ++i) kept[m][i] = row <= row_of(m, i) ? bits : kept[m][i];
    }
  }

  INLINE void scale_output(float factor) {
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (auto& sums : out[m])
        UNROLL for (float& sum : sums) sum *= factor;
  }

  INLINE void finish_rows(const Args& args, const Split& split, float shift, float v_factor, bool has_bad_page) const {
    const int part = BY_WARPGROUP ? warp_index() / 4 : warp_index() % C::V_PARTS;
    const int first_channel = part * 16 * V_STEPS + lane_index() % 4 * 2;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float sum = softmax[m][i].row_sum(shift) + (has_bad_page ? NOT_A_NUMBER : 0);
        if (row_of(m, i) >= split.tile.rows) continue;
        RowWriter writer = finish_row(args, split.tile, split.destination(), row_of(m, i), softmax[m][i].row_max, sum,
                                      first_channel == 0);
        writer.factor *= ex2(-shift) * v_factor;
        UNROLL for (int n = 0; n < 2 * V_STEPS; ++n) {
          const int channel = first_channel + 8 * n;
          if constexpr (C::WRITES_PAIRS) {
            if (channel < Spec::V_HEAD_DIM) writer.write(channel, out[m][n][2 * i], out[m][n][2 * i + 1]);
          } else {
            UNROLL for (int c = 0; c < 2; ++c)
              if (channel + c < Spec::V_HEAD_DIM) writer.write(channel + c, out[m][n][2 * i + c]);
          }
        }
      }
  }
};
