/*# Needs common/keys.h and cpu/math.h. #*/
// ---- From dot products to scores (cpu/scores.h)

constexpr int Q_VECTORS = ceil_div(Spec::HEAD_DIM, LANES);

// A row of q times `factor`, with zeros past its end.
INLINE void load_q(Floats* q, const Args& args, const RowTile& tile, int row, float factor) {
  const char* address = tile.q_row(args, row);
  for_steps<Spec::HEAD_DIM>([&](int channel, auto count) INLINE_LAMBDA {
    q[channel / LANES] = load_floats<Spec::Q_TYPE, count.VALUE>(address + channel * size_of(Spec::Q_TYPE)) * factor;
  });
}

// Most caps are far above every score, and then a short polynomial is as good as tanh.
inline void cap_scores(Floats* scores, int count, float cap) {
  const float inverse = 1 / cap;
  Ints magnitudes = {};
  for (int i = 0; i < count; i++) magnitudes = maximum(magnitudes, magnitude(scores[i]));
  if (Floats(max_of_lanes(magnitudes))[0] * inverse < 0.25f) {
    for (int i = 0; i < count; i++) {
      const Floats x = scores[i] * inverse, square = x * x;
      scores[i] *= 1 + square * (-0.33333259f + square * (0.13325396f + square * -0.05158517f));
    }
  } else {
    for (int i = 0; i < count; i++) scores[i] = tanh(scores[i] * inverse) * cap;
  }
}

// The tokens of a key tile that keys_seen gives to a row.
template <class C>
INLINE Span tokens_seen(const KeyTile<C>& keys, int row) {
  const Span seen = keys_seen(keys.args, keys.tile.request, keys.tile.query(row)), present = keys.present();
  return {clamp(seen.begin - keys.first_key, present.begin, present.end),
          clamp(seen.end - keys.first_key, present.begin, present.end)};
}

// Applies biases, masks and the user's functions to one row, whose scores lie STRIDE floats apart.
template <int STRIDE, class C>
inline void adjust_row(float* __restrict scores, const KeyTile<C>& keys, int row) {
  const Request& request = keys.tile.request;
  const int head = keys.tile.head(row), query = keys.tile.query(row);
  const Span seen = tokens_seen(keys, row);
  for (int token = seen.begin; token < seen.end; token++) {
    const int key = keys.first_key + token;
    const float score = adjust_score(keys.args, request, head, query, key, scores[token * STRIDE]);
    scores[token * STRIDE] = is_kept(keys.args, request, head, query, key) ? score : -INF;
  }
}

// Does all that follows the scale, for a row whose lanes are tokens. Hidden ones become -inf.
template <class C>
INLINE void finish_scores(Floats* scores, int vectors, const KeyTile<C>& keys, int row) {
  if constexpr (Spec::SOFTCAP) cap_scores(scores, vectors, keys.args.softcap);
  if (!keys.needs_mask(vectors * LANES)) return;
  if constexpr (Spec::ADJUSTS_SCORES || Spec::MASKS_KEYS) adjust_row<1>(floats_of(scores), keys, row);
  const Span seen = tokens_seen(keys, row);
  if (seen.end - seen.begin == vectors * LANES) return;
  for (int v = 0; v < vectors; v++) {
    const Ints token = lane_index() + v * LANES;
    scores[v] = token >= seen.begin && token < seen.end ? scores[v] : splat(-INF);
  }
}

// The scores of one row, with tokens for lanes.
template <class C> using Scores = Floats[C::KEYS / LANES];

// How many of those vectors a key tile needs. They go in twos.
template <class C>
INLINE int score_vectors(const KeyTile<C>& keys) { return round_up(keys.present().end, 2 * LANES) / LANES; }
