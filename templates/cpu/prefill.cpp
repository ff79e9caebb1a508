//% include "cpu/attention.h"
//% include "cpu/gemm.h"
//% include "cpu/partial.h"
//% if cache
//% include "cpu/cache_attention.h"
//% endif
//% include "cpu/batch.h"
//% include "cpu/scheduler.h"

// ---- Attention for many rows (cpu/prefill.cpp)
//
// Lanes are rows, so the softmax needs no sum across lanes. Both products broadcast K or V from a buffer, into which
// each key tile is dequantized once.

template <class C>
struct Prefill {
  using Config = C;
  using K = typename C::K;
  using V = typename C::V;
  using Dot = typename C::Dot;
  using Tile = typename KeyTiles<C, Along::ROWS>::Tile;
  static constexpr int TASKS_PER_THREAD = 2, INVARIANT_SPLITS = 1;
  static constexpr int KEYS = C::KEYS, ROW_VECTORS = C::ROWS / LANES, COLUMNS = FRAGMENT_COLUMNS, DEPTH = Dot::DEPTH;
  static constexpr int Q_STEPS = round_up(Q_VECTORS, DEPTH) * LANES / DEPTH;  // A packed row has this many lanes.
  // Rotating q rounds it. That is harmless only in a wider type than its own, so otherwise the keys are turned back.
  static constexpr bool ROTATES_Q = K::IS_ROTATED && DEPTH == 1 && Spec::Q_TYPE != Type::FLOAT32;
  static constexpr bool TURNS_K_BACK = K::IS_ROTATED && !ROTATES_Q;
  // Pairs run along channels in K and along tokens in V, so only unpacked values can share a tile.
  static constexpr bool SHARES_TILE = Spec::V_IN_K && DEPTH == 1;

  Floats q[ROW_VECTORS][Q_STEPS], sums[ROW_VECTORS][V_VECTORS * LANES];
  Floats row_max[ROW_VECTORS], row_sum[ROW_VECTORS];
  Ints seen_begin[ROW_VECTORS], seen_end[ROW_VECTORS];  // These are each row's keys_seen.
  // Odd numbers of vectors to a row spread a column over the cache's sets.
  Floats k_tile[KEYS][Q_STEPS / LANES | 1], v_tile[SHARES_TILE ? 1 : KEYS / DEPTH][V_VECTORS | 1];
  Floats scores[FRAGMENT_VECTORS][KEYS + 1], rescale[FRAGMENT_VECTORS];
  KeyTiles<C, Along::ROWS> tiles;
  Adjuster<C, Along::ROWS> adjuster;
  Tokens<C, K> k;
  Tokens<C, V> v;
  Dequantizer<C, K> k_dequantizer;
  Dequantizer<C, V> v_dequantizer;
  float late_factor;  // This is the part of the scale that q has not taken.

  NOINLINE void attend(const Args& args, const RowTile& tile, Partial* partials) {
    const int vectors = ceil_div(tile.rows, LANES);
    auto walk = tiles.start(args, tile);
    const auto locate_next = [&]() INLINE_LAMBDA {
      const Tile* keys = tiles.next(walk);
      if (*keys) k.locate(args, tile, *keys, C::k(args, tile));
      if (*keys && !Spec::V_IN_K) v.locate(args, tile, *keys, C::v(args, tile));
      return keys;
    };
    const Tile* next = locate_next();
    if (!*next) return clear(partials, tile.rows);
    start(args, tile);
    adjuster.set_rows(args, tile);
    while (*next) {
      const Tile& keys = *next;
      if constexpr (Spec::V_IN_K) dequantize_once(tokens_seen(keys, 0, vectors));
      else dequantize(tokens_seen(keys, 0, vectors));
      adjuster.set_keys(args, tile, keys);
      next = locate_next();

      for (int first = 0; first < vectors; first += FRAGMENT_VECTORS) {
        const int count = min(FRAGMENT_VECTORS, vectors - first);
        const Span tokens = tokens_seen(keys, first, first + count);
        if (tokens.begin == tokens.end) continue;
        const bool prefetches = *next && first + count == vectors;
        with_constant<FRAGMENT_VECTORS>(count, [&](auto n) INLINE_LAMBDA { qk<n.VALUE>(first, tokens, prefetches); });
        for (int n = 0; n < count; n++) rescale[n] = online_softmax(scores[n], args, tile, keys, first + n, tokens);
        with_constant<FRAGMENT_VECTORS>(count, [&](auto n) INLINE_LAMBDA { pv<n.VALUE>(first, tokens); });
      }
    }
    for (int n = 0; n < vectors; n++) write(partials + n * LANES, n, tile, C::v(args, tile).scale);
  }

 private:
  // The whole columns of tokens that cover what is seen by the vectors of rows from `first` up to `end`.
  INLINE Span tokens_seen(const Tile& keys, int first, int end) const {
    Span seen;
    if constexpr (IS_SPARSE) seen = keys.seen_by(first, end);
    else seen = {max(seen_begin[first][0] - keys.first_key, 0),
                 min(seen_end[end - 1][LANES - 1] - keys.first_key, keys.present.end)};
    return seen.begin < seen.end ? Span{seen.begin / COLUMNS * COLUMNS, round_up(seen.end, COLUMNS)} : Span{};
  }

  NOINLINE void start(const Args& args, const RowTile& tile) {
    float factor = args.scale * C::k(args, tile).scale * k_dequantizer.FACTOR;
    if constexpr (DEPTH > 1) {  // Under a power of two, q stays exact in bfloat16.
      const float power = max(Floats(Ints(splat(factor)) & 0x7f800000)[0], 0x1p-126f);
      late_factor = factor / power, factor = power;
    }
    for (int n = 0; n < ceil_div(tile.rows, LANES); n++) {
      Floats rows[LANES][Q_STEPS * DEPTH / LANES];
      NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        if constexpr (Q_VECTORS % DEPTH != 0) rows[lane][Q_VECTORS] = Floats{};
        load_q(rows[lane], args, tile, n * LANES + lane, factor);
        if constexpr (ROTATES_Q) rotate<K::WIDTH>(rows[lane]);
        const Span seen = keys_seen(args, tile.request, tile.query(n * LANES + lane));
        seen_begin[n][lane] = max(seen.begin, tile.keys.begin), seen_end[n][lane] = min(seen.end, tile.keys.end);
      }
      NO_UNROLL for (int c = 0; c < Q_STEPS / LANES; c++) {
        Floats square[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = Dot::pack(rows[lane] + c * DEPTH);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) q[n][c * LANES + i] = square[i];
      }
      row_max[n] = splat(-INF), row_sum[n] = Floats{};
      for (Floats& sum : sums[n]) sum = Floats{};
    }
  }

  NOINLINE void dequantize(Span tokens) {
    k_dequantizer.load(k);
    v_dequantizer.load(v);
    for (int token = tokens.begin; token < tokens.end; token++) {
      Floats turned[Q_VECTORS];
      if constexpr (TURNS_K_BACK) {
        for (int c = 0; c < Q_VECTORS; c++) turned[c] = k_dequantizer.values(k.codes[token], token, c * LANES);
        rotate_back<K::WIDTH>(turned);
      }
      const auto key = [&](int channel, auto width) INLINE_LAMBDA {
        return TURNS_K_BACK ? turned[channel / LANES] : k_dequantizer.values(k.codes[token], token, channel, width);
      };
      for_steps<K::WIDTH, DEPTH * LANES>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[2] = {key(channel, Constant<min(width.VALUE, LANES)>{})};
        if constexpr (width.VALUE > LANES) x[1] = key(channel + LANES, Constant<width.VALUE - LANES>{});
        k_tile[token][channel / (DEPTH * LANES)] = Dot::pack(x);
      });
    }
    for (int token = tokens.begin; token < tokens.end; token += DEPTH)
      for_steps<V::WIDTH>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++)
          x[i] = v_dequantizer.values(v.codes[token + i], token + i, channel, width);
        v_tile[token / DEPTH][channel / LANES] = Dot::pack(x);
      });
  }

  NOINLINE void dequantize_once(Span tokens) {
    k_dequantizer.load(k);
    for (int token = tokens.begin; token < tokens.end; token += DEPTH)
      for_steps<K::WIDTH, DEPTH * LANES>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[DEPTH][2] = {};
        UNROLL for (int i = 0; i < DEPTH; i++) {
          const char* codes = k.codes[token + i];
          x[i][0] = k_dequantizer.values(codes, token + i, channel, Constant<min(width.VALUE, LANES)>{});
          if constexpr (width.VALUE > LANES)
            x[i][1] = k_dequantizer.values(codes, token + i, channel + LANES, Constant<width.VALUE - LANES>{});
          k_tile[token + i][channel / (DEPTH * LANES)] = Dot::pack(x[i]);
        }
        if constexpr (!SHARES_TILE)
          UNROLL for (int c = 0; c < DEPTH; c++) {
            const Floats tokens[2] = {x[0][c], x[1][c]};
            if (channel / LANES + c < V_VECTORS) v_tile[token / DEPTH][channel / LANES + c] = Dot::pack(tokens);
          }
      });
  }

  template <int VECTORS>
  NOINLINE void qk(int first, Span tokens, bool prefetches) {
    // After a loud channel each addition rounds coarsely, so a chain of them has at most this many steps.
    constexpr int CHAIN = Spec::Q_TYPE == Type::FLOAT32 ? 64 : 128, STEPS = DEPTH > 1 ? Q_STEPS : K::WIDTH;
    for (int token = tokens.begin; token < tokens.end; token += COLUMNS) {
      if (prefetches) {
        k.template prefetch<KEYS / COLUMNS>(token / COLUMNS);
        if constexpr (!Spec::V_IN_K) v.template prefetch<KEYS / COLUMNS>(token / COLUMNS);
      }
      NO_UNROLL for (int step = 0; step < STEPS; step += CHAIN) {
        Floats dots[VECTORS][COLUMNS] = {};
        const int end = STEPS % CHAIN ? min(step + CHAIN, STEPS) : step + CHAIN;
        gemm<Dot, sizeof k_tile[0] / 4, 1>(dots, q + first, floats_of(k_tile[token]), step, end);
        const auto for_dots = [&](auto visit) INLINE_LAMBDA {
          UNROLL for (int n = 0; n < VECTORS; n++)
            UNROLL for (int i = 0; i < COLUMNS; i++)
              visit(scores[n][token + i], DEPTH > 1 ? dots[n][i] * late_factor : dots[n][i]);
        };
        if (step == 0) for_dots([](Floats& score, Floats dot) INLINE_LAMBDA { score = dot; });
        else for_dots([](Floats& score, Floats dot) INLINE_LAMBDA { score += dot; });
      }
    }
  }

  // Turns the scores of the rows in vector n into packed weights, and returns the factors that rescale their sums.
  NOINLINE Floats online_softmax(Floats* x, const Args& args, const RowTile& tile, const Tile& keys, int n,
                                 Span tokens) {
    if constexpr (Spec::SOFTCAP) cap_scores(x + tokens.begin, tokens.end - tokens.begin, args.softcap);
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
      const Floats p[2] = {softmax_term(x[token], finite, headroom), softmax_term(x[token + 1], finite, headroom)};
      added += p[0] + p[1];
      UNROLL for (int i = 0; i < 2; i += DEPTH) x[(token + i) / DEPTH] = Dot::pack(p + i);
    }
    const Floats factor = softmax_term(before, finite);
    row_sum[n] = row_sum[n] * factor + added;
    return factor;
  }

  template <int VECTORS>
  NOINLINE void pv(int first, Span tokens) {
    constexpr int PITCH = (SHARES_TILE ? sizeof k_tile[0] : sizeof v_tile[0]) / 4;
    const float* values = floats_of(SHARES_TILE ? +k_tile[0] : +v_tile[0]);
    NO_UNROLL for (int channel = 0; channel < round_up(V::WIDTH, COLUMNS); channel += COLUMNS) {
      Floats added[VECTORS][COLUMNS] = {};
      gemm<Dot, 1, PITCH>(added, scores, values + channel, tokens.begin / DEPTH, tokens.end / DEPTH);
      UNROLL for (int n = 0; n < VECTORS; n++)
        UNROLL for (int i = 0; i < COLUMNS; i++)
          sums[first + n][channel + i] = sums[first + n][channel + i] * rescale[n] + added[n][i];
    }
  }

  // Writes the rows of vector n.
  INLINE void write(Partial* partials, int n, const RowTile& tile, float tensor_scale) const {
    const int count = min(LANES, tile.rows - n * LANES);
    const Floats inverse = row_sum[n] == 0 ? Floats{} : 1 / row_sum[n];
    const Floats true_sum = row_sum[n] * float(1u << headroom_of(tile));
    NO_UNROLL for (int c = 0; c < V_VECTORS; c++) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; i++)
        square[i] = sums[n][c * LANES + i] * inverse * v_dequantizer.FACTOR * tensor_scale;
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
};
//% endfor

KERNEL int prefill(const Args& args, const Pool& pool, int threads) {
  return run_tiles<${"OverCache<Prefill, Config, RowsConfig>" if cache else "Prefill<Config>"}>(args, pool, threads);
}

}  // namespace qgen
