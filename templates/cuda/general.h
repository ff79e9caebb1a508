/*# Needs cuda/splits.h. #*/
//% include "cuda/scores.h"
// ---- Attention in float32, for any format, shape and GPU (cuda/general.h)

constexpr float HEADROOM = 0x1p16f;  // Weights are divided by this, so that sums of values near float32's largest fit.

INLINE int channel_of_lane(int c) { return lane_index() + c * WARP_SIZE; }

template <class C>
struct GeneralSums : FloatRows<C> {
  static constexpr int V_TILES = ceil_div(Spec::V_HEAD_DIM, C::CHANNELS), LANE_CHANNELS = C::CHANNELS / WARP_SIZE;
  static constexpr int VALUES = V_TILES * LANE_CHANNELS;
  float out[V_TILES][C::WARP_ROWS][LANE_CHANNELS] = {};

  INLINE float& value(int r, int i) { return out[i / LANE_CHANNELS][r][i % LANE_CHANNELS]; }
};

// Adds p v to `out`, for the tile of V in shared memory.
template <class C, int LANE_CHANNELS>
INLINE void accumulate(float (&out)[C::WARP_ROWS][LANE_CHANNELS], int first_channel) {
  const auto& shared = shared_memory<FloatShared<C>>();
  _Pragma("unroll 2") for (int key = 0; key < C::KEYS; key += 4)
    UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) {
      float v[4];
      UNROLL for (int i = 0; i < 4; ++i) v[i] = shared.kv[key + i][shared.start_of(first_channel) + channel_of_lane(c)];
      UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
        const float4 p = load<float4>(&shared.p[row_of_warp<C>(r)][key]);
        out[r][c] = fmaf(p.w, v[3], fmaf(p.z, v[2], fmaf(p.y, v[1], fmaf(p.x, v[0], out[r][c]))));
      }
    }
}

template <class C>
INLINE void attend_general(const Args& args, const Split& split) {
  using Sums = GeneralSums<C>;
  auto& shared = shared_memory<FloatShared<C>>();
  const RowTile& tile = split.tile;
  Merger<C> merger(split);
  load_float_q<C>(args, tile);

  Sums sums;
  Carry<Sums, C::KEYS> carry;
  uint32 tiles = 0;
  bool has_bad_page = false;
  const auto attend = [&](const auto& keys) {
    const FloatLoader loader(keys, has_bad_page);
    float scores[C::WARP_ROWS][C::LANE_KEYS];
    compute_scores(keys, loader, scores);
    UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
      const float rescale = sums.softmax[r].add(scores[r]);
      UNROLL for (int j = 0; j < C::LANE_KEYS; ++j)
        shared.p[row_of_warp<C>(r)][key_of_lane(j)] = scores[r][j] * (1 / HEADROOM);
      UNROLL for (int i = 0; i < Sums::VALUES; ++i) sums.value(r, i) *= rescale;
    }
    UNROLL for (int n = 0; n < Sums::V_TILES; ++n) {
      if constexpr (C::KEEPS_K) __syncwarp();  // The warp has written its weights.
      else loader.load_v(keys, n * C::CHANNELS);
      if (row_of_warp<C>(0) < tile.rows) accumulate<C>(sums.out[n], n * C::CHANNELS);
    }
    carry.take(sums, ++tiles);
  };
  for_key_tiles<C>(args, tile, attend);
  if constexpr (C::V::IS_ROTATED) {
    carry.give_back(sums, tiles);
    tiles = 0;
    Basis<typename C::V, 1, WARP_SIZE>::rotate_rows_back(sums);
  }
  for_unquantized_tiles<C>(args, tile, attend);
  carry.give_back(sums, tiles);

  if constexpr (C::PAGED) has_bad_page = __syncthreads_or(has_bad_page);
  UNROLL for (int r = 0; r < C::WARP_ROWS; ++r) {
    const int row = row_of_warp<C>(r);
    const float row_max = sums.softmax[r].row_max, sum = has_bad_page ? NOT_A_NUMBER : warp_sum(sums.softmax[r].sum);
    if (row >= tile.rows) continue;
    RowWriter writer = finish_row(args, tile, split.destination(), row, row_max, sum, lane_index() == 0);
    writer.factor *= HEADROOM;
    UNROLL for (int i = 0; i < Sums::VALUES; ++i)
      if (channel_of_lane(i) < Spec::V_HEAD_DIM) writer.write(channel_of_lane(i), sums.value(r, i));
  }
  merger.finish(args);
}
