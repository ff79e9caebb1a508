/*# Needs cpu/softmax.h and cpu/tokens.h. #*/
// ---- From dot products to scores (cpu/scores.h)

constexpr int Q_VECTORS = ceil_div(K::WIDTH, LANES);

// A row of q times `factor`, with zeros past its end.
INLINE void load_q(Floats* q, const Args& args, const Tile& tile, int row, float factor) {
  const char* address = tile.q_row(args, row);
  for_steps<K::WIDTH>([&](int channel, auto count) INLINE_LAMBDA {
    q[channel / LANES] = load_floats<Q_TYPE, count.VALUE>(address + channel * size_of(Q_TYPE)) * factor;
  });
}

// Most caps are far above every score, and then a short polynomial is as good as tanh.
inline void cap_scores(Floats* scores, int count, float cap) {
  const float inverse = 1 / cap;
  Ints largest = {};
  for (int i = 0; i < count; i++) largest = maximum(largest, magnitude(scores[i]));
  if (Floats(max_of_lanes(largest))[0] * inverse < 0.25f) {
    for (int i = 0; i < count; i++) {
      const Floats x = scores[i] * inverse, square = x * x;
      scores[i] *= 1 + square * (-0.33333259f + square * (0.13325396f + square * -0.05158517f));
    }
  } else {
    for (int i = 0; i < count; i++) scores[i] = tanh(scores[i] * inverse) * cap;
  }
}

// The tokens of a run that keys_seen gives to a row.
INLINE Span tokens_seen(const Args& args, const Tile& tile, int row, int first_key) {
  const Span seen = keys_seen(args, tile.request, tile.query(row)), present = tokens_of(tile, first_key);
  return {clamp(seen.begin - first_key, present.begin, present.end),
          clamp(seen.end - first_key, present.begin, present.end)};
}

// Biases, masks and the user's functions, for one row whose scores lie STRIDE floats apart.
template <int STRIDE>
inline void adjust_row(float* __restrict scores, const Args& args, const Tile& tile, int row, int first_key) {
  const int head = tile.head(row), query = tile.query(row);
  const Span seen = tokens_seen(args, tile, row, first_key);
  for (int token = seen.begin; token < seen.end; token++) {
    const float score = adjust_score(args, tile.request, head, query, first_key + token, scores[token * STRIDE]);
    scores[token * STRIDE] = is_kept(args, tile.request, head, query, first_key + token) ? score : -INF;
  }
}

// Everything after the scale, for a row whose lanes are tokens. Hidden ones become -inf.
INLINE void finish_scores(Floats* scores, int vectors, const Args& args, const Tile& tile, int row, int first_key) {
  if constexpr (SOFTCAP) cap_scores(scores, vectors, args.softcap);
  if constexpr (ADJUSTS_SCORES || MASKS_KEYS) adjust_row<1>(floats_of(scores), args, tile, row, first_key);
  if (tile.seen_by_all.begin <= first_key && first_key + vectors * LANES <= tile.seen_by_all.end) return;
  const Span seen = tokens_seen(args, tile, row, first_key);
  for (int v = 0; v < vectors; v++) {
    const Ints token = lane_index() + v * LANES;
    scores[v] = token >= seen.begin && token < seen.end ? scores[v] : splat(-INF);
  }
}

// The softmax so far of a row whose lanes are tokens.
struct RunningSoftmax {
  Floats totals;
  float largest;

  INLINE void start() { totals = Floats{}, largest = -INF; }
  INLINE float total() const { return sum_of_lanes(totals)[0]; }

  // Writes each score's exp_below to `weights`, and returns the factor by which earlier ones shrink.
  INLINE float absorb(const Floats* scores, Floats* weights, int vectors, float headroom) {
    Floats top = splat(largest);
    for (int v = 0; v < vectors; v++) top = maximum(scores[v], top);
    const float before = largest;
    largest = max_of_lanes(top)[0];
    const float shrink = largest == before ? 1 : shrinkage(before, largest);
    const Floats pivot = pivot_of(splat(largest));
    Floats sum = {};
    for (int v = 0; v < vectors; v++) sum += weights[v] = exp_below(scores[v], pivot, headroom);
    totals = totals * shrink + sum;
    return shrink;
  }
};

// Weights are divided by 2^this, so that a sum of values fits float32 whenever the values do.
INLINE int headroom_of(const Tile& tile) { return 32 - __builtin_clz((tile.keys.end - tile.keys.begin) | 1); }

// A whole row's softmax, once its sink has joined.
struct Denominator {
  float largest, total;

  INLINE Denominator(const Args& args, int head, float largest_score, float total_of_keys)
      : largest(largest_score), total(total_of_keys) {
    if (!args.sinks.data) return;
    const float sink = sink_of(args, head);
    largest = max(largest_score, sink);
    total = total_of_keys * shrinkage(largest_score, largest) + shrinkage(sink, largest);
  }

  INLINE float inverse() const { return total == 0 ? 0 : 1 / total; }
};
