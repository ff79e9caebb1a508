//% include "common/prelude.h"
//% include "common/attention.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/splits.h"
//% include "cuda/softmax.h"
//% include "cuda/pieces.h"
// ---- The schedule (cuda/prefill.cu)

constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys}, WARPS = ${schedule.warps}, THREADS = WARPS * WARP_SIZE;
constexpr int V_PARTS = ${v_parts};  // warps with the same rows, where one cannot hold all of V's channels
constexpr int ROW_TILES = ROWS * V_PARTS / WARPS / 16, KEY_STEPS = KEYS / 16;
constexpr int K_STEPS = ceil_div(K::WIDTH, 16), V_STEPS = ceil_div(V::WIDTH, 16 * V_PARTS);
//% include "cuda/prefill_tiles.h"

// ---- Attention for many rows, on tensor cores (cuda/prefill.cu)
//
// A warp has ROW_TILES tiles of 16 rows, and a lane two rows of each. V is loaded while K is multiplied, and the next K
// while V is.

using KLoad = TileLoad<KOperand, 16 * K_STEPS, ${copied[0]}>;
using VLoad = TileLoad<VOperand, 16 * V_STEPS * V_PARTS, ${copied[1]}>;

struct Shared {
  SharedTile<ROWS, 16 * K_STEPS> q;
  KLoad::To k;
  VLoad::To v;
};
static_assert(sizeof(Shared) == ${shared_bytes}, "Python sizes the launch");

INLINE int first_row() { return warp_index() / V_PARTS * ROW_TILES * 16; }
INLINE int row_of(int row_tile, int i) { return first_row() + 16 * row_tile + 8 * i + lane_index() / 4; }

struct Warp {
  float out[ROW_TILES][2 * V_STEPS][4] = {};
  Softmax<1, 4> softmax[ROW_TILES][2];
  float scores[ROW_TILES][2 * KEY_STEPS][4];

  // Score j of row i, for j below KEYS / 4.
  INLINE float& score_at(int m, int i, int j) { return scores[m][j / 2][2 * i + j % 2]; }

  INLINE void score(const Shared& shared, Scaler scaled) {
    constexpr uint32 TILE_BYTES = 16 * sizeof shared.k.pieces[0];
    const int lane = lane_index();
    const uint32 q_corner = shared.q.address(first_row() + lane % 16, lane / 16);
    const uint32 k_corner = shared.k.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (auto& dots : scores[m]) dots[0] = dots[1] = dots[2] = dots[3] = 0;
    UNROLL for (int step = 0; step < K_STEPS; ++step) {
      uint32 q[ROW_TILES][4], k[4];
      UNROLL for (int m = 0; m < ROW_TILES; ++m) ldmatrix(q[m], q_corner + m * TILE_BYTES + 32 * step);
      UNROLL for (int n = 0; n < KEY_STEPS; ++n) {
        ldmatrix(k, k_corner + n * TILE_BYTES + 32 * step);
        UNROLL for (int m = 0; m < ROW_TILES; ++m) {
          mma<Q_TYPE>(scores[m][2 * n], q[m], k[0], k[1]);
          mma<Q_TYPE>(scores[m][2 * n + 1], q[m], k[2], k[3]);
        }
      }
    }
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (auto& dots : scores[m])
        UNROLL for (float& dot : dots) dot = scaled(dot);
  }

  INLINE void mask(const Args& args, const Tile& tile, int first_key) {
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const RowMask masked(args, tile, row_of(m, i));
        UNROLL for (int j = 0; j < KEYS / 4; ++j) {
          float& score = score_at(m, i, j);
          score = masked(args, tile, first_key + j / 2 * 8 + lane_index() % 4 * 2 + j % 2, score);
        }
      }
  }

  INLINE void raise_peaks() {
    float tops[ROW_TILES][2];
    bool is_behind = false;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        tops[m][i] = score_at(m, i, 0);
        UNROLL for (int j = 1; j < KEYS / 4; ++j) tops[m][i] = fmaxf(tops[m][i], score_at(m, i, j));
        is_behind |= softmax[m][i].is_behind(tops[m][i]);
      }
    if (!__any_sync(ALL_LANES, is_behind)) return;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float shrink = softmax[m][i].catch_up(tops[m][i]);
        UNROLL for (auto& sums : out[m]) sums[2 * i] *= shrink, sums[2 * i + 1] *= shrink;
      }
  }

  INLINE void add_values(const Shared& shared, float shift) {
    const uint32 corner = shared.v.address(lane_index() % 16, warp_index() % V_PARTS * 2 * V_STEPS + lane_index() / 16);
    UNROLL for (int step = 0; step < KEY_STEPS; ++step) {
      uint32 p[ROW_TILES][4], v[4];
      UNROLL for (int m = 0; m < ROW_TILES; ++m)
        UNROLL for (int a = 0; a < 4; ++a) {
          const int i = a % 2, j = 4 * step + a / 2 * 2;
          p[m][a] = pack<Q_TYPE>(softmax[m][i].weigh(score_at(m, i, j), shift),
                                 softmax[m][i].weigh(score_at(m, i, j + 1), shift));
        }
      UNROLL for (int n = 0; n < V_STEPS; ++n) {
        ldmatrix_trans(v, corner + 16 * step * sizeof shared.v.pieces[0] + 32 * n);
        UNROLL for (int m = 0; m < ROW_TILES; ++m) {
          mma<Q_TYPE>(out[m][2 * n], p[m], v[0], v[1]);
          mma<Q_TYPE>(out[m][2 * n + 1], p[m], v[2], v[3]);
        }
      }
    }
  }

  INLINE void finish_rows(const Args& args, const Tile& tile, float shift, float v_factor, bool is_lost) const {
    const int first_channel = warp_index() % V_PARTS * 16 * V_STEPS + lane_index() % 4 * 2;
    UNROLL for (int m = 0; m < ROW_TILES; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float sum = softmax[m][i].total(shift) + (is_lost ? NOT_A_NUMBER : 0);
        if (row_of(m, i) >= tile.rows) continue;
        RowWriter writer = finish_row(args, tile, row_of(m, i), softmax[m][i].peak, sum, first_channel == 0);
        writer.factor *= ex2(-shift) * v_factor;
        UNROLL for (int n = 0; n < 2 * V_STEPS; ++n) {
          const int channel = first_channel + 8 * n;
          if constexpr (${writes_pairs}) {
            if (channel < V::WIDTH) writer.write(channel, out[m][n][2 * i], out[m][n][2 * i + 1]);
          } else {
            UNROLL for (int c = 0; c < 2; ++c)
              if (channel + c < V::WIDTH) writer.write(channel + c, out[m][n][2 * i + c]);
          }
        }
      }
  }
};

KERNEL(THREADS, 1) prefill(const Args args) {
  extern __shared__ Shared blocks_own[];
  Shared& shared = blocks_own[0];
  const Tile tile = locate_tile<ROWS, KEYS>(args);
  if (tile.rows == 0) return;

  const KOperand k = k_of(args, tile.kv_head);
  const VOperand v = v_of(args, tile.kv_head);
  const Scaler scaled(args, KLoad::outer(k));
  const float shift = shift_of(tile);
  const bool has_rows = first_row() < tile.rows;  // a warp with none only helps to load
  bool is_lost = false;
  Warp warp;
  if (tile.keys.begin < tile.keys.end) {
    load_q(shared.q, args, tile);
    KLoad(shared.k, k, args, tile, tile.keys.begin, is_lost).finish(shared.k, k);
  }
  for (int first_key = tile.keys.begin; first_key < tile.keys.end; first_key += KEYS) {
    __syncthreads();
    const VLoad values(shared.v, v, args, tile, first_key, is_lost);
    if (has_rows) {
      warp.score(shared, scaled);
      if (RowMask::is_needed(tile, first_key, KEYS)) warp.mask(args, tile, first_key);
      warp.raise_peaks();
    }
    values.finish(shared.v, v);
    __syncthreads();
    const KLoad next_keys(shared.k, k, args, tile, first_key + KEYS, is_lost);
    if (has_rows) warp.add_values(shared, shift);
    next_keys.finish(shared.k, k);
  }
  if constexpr (PAGED) is_lost = __syncthreads_or(is_lost);
  warp.finish_rows(args, tile, shift, VLoad::outer(v), is_lost);
}

}  // namespace qgen
