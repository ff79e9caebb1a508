/*# Needs common/attention.h and cpu/math.h. #*/
// ---- The online softmax (cpu/softmax.h)

// Subtracting a row_max of -inf would turn the row's hidden scores into NaN.
INLINE Floats finite_max(Floats row_max) { return maximum(splat(-0x1.fffffep127f), row_max); }

// exp(score - row_max) / 2^headroom, for a row_max that finite_max gave.
INLINE Floats softmax_term(Floats score, Floats row_max, float headroom = 0) {
  return exp2((score - row_max) * LOG2_E - headroom);
}

// What a row's sums must be multiplied by when its row_max rises.
INLINE float rescale_factor(float before, float after) {
  return softmax_term(splat(before), finite_max(splat(after)))[0];
}

// Weights are divided by 2^this, so that a sum of values fits float32 whenever the values do.
INLINE int headroom_of(const RowTile& tile) { return 32 - __builtin_clz((tile.keys.end - tile.keys.begin) | 1); }

// The state of one row whose lanes are tokens.
struct OnlineSoftmax {
  Floats sums, lost;  // Kahan's summation keeps the small terms that follow a large one.
  float row_max;

  INLINE void start() { sums = lost = Floats{}, row_max = -INF; }
  INLINE float row_sum() const { return sum_of_lanes(sums)[0]; }

  // Turns scores into weights in place, and returns the factor that rescales what earlier weights gave.
  INLINE float update(Floats* scores, int vectors, float headroom) {
    Floats maxima = splat(row_max);
    for (int v = 0; v < vectors; v++) maxima = maximum(scores[v], maxima);
    const float before = row_max;
    row_max = max_of_lanes(maxima)[0];
    const float rescale = row_max == before ? 1 : rescale_factor(before, row_max);
    const Floats finite = finite_max(splat(row_max));
    Floats added = {};
    for (int v = 0; v < vectors; v++) added += scores[v] = softmax_term(scores[v], finite, headroom);
    const Floats earlier = sums * rescale, term = lost * rescale + added;
    sums = earlier + term, lost = term - (sums - earlier);
    return rescale;
  }
};

// A finished row, once its sink has joined it.
struct Denominator {
  float row_max, row_sum;

  INLINE Denominator(const Args& args, int head, float max_of_keys, float sum_of_keys)
      : row_max(max_of_keys), row_sum(sum_of_keys) {
    if (!args.sinks.data) return;
    const float sink = sink_of(args, head);
    row_max = max(max_of_keys, sink);
    row_sum = sum_of_keys * rescale_factor(max_of_keys, row_max) + rescale_factor(sink, row_max);
  }

  INLINE float inverse() const { return row_sum == 0 ? 0 : 1 / row_sum; }
};
