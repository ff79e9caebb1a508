/*# Needs cpu/adjuster.h and cpu/math.h. #*/
// ---- From dot products to scores (cpu/scores.h)

constexpr int Q_VECTORS = ceil_div(Spec::HEAD_DIM, LANES);

// A row of q times `factor`, with zeros past its end.
INLINE void load_q(Floats* q, const Args& args, const RowTile& tile, int row, float factor) {
  const char* address = tile.q_row(args, row);
  for_steps<Spec::HEAD_DIM>([&](int channel, auto count) INLINE_LAMBDA {
    q[channel / LANES] = load_floats<Spec::Q_TYPE, count.VALUE>(address + channel * size_of(Spec::Q_TYPE)) * factor;
  });
}

// Most caps are far above every score.
inline void cap_scores(Floats* scores, int count, float cap) {
  const float inverse = 1 / cap;
  Ints magnitudes = {};
  for (int i = 0; i < count; i++) magnitudes = maximum(magnitudes, magnitude(scores[i]));
  if (Floats(max_of_lanes(magnitudes))[0] * inverse < SMALL_TANH) {
    for (int i = 0; i < count; i++) scores[i] *= tanh_over_x(scores[i] * inverse);
  } else {
    for (int i = 0; i < count; i++) scores[i] = tanh(scores[i] * inverse) * cap;
  }
}

// Does all that follows the scale, for a row whose lanes are tokens. Hidden ones become -inf.
template <class C, class Tile>
INLINE void finish_scores(Floats* scores, const Args& args, const RowTile& tile, const Tile& keys, int row,
                          Adjuster<C, Along::TOKENS>& adjuster) {
  const int vectors = keys.vectors(), tokens = vectors * LANES;
//% if spec.softcap
  if constexpr (Spec::SOFTCAP) cap_scores(scores, vectors, args.softcap);
//% endif
  adjuster.adjust(scores, args, tile, keys, row, {0, tokens});
  if constexpr (IS_SPARSE) {
    keys.hide_by_tokens(scores, row);
  } else {
    const int first = keys.first_key;
    if (keys.count == tokens && tile.seen_by_all.begin <= first && first + tokens <= tile.seen_by_all.end) return;
    const Span seen = keys_seen(args, tile.request, tile.query(row));
    const int begin = max(seen.begin - first, keys.present.begin), end = min(seen.end - first, keys.present.end);
    for (int v = 0; v < vectors; v++) {
      const Ints token = lane_index() + v * LANES;
      scores[v] = token >= begin && token < end ? scores[v] : splat(-INF);
    }
  }
}

// The scores of one row, with tokens for lanes.
template <class C> using Scores = Floats[C::KEYS / LANES];
