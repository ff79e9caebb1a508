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

// The two matrix products, by whichever methods the config names. Each prefetches the rows `ahead`.
template <class C>
struct Products {
  using KRows = Tokens<C, typename C::K>;
  using VRows = Tokens<C, typename C::V>;

  typename C::QK qk;
  typename C::PV pv;
  Scores<C> scores[C::ROWS];  // The softmax turns them into weights, in place.

  NOINLINE void multiply_keys(int rows, const KRows& k, int vectors, const VRows& ahead) {
    qk.multiply(scores, rows, k, vectors, ${"NothingAhead{}" if spec.v_in_k else "ahead"});
  }

  NOINLINE void multiply_values(int rows, const VRows& v, int vectors, const KRows& ahead) {
    pv.multiply(scores, rows, v, vectors, ahead);
  }
};

template <class C>
struct Decode {
  using Config = C;
  static constexpr int TASKS_PER_THREAD = 8, INVARIANT_SPLITS = 32;

  Products<C> products;
  Tokens<C, typename C::K> k;
  Tokens<C, typename C::V> v;
  KeyTiles<C, Along::TOKENS> tiles;
  Adjuster<C, Along::TOKENS> adjuster;
  OnlineSoftmax softmax[C::ROWS];

  NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials) {
    const int headroom = headroom_of(tile);
    auto walk = tiles.start(args, tile);
    auto* keys = tiles.next(walk);
    if (!*keys) return clear(partials, tile.rows);
    k.locate(args, tile, *keys, C::k(args, tile));
    products.qk.start(args, tile), products.pv.start(tile.rows);
    adjuster.set_rows(args, tile);
    for (int row = 0; row < tile.rows; row++) softmax[row].start();

    auto* k_rows = &k;
    auto* v_rows = &v;
    while (*keys) {
      const int vectors = keys->vectors();
      if constexpr (!Spec::V_IN_K) v.locate(args, tile, *keys, C::v(args, tile));
      products.multiply_keys(tile.rows, *k_rows, vectors, *v_rows);
      if constexpr (Spec::V_IN_K) {
        auto* const spare = v_rows;
        v_rows = k_rows, k_rows = spare;
      }

      const auto* next = tiles.next(walk);
      k_rows->locate(args, tile, *next, C::k(args, tile));
      adjuster.set_keys(args, tile, *keys);
      for (int row = 0; row < tile.rows; row++) {
        finish_scores(products.scores[row], args, tile, *keys, row, adjuster);
        const float rescale = softmax[row].update(products.scores[row], vectors, headroom);
        if (rescale != 1) products.pv.rescale(row, rescale);
      }
      products.multiply_values(tile.rows, *v_rows, vectors, *k_rows);
      keys = next;
    }

    for (int row = 0; row < tile.rows; row++) {
      const float row_sum = softmax[row].row_sum();
      products.pv.write(partials[row].out, row, row_sum == 0 ? 0 : 1 / row_sum, C::v(args, tile).scale);
      if constexpr (C::V::IS_ROTATED) rotate_back<C::V::WIDTH>(partials[row].out);
      partials[row].row_max = softmax[row].row_max, partials[row].row_sum = row_sum * float(1u << headroom);
    }
  }
};
//% include "cpu/decode_config.h"
//% set entry, by_pages = "decode", "Config::PAGED && !Spec::KEY_BLOCKS"
//% set tiles = "OverCache<Decode, Config, RowsConfig>" if cache else "Decode<Config>, " ~ by_pages
//% include "cpu/units.h"
