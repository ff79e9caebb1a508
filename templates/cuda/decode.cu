//% include "common/prelude.h"
//% include "common/attention.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "cuda/splits.h"
//% include "cuda/softmax.h"
//% include "cuda/unpack.h"
// ---- The schedule (cuda/decode.cu)

constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys}, WARPS = ${schedule.warps}, STAGES = ${schedule.stages};
constexpr int THREADS = WARPS * WARP_SIZE, WARP_KEYS = KEYS / WARPS, ROW_TILES = ROWS / 8, KEY_TILES = WARP_KEYS / 16;
//% include "cuda/decode_staging.h"
//% include "cuda/decode_operands.h"

// ---- Attention for a few rows over many keys, on tensor cores (cuda/decode.cu)
//
// The products are transposed, S' = K q' and O' = V' P', so tokens fill an mma's 16 rows and the few queries its 8
// columns. A lane has two rows of each tile of eight. Warps take turns at runs of keys, and meet only at the end.

constexpr int ALIGN = min(WARP_KEYS, max(K::TOKEN_BLOCK, V::TOKEN_BLOCK));

struct Shared {
  union {
    alignas(16) char stages[WARPS][STAGES][STAGE_BYTES];
    struct {
      float peak, sum, values[16 * StagedV::STEPS + 2];
    } found[WARPS][ROWS];
  };
  uint16 q[ROWS][16 * StagedK::STEPS + 8];  // zero past the head size
};
static_assert(sizeof(Shared) == ${shared_bytes}, "Python sizes the launch");

INLINE int row_of(int row_tile, int i) { return row_tile * 8 + lane_index() % 4 * 2 + i; }

struct Warp {
  uint32 q[ROW_TILES][StagedK::STEPS][2];
  float out[ROW_TILES][StagedV::STEPS][4] = {};
  Softmax<4, WARP_SIZE> softmax[ROW_TILES][2];
  float scores[ROW_TILES][KEY_TILES][4];

  // By way of shared memory, so that the block reads q once.
  INLINE void load_q(Shared& shared, const Args& args, const Tile& tile) {
    for (int row = warp_index(); row < tile.rows; row += WARPS)
      for (int channel = lane_index(); channel < 16 * StagedK::STEPS; channel += WARP_SIZE)
        shared.q[row][channel] = channel < K::WIDTH ? load<uint16>(tile.q_row(args, row) + 2 * channel) : 0;
    __syncthreads();
    UNROLL for (int n = 0; n < ROW_TILES; ++n) {
      const uint16* row = shared.q[min(n * 8 + lane_index() / 4, tile.rows - 1)];
      const auto element = [&](int field, int side) -> uint32 {
        return row[channel_of<StagedK>(field, lane_index() % 4 * 2 + side)];
      };
      UNROLL for (int field = 0; field < 2 * StagedK::STEPS; ++field)
        q[n][field / 2][field % 2] = element(field, 0) | element(field, 1) << 16;
    }
  }

  INLINE void score(const char* stage, float inner, Scaler scaled) {
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      float dots[ROW_TILES][4] = {};
      for_operands<StagedK, false>(stage, 16 * m, inner, [&](int step, const uint32(&k)[4]) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<Q_TYPE>(dots[n], k, q[n][step][0], q[n][step][1]);
      });
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int i = 0; i < 4; ++i) scores[n][m][i] = scaled(dots[n][i]);
    }
  }

  INLINE void mask(const Args& args, const Tile& tile, int first_key) {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const RowMask masked(args, tile, row_of(n, i));
        UNROLL for (int j = 0; j < 2 * KEY_TILES; ++j) {
          float& score = scores[n][j / 2][j % 2 * 2 + i];
          score = masked(args, tile, first_key + 8 * j + lane_index() / 4, score);
        }
      }
  }

  INLINE void raise_peaks() {
    float tops[ROW_TILES][2];
    bool is_behind = false;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        tops[n][i] = scores[n][0][i];
        UNROLL for (int j = 1; j < 2 * KEY_TILES; ++j) tops[n][i] = fmaxf(tops[n][i], scores[n][j / 2][j % 2 * 2 + i]);
        is_behind |= softmax[n][i].is_behind(tops[n][i]);
      }
    if (!__any_sync(ALL_LANES, is_behind)) return;
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float shrink = softmax[n][i].catch_up(tops[n][i]);
        UNROLL for (auto& sums : out[n]) sums[i] *= shrink, sums[i + 2] *= shrink;
      }
  }

  INLINE void add_values(const char* stage, float inner, float shift) {
    UNROLL for (int m = 0; m < KEY_TILES; ++m) {
      uint32 p[ROW_TILES][2];
      UNROLL for (int n = 0; n < ROW_TILES; ++n)
        UNROLL for (int half = 0; half < 2; ++half)
          p[n][half] = movmatrix(pack<Q_TYPE>(softmax[n][0].weigh(scores[n][m][2 * half], shift),
                                              softmax[n][1].weigh(scores[n][m][2 * half + 1], shift)));
      for_operands<StagedV, true>(stage, 16 * m, inner, [&](int step, const uint32(&v)[4]) {
        UNROLL for (int n = 0; n < ROW_TILES; ++n) mma<Q_TYPE>(out[n][step], v, p[n][0], p[n][1]);
      });
    }
  }

  INLINE void report(Shared& shared, float shift) const {
    UNROLL for (int n = 0; n < ROW_TILES; ++n)
      UNROLL for (int i = 0; i < 2; ++i) {
        auto& found = shared.found[warp_index()][row_of(n, i)];
        const float sum = softmax[n][i].total(shift);
        if (lane_index() < 4) found.peak = softmax[n][i].peak, found.sum = sum;
        UNROLL for (int field = 0; field < 2 * StagedV::STEPS; ++field)
          found.values[channel_of<StagedV>(field, lane_index() / 4)] = out[n][field / 2][field % 2 * 2 + i];
      }
  }
};

// Joins what the warps have found, in their order.
INLINE void finish_rows(const Args& args, const Tile& tile, const Shared& shared, float unit, bool is_lost) {
  for (int row = warp_index(); row < tile.rows; row += WARPS) {
    float peak = -INF, sum = is_lost ? NOT_A_NUMBER : 0, shares[WARPS];
    UNROLL for (int w = 0; w < WARPS; ++w) peak = fmaxf(peak, shared.found[w][row].peak);
    UNROLL for (int w = 0; w < WARPS; ++w) {
      shares[w] = exp_below(shared.found[w][row].peak, peak);
      sum = fmaf(shared.found[w][row].sum, shares[w], sum);
    }
    RowWriter writer = finish_row(args, tile, row, peak, sum, lane_index() == 0);
    writer.factor *= unit;
    for (int channel = lane_index(); channel < V::WIDTH; channel += WARP_SIZE) {
      float value = 0;
      UNROLL for (int w = 0; w < WARPS; ++w) value = fmaf(shared.found[w][row].values[channel], shares[w], value);
      writer.write(channel, value);
    }
  }
}

KERNEL(THREADS, ${resident}) decode(const Args args) {
  extern __shared__ Shared blocks_own[];
  Shared& shared = blocks_own[0];
  const Tile tile = locate_tile<ROWS, KEYS, ALIGN>(args);
  if (tile.rows == 0) return;

  auto& stages = shared.stages[warp_index()];
  if constexpr (READS_PADDING) {
    for (int byte = 16 * lane_index(); byte < sizeof stages; byte += 16 * WARP_SIZE) store<uint4>(stages[0] + byte, {});
    __syncwarp();
  }
  const int origin = tile.origin + warp_index() * WARP_KEYS;
  bool is_lost = false;
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage)
    RunCopy(args, tile, origin + stage * KEYS, stages[stage], is_lost).finish();

  const Factors<StagedK> k_factors(args.k_tensor_scale);
  const Factors<StagedV> v_factors(args.v_tensor_scale);
  const Scaler scaled(args, k_factors.outer);
  const float shift = shift_of(tile);
  Warp warp;
  warp.load_q(shared, args, tile);

  for (int first_key = origin, stage = 0, spare = STAGES - 1; first_key < tile.keys.end; first_key += KEYS) {
    __syncwarp();  // the spare stage has been read
    const RunCopy ahead(args, tile, first_key + (STAGES - 1) * KEYS, stages[spare], is_lost);
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    warp.score(stages[stage], k_factors.inner, scaled);
    if (RowMask::is_needed(tile, first_key, WARP_KEYS)) warp.mask(args, tile, first_key);
    warp.raise_peaks();
    warp.add_values(stages[stage], v_factors.inner, shift);
    ahead.finish();
    spare = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  cp_async_wait<0>();
  is_lost = __syncthreads_or(is_lost);
  warp.report(shared, shift);
  __syncthreads();
  finish_rows(args, tile, shared, ex2(-shift) * v_factors.outer, is_lost);
}

}  // namespace qgen
