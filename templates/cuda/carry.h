/*# Needs cuda/rows.h. #*/
// ---- Sums over many keys (cuda/carry.h)
//
// An accumulator can lose 2^-24 of itself for each key, and the losses need not cancel: tensor cores truncate, and the
// terms behind a dominant key all round away. So after every CARRY_KEYS keys the sums move to a carry in local memory.
// What that addition rounds off stays in the accumulators, as in Kahan's sum, so the error does not grow with the keys.

constexpr int CARRY_KEYS = Spec::Q_TYPE == Type::FLOAT32 ? 128 : 4096;

// A thread's Sums have ROWS rows. Each has a softmax_of(row), with its row_max and sum, and VALUES of value(row, i).
template <class Sums, int KEYS>
struct Carry {
  static constexpr int ROWS = Sums::ROWS, VALUES = Sums::VALUES, TILES = max(CARRY_KEYS / KEYS, 1);
  volatile float row_max[ROWS], totals[ROWS][VALUES + 1];

  static INLINE bool is_due(uint32 tiles) { return tiles % TILES == 0; }

  // Call this once for each tile of KEYS keys, with the number of tiles so far.
  INLINE void take(Sums& sums, uint32 tiles) {
    if (!is_due(tiles)) return;
    const bool is_first = tiles == TILES;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const float rescale = is_first ? 0 : rescale_of(sums, r);
      row_max[r] = sums.softmax_of(r).row_max;
      UNROLL for (int i = 0; i <= VALUES; ++i) {
        float& sum = sum_of(sums, r, i);
        const float carried = is_first ? 0 : __fmul_rn(totals[r][i], rescale), total = carried + sum;
        totals[r][i] = total;
        sum = fabsf(total) < INF ? carried - total + sum : 0;
      }
    }
  }

  // Call this after the last tile.
  INLINE void give_back(Sums& sums, uint32 tiles) const {
    if (tiles < TILES) return;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const float rescale = rescale_of(sums, r);
      UNROLL for (int i = 0; i <= VALUES; ++i) sum_of(sums, r, i) = fmaf(totals[r][i], rescale, sum_of(sums, r, i));
    }
  }

 private:
  static INLINE float& sum_of(Sums& sums, int r, int i) {
    if constexpr (VALUES > 0)
      if (i < VALUES) return sums.value(r, i);
    return sums.softmax_of(r).sum;
  }

  INLINE float rescale_of(Sums& sums, int r) const {
    return exp_below(row_max[r], finite_max(sums.softmax_of(r).row_max));
  }
};
