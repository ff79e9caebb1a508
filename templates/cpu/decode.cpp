//% include "cpu/decode_tile.h"
//% if methods[1] == "Word"
//% include "cpu/decode_word_values.h"
//% else
//% include "cpu/decode_float_values.h"
//% endif
//% include "cpu/tasks.h"

// ---- Attention for a few rows over many keys (cpu/decode.cpp)
//
// Memory sets the pace, so each tensor is prefetched while the other is multiplied.

struct Decode {
  static constexpr int TASKS_PER_THREAD = 8, INVARIANT_SPLITS = 32;

  ${methods[0]}Keys keys;
  ${methods[1]}Values values;
  Tokens<K> k;
  Tokens<V> v;
  Scores scores[ROWS];
  RunningSoftmax softmax[ROWS];

  NOINLINE void attend(const Args& args, const Tile& tile, Result* results) {
    const int headroom = headroom_of(tile);
    k.locate(args, tile, tile.origin);
    keys.start(args, tile);
    for (int row = 0; row < tile.rows; row++) softmax[row].start();
    __builtin_memset(values.sums, 0, round_up(tile.rows, GROUP) * sizeof values.sums[0]);

    for (int first_key = tile.origin; first_key < tile.keys.end; first_key += KEYS) {
      const int vectors = vectors_of(tile, first_key);
      v.locate(args, tile, first_key);
      keys.sides.load(args, tile, k);
      keys.score(scores, tile.rows, k, vectors, v);

      k.locate(args, tile, first_key + KEYS);
      for (int row = 0; row < tile.rows; row++) {
        finish_scores(scores[row], vectors, args, tile, row, first_key);
        const float shrink = softmax[row].absorb(scores[row], scores[row], vectors, headroom);
        if (shrink != 1)
          for (Floats& sum : values.sums[row]) sum *= shrink;
      }
      values.load_sides(args, tile, v);
      values.add(scores, tile.rows, v, vectors, k);
    }

    for (int row = 0; row < tile.rows; row++) {
      const float total = softmax[row].total();
      values.write(results[row].mean, row, total == 0 ? 0 : 1 / total);
      results[row].largest = softmax[row].largest, results[row].total = total * float(1u << headroom);
    }
  }
};

KERNEL int decode(const Args& args, const Pool& pool, int threads) { return run_tasks<Decode>(args, pool, threads); }

}  // namespace qgen
