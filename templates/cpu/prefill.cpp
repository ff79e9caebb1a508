//% include "common/prelude.h"
//% include "common/attention.h"
//% include "common/tiles.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "cpu/rows.h"
//% include "cpu/softmax.h"
// ---- The schedule (cpu/prefill.cpp)

constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys};
constexpr bool PREFETCHES = ${schedule.stages > 0};
//% include "cpu/tokens.h"
//% include "cpu/scores.h"
//% include "cpu/tasks.h"
//% include "cpu/products.h"

// ---- Attention for many rows (cpu/prefill.cpp)
//
// Lanes are rows, so the softmax needs no sum across lanes, and both products broadcast K or V from a buffer into which
// each run of keys is decoded once. A panel is the few vectors of rows that are in registers together.

constexpr int Q_DEPTH = round_up(Q_VECTORS, DEPTH) * LANES / DEPTH;  // a row of q or K, in cells
constexpr int V_CHANNELS = V_VECTORS * LANES;

struct Prefill {
  static constexpr int TASKS_PER_THREAD = 2, INVARIANT_SPLITS = 1;

  Floats q[ROWS / LANES][Q_DEPTH], sums[ROWS / LANES][V_CHANNELS];
  Floats largest[ROWS / LANES], totals[ROWS / LANES];
  Ints first_seen[ROWS / LANES], end_seen[ROWS / LANES];  // each row's keys_seen
  // Odd numbers of vectors to a row spread a column over the cache's sets.
  Floats k_cells[KEYS][Q_DEPTH / LANES | 1], v_cells[KEYS / DEPTH][V_VECTORS | 1];
  Floats scores[PANEL][KEYS + 1], shrink[PANEL];
  Tokens<K> k;
  Tokens<V> v;
  Sides<K> k_sides;
  Sides<V> v_sides;
  float late_factor;  // the part of the scale that q has not taken

  NOINLINE void start(const Args& args, const Tile& tile) {
    float factor = args.scale * args.k_tensor_scale * k_sides.UNIT;
    if constexpr (DEPTH > 1) {  // q stays exact in bfloat16 under a power of two
      const float power = max(Floats(Ints(splat(factor)) & 0x7f800000)[0], 0x1p-126f);
      late_factor = factor / power, factor = power;
    }
    for (int n = 0; n < ceil_div(tile.rows, LANES); n++) {
      Floats rows[LANES][Q_DEPTH * DEPTH / LANES];
      NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        if constexpr (Q_VECTORS % DEPTH != 0) rows[lane][Q_VECTORS] = Floats{};
        load_q(rows[lane], args, tile, n * LANES + lane, factor);
        const Span seen = keys_seen(args, tile.request, tile.query(n * LANES + lane));
        first_seen[n][lane] = max(seen.begin, tile.keys.begin), end_seen[n][lane] = min(seen.end, tile.keys.end);
      }
      NO_UNROLL for (int c = 0; c < Q_DEPTH / LANES; c++) {
        Floats square[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = cells_of(rows[lane] + c * DEPTH);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) q[n][c * LANES + i] = square[i];
      }
      largest[n] = splat(-INF), totals[n] = Floats{};
      for (Floats& sum : sums[n]) sum = Floats{};
    }
  }

  NOINLINE void decode(const Args& args, const Tile& tile, int count) {
    k_sides.load(args, tile, k);
    v_sides.load(args, tile, v);
    for (int token = 0; token < count; token++)
      for_steps<K::WIDTH, DEPTH * LANES>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[2] = {k_sides.values<min(width.VALUE, LANES)>(k.codes[token], token, channel)};
        if constexpr (width.VALUE > LANES)
          x[1] = k_sides.values<width.VALUE - LANES>(k.codes[token], token, channel + LANES);
        k_cells[token][channel / (DEPTH * LANES)] = cells_of(x);
      });
    for (int token = 0; token < count; token += DEPTH)
      for_steps<V::WIDTH>([&](int channel, auto width) INLINE_LAMBDA {
        Floats x[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++)
          x[i] = v_sides.values<width.VALUE>(v.codes[token + i], token + i, channel);
        v_cells[token / DEPTH][channel / LANES] = cells_of(x);
      });
  }

  template <int VECTORS>
  NOINLINE void score(int first, Span tokens, bool prefetches) {
    for (int token = tokens.begin; token < tokens.end; token += SCALARS) {
      if (prefetches) k.prefetch<KEYS / SCALARS>(token / SCALARS), v.prefetch<KEYS / SCALARS>(token / SCALARS);
      Floats dots[VECTORS][SCALARS] = {};
      multiply<sizeof k_cells[0] / 4, 1>(dots, q + first, floats_of(k_cells[token]), 0, DEPTH > 1 ? Q_DEPTH : K::WIDTH);
      UNROLL for (int n = 0; n < VECTORS; n++)
        UNROLL for (int i = 0; i < SCALARS; i++)
          scores[n][token + i] = DEPTH > 1 ? dots[n][i] * late_factor : dots[n][i];
    }
  }

  // Turns the scores of vector n into weights, in cells.
  NOINLINE void soften(Floats* x, Floats& shrink, int n, const Args& args, const Tile& tile, int first_key,
                       Span tokens) {
    if constexpr (SOFTCAP) cap_scores(x + tokens.begin, tokens.end - tokens.begin, args.softcap);
    if constexpr (ADJUSTS_SCORES || MASKS_KEYS)
      for (int lane = 0; lane < min(LANES, tile.rows - n * LANES); lane++)
        adjust_row<LANES>(floats_of(x) + lane, args, tile, n * LANES + lane, first_key);
    const Ints begin = first_seen[n] - first_key, end = end_seen[n] - first_key;
    for (int token = tokens.begin; token < min(begin[LANES - 1], tokens.end); token++)
      x[token] = begin > token ? splat(-INF) : x[token];
    for (int token = max(end[0], tokens.begin); token < tokens.end; token++)
      x[token] = end > token ? x[token] : splat(-INF);

    Floats tops[4] = {largest[n], largest[n], largest[n], largest[n]};
    for (int token = tokens.begin; token < tokens.end; token += 4)
      UNROLL for (int i = 0; i < 4; i++) tops[i] = maximum(x[token + i], tops[i]);
    const Floats top = maximum(maximum(tops[0], tops[1]), maximum(tops[2], tops[3])), pivot = pivot_of(top);
    const float headroom = headroom_of(tile);
    Floats total = {};
    for (int token = tokens.begin; token < tokens.end; token += 2) {
      const Floats p[2] = {exp_below(x[token], pivot, headroom), exp_below(x[token + 1], pivot, headroom)};
      total += p[0] + p[1];
      UNROLL for (int i = 0; i < 2; i += DEPTH) x[(token + i) / DEPTH] = cells_of(p + i);
    }
    shrink = exp_below(largest[n], pivot);
    largest[n] = top, totals[n] = totals[n] * shrink + total;
  }

  template <int VECTORS>
  NOINLINE void add(int first, Span tokens) {
    NO_UNROLL for (int channel = 0; channel < round_up(V::WIDTH, SCALARS); channel += SCALARS) {
      Floats added[VECTORS][SCALARS] = {};
      multiply<1, sizeof v_cells[0] / 4>(added, scores, floats_of(v_cells[0]) + channel, tokens.begin / DEPTH,
                                         tokens.end / DEPTH);
      UNROLL for (int n = 0; n < VECTORS; n++)
        UNROLL for (int i = 0; i < SCALARS; i++)
          sums[first + n][channel + i] = sums[first + n][channel + i] * shrink[n] + added[n][i];
    }
  }

  INLINE bool is_any_kept(const Args& args, const Tile& tile, int first_row, int end_row, int first_key) const {
    for (int row = first_row; row < min(end_row, tile.rows); row++) {
      const Span seen = tokens_seen(args, tile, row, first_key);
      for (int token = seen.begin; token < seen.end; token++)
        if (is_kept(args, tile.request, tile.head(row), tile.query(row), first_key + token)) return true;
    }
    return false;
  }

  NOINLINE void attend(const Args& args, const Tile& tile, Result* results) {
    const int vectors = ceil_div(tile.rows, LANES);
    k.locate(args, tile, tile.origin), v.locate(args, tile, tile.origin);
    start(args, tile);
    for (int first_key = tile.origin; first_key < tile.keys.end; first_key += KEYS) {
      decode(args, tile, round_up(tokens_of(tile, first_key).end, SCALARS));
      const bool is_last = first_key + KEYS >= tile.keys.end;
      if (!is_last) k.locate(args, tile, first_key + KEYS), v.locate(args, tile, first_key + KEYS);

      for (int first = 0; first < vectors; first += PANEL) {
        const int count = min(PANEL, vectors - first), last = first + count - 1;
        const Span seen = {max(first_seen[first][0] - first_key, 0),
                           min(end_seen[last][LANES - 1] - first_key, KEYS)};
        if (seen.begin >= seen.end) continue;
        if (MASKS_KEYS && !is_any_kept(args, tile, first * LANES, (last + 1) * LANES, first_key)) continue;
        const Span tokens = {seen.begin / SCALARS * SCALARS, round_up(seen.end, SCALARS)};
        const bool prefetches = !is_last && last == vectors - 1;
        with_constant<PANEL>(count, [&](auto n) INLINE_LAMBDA { score<n.VALUE>(first, tokens, prefetches); });
        for (int n = 0; n < count; n++) soften(scores[n], shrink[n], first + n, args, tile, first_key, tokens);
        with_constant<PANEL>(count, [&](auto n) INLINE_LAMBDA { add<n.VALUE>(first, tokens); });
      }
    }
    for (int n = 0; n < vectors; n++) write(results + n * LANES, min(LANES, tile.rows - n * LANES), n, tile);
  }

  INLINE void write(Result* results, int count, int n, const Tile& tile) const {
    const Floats inverse = totals[n] == 0 ? Floats{} : 1 / totals[n];
    const Floats total = totals[n] * float(1u << headroom_of(tile));
    NO_UNROLL for (int c = 0; c < V_VECTORS; c++) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; i++) square[i] = sums[n][c * LANES + i] * inverse * v_sides.UNIT;
      transpose(square);
      UNROLL for (int lane = 0; lane < LANES; lane++)
        if (lane < count) results[lane].mean[c] = square[lane];
    }
    for (int lane = 0; lane < count; lane++)
      results[lane].largest = largest[n][lane], results[lane].total = total[lane];
  }
};

KERNEL int prefill(const Args& args, const Pool& pool, int threads) { return run_tasks<Prefill>(args, pool, threads); }

}  // namespace qgen
