//% include "cpu/attention.h"
//% include "cpu/decode_products.h"
//% include "cpu/partial.h"
//% if cache
//% include "cpu/cache_attention.h"
//% endif
//% include "cpu/batch.h"
//% include "cpu/scheduler.h"

// ---- Attention for a few rows over many keys (cpu/decode.cpp)
//
// Memory sets the pace, so each tensor is prefetched while the other is multiplied. Where V lies in K, a tile is
// located once, and `k` and `v` take turns at holding it.

template <class C>
struct Decode {
  using Config = C;
  static constexpr int TASKS_PER_THREAD = 8, INVARIANT_SPLITS = 32;

  typename C::QK qk;
  typename C::PV pv;
  Tokens<C, typename C::K> k;
  Tokens<C, typename C::V> v;
  KeyTiles<C, Along::TOKENS> tiles;
  Adjuster<C, Along::TOKENS> adjuster;
  Scores<C> scores[C::ROWS];
  OnlineSoftmax softmax[C::ROWS];

  NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials) {
    const int headroom = headroom_of(tile);
    auto walk = tiles.start(args, tile);
    auto* keys = tiles.next(walk);
    if (!*keys) return clear(partials, tile.rows);
    k.locate(args, tile, *keys, C::k(args, tile));
    qk.start(args, tile);
    adjuster.set_rows(args, tile);
    for (int row = 0; row < tile.rows; row++) softmax[row].start();
    pv.start(tile.rows);

    auto* k_rows = &k;
    auto* v_rows = &v;
    while (*keys) {
      const int vectors = keys->vectors();
      if constexpr (Spec::V_IN_K) {
        qk.multiply(scores, tile.rows, *k_rows, vectors, NothingAhead{});
        auto* const spare = v_rows;
        v_rows = k_rows, k_rows = spare;
      } else {
        v.locate(args, tile, *keys, C::v(args, tile));
        qk.multiply(scores, tile.rows, k, vectors, v);
      }

      const auto* next = tiles.next(walk);
      k_rows->locate(args, tile, *next, C::k(args, tile));
      adjuster.set_keys(args, tile, *keys);
      for (int row = 0; row < tile.rows; row++) {
        finish_scores(scores[row], args, tile, *keys, row, adjuster);
        const float rescale = softmax[row].update(scores[row], vectors, headroom);
        if (rescale != 1) pv.rescale(row, rescale);
      }
      pv.multiply(scores, tile.rows, *v_rows, vectors, *k_rows);
      keys = next;
    }

    for (int row = 0; row < tile.rows; row++) {
      const float row_sum = softmax[row].row_sum();
      pv.write(partials[row].out, row, row_sum == 0 ? 0 : 1 / row_sum, C::v(args, tile).scale);
      if constexpr (C::V::IS_ROTATED) rotate_back<C::V::WIDTH>(partials[row].out);
      partials[row].row_max = softmax[row].row_max, partials[row].row_sum = row_sum * float(1u << headroom);
    }
  }
};
//% include "cpu/decode_config.h"

KERNEL int decode(const Args& args, const Pool& pool, int threads) {
//% if cache
  return run_tiles<OverCache<Decode, Config, RowsConfig>>(args, pool, threads);
//% else
  return run_tiles<Decode<Config>, Config::PAGED && !Spec::KEY_BLOCKS>(args, pool, threads);
//% endif
}

}  // namespace qgen
