//% include "cpu/attention.h"
//% include "cpu/gemm.h"
//% include "cpu/partial.h"
//% include "cpu/prefill_float.h"
//% if schedule.method == "words"
//% include "cpu/words.h"
//% include "cpu/prefill_words.h"
//% endif
//% if cache
//% include "cpu/cache_attention.h"
//% endif
//% include "cpu/batch.h"
//% include "cpu/scheduler.h"

// ---- Attention for many rows (cpu/prefill.cpp)
//
// Lanes are rows, so the softmax needs no sum across lanes.

// The two matrix products, by whichever methods the config names. A fragment has `count` vectors of rows from `first`
// on, and may prefetch the rows `ahead`.
template <class C>
struct Products {
  using KRows = Tokens<C, typename C::K>;
  using VRows = Tokens<C, typename C::V>;

  typename C::QK qk;
  typename C::PV pv;
  RowScores<C> scores[FRAGMENT_VECTORS];  // The softmax turns them into weights, in place.

  NOINLINE void load(const KRows& k, const VRows& v, Span tokens) { qk.load(k, tokens), pv.load(v, tokens, qk); }

  NOINLINE void multiply_keys(int first, int count, Span tokens, const KRows* ahead) {
    with_constant<FRAGMENT_VECTORS>(count, [&](auto n) INLINE_LAMBDA {
      qk.template multiply<n.VALUE>(scores, first, tokens, ahead);
    });
  }

  NOINLINE void multiply_values(const Floats* rescale, int first, int count, Span tokens, const VRows* ahead) {
    with_constant<FRAGMENT_VECTORS>(count, [&](auto n) INLINE_LAMBDA {
      pv.template multiply<n.VALUE>(scores, rescale, first, tokens, ahead);
    });
  }
};

template <class C>
struct Prefill {
  using Config = C;
  using K = typename C::K;
  using V = typename C::V;
  using Tile = typename KeyTiles<C, Along::ROWS>::Tile;
  static constexpr int TASKS_PER_THREAD = 2, INVARIANT_SPLITS = 1;
  static constexpr int ROW_VECTORS = C::ROWS / LANES;

  Products<C> products;
  Floats row_max[ROW_VECTORS], row_sum[ROW_VECTORS];
  Ints seen_begin[ROW_VECTORS], seen_end[ROW_VECTORS];  // These are each row's keys_seen.
  KeyTiles<C, Along::ROWS> tiles;
  Adjuster<C, Along::ROWS> adjuster;
  Tokens<C, K> k;
  Tokens<C, V> v;

  NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials) {
    const int vectors = ceil_div(tile.rows, LANES);
    // A pass whose rounding turns out too coarse is done again without it.
    for (bool may_round = true;; may_round = false) {
      if (!accumulate(args, tile, may_round)) return clear(partials, tile.rows);
      if (products.pv.is_fine(vectors)) break;
    }
    for (int n = 0; n < vectors; n++) write(partials + n * LANES, n, tile, C::v(args, tile).scale);
  }

 private:
  // Returns whether there were any keys.
  INLINE bool accumulate(const Args& args, const RowTile& tile, bool may_round) {
    const int vectors = ceil_div(tile.rows, LANES);
    auto walk = tiles.start(args, tile);
    const auto locate_next = [&]() INLINE_LAMBDA {
      const Tile* keys = tiles.next(walk);
      if (*keys) k.locate(args, tile, *keys, C::k(args, tile));
      if (*keys && !Spec::V_IN_K) v.locate(args, tile, *keys, C::v(args, tile));
      return keys;
    };
    const Tile* next = locate_next();
    if (!*next) return false;
    start(args, tile), products.qk.start(args, tile, may_round), products.pv.start(vectors, may_round);
    while (*next) {
      const Tile& keys = *next;
      if (const Span tokens = tokens_seen(keys, 0, vectors); tokens.begin < tokens.end)
        products.load(k, ${"k" if spec.v_in_k else "v"}, tokens);
      adjuster.set_keys(args, tile, keys);
      next = locate_next();

      for (int first = 0, count; first < vectors; first += count) {
        count = vectors - first == 4 ? 2 : min(FRAGMENT_VECTORS, vectors - first);  // A lone vector is the slowest.
        const Span tokens = tokens_seen(keys, first, first + count);
        if (tokens.begin == tokens.end) continue;
        const bool prefetches = *next && first + count == vectors;
        products.multiply_keys(first, count, tokens, prefetches ? &k : nullptr);
        Floats rescale[FRAGMENT_VECTORS];
        for (int n = 0; n < count; n++)
          rescale[n] = online_softmax(products.scores[n], args, tile, keys, first + n, tokens);
        products.multiply_values(rescale, first, count, tokens, prefetches && !Spec::V_IN_K ? &v : nullptr);
      }
    }
    return true;
  }

  // The whole columns of tokens that cover what is seen by the vectors of rows from `first` up to `end`.
  INLINE Span tokens_seen(const Tile& keys, int first, int end) const {
    Span seen;
    if constexpr (IS_SPARSE) seen = keys.seen_by(first, end);
    else seen = {max(seen_begin[first][0] - keys.first_key, 0),
                 min(seen_end[end - 1][LANES - 1] - keys.first_key, keys.present.end)};
    return seen.begin < seen.end ? Span{seen.begin / COLUMNS * COLUMNS, round_up(seen.end, COLUMNS)} : Span{};
  }

  NOINLINE void start(const Args& args, const RowTile& tile) {
    adjuster.set_rows(args, tile);
    for (int n = 0; n < ceil_div(tile.rows, LANES); n++) {
      NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        const Span seen = keys_seen(args, tile.request, tile.query(n * LANES + lane));
        seen_begin[n][lane] = max(seen.begin, tile.keys.begin), seen_end[n][lane] = min(seen.end, tile.keys.end);
      }
      row_max[n] = splat(-INF), row_sum[n] = Floats{};
    }
  }

  // Turns the scores of the rows in vector n into weights, and returns the factors that rescale their sums.
  NOINLINE Floats online_softmax(Floats* x, const Args& args, const RowTile& tile, const Tile& keys, int n,
                                 Span tokens) {
//% if spec.softcap
    if constexpr (Spec::SOFTCAP) cap_scores(x + tokens.begin, tokens.end - tokens.begin, args.softcap);
//% endif
    adjuster.adjust(x, args, tile, keys, n * LANES, tokens);
    if constexpr (IS_SPARSE) {
      keys.hide_by_rows(x, n, tokens);
    } else {
      const Ints begin = seen_begin[n] - keys.first_key;
      const Ints end = minimum(seen_end[n] - keys.first_key, keys.present.end + Ints{});
      for (int token = tokens.begin; token < min(begin[LANES - 1], tokens.end); token++)
        x[token] = begin > token ? splat(-INF) : x[token];
      for (int token = max(end[0], tokens.begin); token < tokens.end; token++)
        x[token] = end > token ? x[token] : splat(-INF);
    }

    const Floats before = row_max[n];
    Floats maxima[4] = {before, before, before, before};
    for (int token = tokens.begin; token < tokens.end; token += 4)
      UNROLL for (int i = 0; i < 4; i++) maxima[i] = maximum(x[token + i], maxima[i]);
    row_max[n] = maximum(maximum(maxima[0], maxima[1]), maximum(maxima[2], maxima[3]));
    const Floats finite = finite_max(row_max[n]);
    const float headroom = headroom_of(tile);
    Floats added = {};
    for (int token = tokens.begin; token < tokens.end; token += 2) {
      UNROLL for (int i = 0; i < 2; i++) x[token + i] = softmax_term(x[token + i], finite, headroom);
      added += x[token] + x[token + 1];
    }
    const Floats factor = softmax_term(before, finite);
    row_sum[n] = row_sum[n] * factor + added;
    return factor;
  }

  // Writes the rows of vector n.
  INLINE void write(Partial* partials, int n, const RowTile& tile, float tensor_scale) const {
    const int count = min(LANES, tile.rows - n * LANES);
    const Floats inverse = row_sum[n] == 0 ? Floats{} : 1 / row_sum[n];
    const Floats true_sum = row_sum[n] * float(1u << headroom_of(tile));
    NO_UNROLL for (int c = 0; c < V_VECTORS; c++) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; i++)
        square[i] = products.pv.sums[n][c * LANES + i] * inverse * products.pv.dequantizer.FACTOR * tensor_scale;
      transpose(square);
      UNROLL for (int lane = 0; lane < LANES; lane++)
        if (lane < count) partials[lane].out[c] = square[lane];
    }
    for (int lane = 0; lane < count; lane++) {
      if constexpr (V::IS_ROTATED) rotate_back<V::WIDTH>(partials[lane].out);
      partials[lane].row_max = row_max[n][lane], partials[lane].row_sum = true_sum[lane];
    }
  }
};
//% include "cpu/cache_source.h" if cache else "common/source.h"
// ---- The schedule (cpu/prefill.cpp)
//% for prefix in (["", "Rows"] if cache else [""])

struct ${prefix}Config : ${prefix}Source {
  static constexpr int ROWS = ${schedule.rows};
  static constexpr int KEYS = ${schedule.keys};
  static constexpr int ALIGN = key_alignment<${prefix}Source>(KEYS);
  static constexpr bool PREFETCHES = ${schedule.stages > 0};
  using Dot = ${"BFloat16Dot" if schedule.method == "bfloat16" else "Float32Dot"};
//% for role, method in products.items()
  using ${role} = ${method}Tile${role}<${prefix}Config>;
//% endfor
};
//% endfor
//% set entry, tiles = "prefill", "OverCache<Prefill, Config, RowsConfig>" if cache else "Prefill<Config>"
//% include "cpu/units.h"
