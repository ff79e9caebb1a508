//% include "common/prelude.h"
//% include "common/attention.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/splits.h"
//% include "cuda/pieces.h"
//% include "cuda/scores.h"

// ---- Attention in float32, for any format, shape and GPU (cuda/general.cu)

constexpr int V_CHUNKS = ceil_div(V::WIDTH, CHUNK), LANE_CHANNELS = CHUNK / WARP_SIZE;
constexpr float HEADROOM = 0x1p16f;  // weights shrink by this, so that sums of values near float32's largest fit

INLINE int channel_of_lane(int c) { return threadIdx.x % WARP_SIZE + c * WARP_SIZE; }

// out += p v, for the chunk of V in shared memory.
INLINE void accumulate(float (&out)[WARP_ROWS][LANE_CHANNELS]) {
  const Shared& shared = shared_memory();
  _Pragma("unroll 2") for (int key = 0; key < KEYS; key += 4)
    UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) {
      float v[4];
      UNROLL for (int i = 0; i < 4; ++i) v[i] = shared.chunk[key + i][channel_of_lane(c)];
      UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
        const float4 p = load<float4>(&shared.p[row_of_warp(r)][key]);
        out[r][c] = fmaf(p.w, v[3], fmaf(p.z, v[2], fmaf(p.y, v[1], fmaf(p.x, v[0], out[r][c]))));
      }
    }
}

KERNEL(THREADS) general(const Args args) {
  const Tile tile = locate_tile<ROWS, KEYS>(args);
  if (tile.rows == 0) return;
  load_q(args, tile);

  RunningSoftmax softmax[WARP_ROWS];
  float out[V_CHUNKS][WARP_ROWS][LANE_CHANNELS] = {};
  bool is_lost = false;
  for (int first_key = tile.keys.begin; first_key < tile.keys.end; first_key += KEYS) {
    const Places places(args, tile, first_key, is_lost);
    float scores[WARP_ROWS][LANE_KEYS];
    compute_scores(args, tile, places, first_key, scores);
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
      const float shrink = softmax[r].absorb(scores[r]);
      UNROLL for (int j = 0; j < LANE_KEYS; ++j)
        shared_memory().p[row_of_warp(r)][key_of_lane(j)] = scores[r][j] * (1 / HEADROOM);
      UNROLL for (int n = 0; n < V_CHUNKS; ++n)
        UNROLL for (int c = 0; c < LANE_CHANNELS; ++c) out[n][r][c] *= shrink;
    }
    UNROLL for (int n = 0; n < V_CHUNKS; ++n) {
      load_chunk(v_of(args, tile.kv_head), places, n * CHUNK);
      if (row_of_warp(0) < tile.rows) accumulate(out[n]);
    }
  }

  if constexpr (PAGED) is_lost = __syncthreads_or(is_lost);
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    const float sum = is_lost ? NOT_A_NUMBER : warp_sum(softmax[r].sum);
    if (row_of_warp(r) >= tile.rows) continue;
    RowWriter writer = finish_row(args, tile, row_of_warp(r), softmax[r].largest, sum, threadIdx.x % WARP_SIZE == 0);
    writer.factor *= HEADROOM;
    UNROLL for (int n = 0; n < V_CHUNKS; ++n)
      UNROLL for (int c = 0; c < LANE_CHANNELS; ++c)
        if (const int channel = n * CHUNK + channel_of_lane(c); channel < V::WIDTH) writer.write(channel, out[n][r][c]);
  }
}

}  // namespace qgen
