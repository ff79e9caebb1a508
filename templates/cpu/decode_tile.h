/*# What the decode and weights kernels share, down to the scores of a few rows. #*/
//% include "common/prelude.h"
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/rows.h"
//% include "cpu/softmax.h"
// ---- The schedule (cpu/decode_tile.h)

constexpr int GROUP = ${schedule.rows}, ROWS = round_up(${tile_rows}, GROUP);  // rows in registers, and in a tile
constexpr int KEYS = ${schedule.keys};
constexpr bool PREFETCHES = ${schedule.stages > 0};
constexpr int ACCUMULATORS = REGISTERS / 2;

using Scores = Floats[KEYS / LANES];  // of one row
//% include "cpu/tokens.h"
//% include "cpu/scores.h"
//% if "Word" in methods
//% include "cpu/words.h"
//% endif
//% if methods[0] == "Word"
//% include "cpu/decode_word_keys.h"
//% else
//% include "cpu/decode_float_keys.h"
//% endif

// The vectors of scores to compute for the run from `first_key` on. They go in twos.
INLINE int vectors_of(const Tile& tile, int first_key) {
  return round_up(tokens_of(tile, first_key).end, 2 * LANES) / LANES;
}
