/*# Needs cpu/vector.h. #*/
//% include "common/rotation.h"
// ---- The Hadamard transform of a row (cpu/rotation.h)
//
// Operations come in the order that the format specifies, so exact builds get exact results.

// The factor that makes the transform orthonormal, with each channel's sign.
template <int WIDTH>
INLINE Floats signed_factors(int v) {
  struct Factors {
    float each[WIDTH] = {};
    constexpr Factors() {
      for (int at = 0; at < WIDTH; at++) each[at] = is_negated(at) ? -hadamard_factor(WIDTH) : hadamard_factor(WIDTH);
    }
  };
  static constexpr Factors FACTORS;
  return load<Floats>(FACTORS.each + v * LANES);
}

template <int DISTANCE = 1>
INLINE Floats hadamard_of_lanes(Floats x) {
  if constexpr (DISTANCE == LANES) {
    return x;
  } else {
    Floats sums = shuffle(x, x, [](int i) { return i ^ DISTANCE; });
    add_product(sums, x, by_lane<Floats>([](int i) { return i & DISTANCE ? -1.0f : 1.0f; }));
    return hadamard_of_lanes<2 * DISTANCE>(sums);
  }
}

template <int WIDTH, int DISTANCE = 1>
INLINE void hadamard_of_vectors(Floats* row) {
  if constexpr (DISTANCE < hadamard_size(WIDTH) / LANES) {
    UNROLL for (int pair = 0; pair < WIDTH / LANES / 2; pair++) {
      const int v = pair + (pair & -DISTANCE);
      const Floats a = row[v], b = row[v + DISTANCE];
      row[v] = a + b, row[v + DISTANCE] = a - b;
    }
    hadamard_of_vectors<WIDTH, 2 * DISTANCE>(row);
  }
}

template <int WIDTH>
INLINE void reflect_runs(Floats* row) {
  constexpr int RUNS = hadamard_runs(WIDTH), RUN = hadamard_size(WIDTH) / LANES;
  NO_UNROLL for (int v = 0; v < RUN; v++) {
    Floats total = row[v];
    UNROLL for (int run = 1; run < RUNS; run++) total += row[run * RUN + v];
    UNROLL for (int run = 0; run < RUNS; run++) row[run * RUN + v] -= total * (2.0f / RUNS);
  }
}

// Leaves in `row` the transform of the vectors scaled(v), which already have its factor.
template <int WIDTH, class Scaled>
INLINE void hadamard(Floats* row, Scaled scaled) {
  constexpr int RUN = hadamard_size(WIDTH) / LANES, PIECE = min(RUN, ACCUMULATORS);  // A piece stays in registers.
  NO_UNROLL for (int first = 0; first < WIDTH / LANES; first += PIECE) {
    Floats piece[PIECE];
    UNROLL for (int v = 0; v < PIECE; v++) piece[v] = hadamard_of_lanes(scaled(first + v));
    hadamard_of_vectors<PIECE * LANES>(piece);
    UNROLL for (int v = 0; v < PIECE; v++) row[first + v] = piece[v];
  }
  hadamard_of_vectors<WIDTH, PIECE>(row);
  if constexpr (hadamard_runs(WIDTH) > 1) reflect_runs<WIDTH>(row);
}

// Leaves in `row` the rotation of the vectors source(v).
template <int WIDTH, class Source>
INLINE void rotate(Floats* row, Source source) {
  hadamard<WIDTH>(row, [&](int v) INLINE_LAMBDA { return source(v) * signed_factors<WIDTH>(v); });
}

template <int WIDTH>
NOINLINE void rotate(Floats* row) {
  rotate<WIDTH>(row, [=](int v) INLINE_LAMBDA { return row[v]; });
}

template <int WIDTH>
NOINLINE void rotate_back(Floats* row) {
  constexpr float FACTOR = hadamard_factor(WIDTH);
  hadamard<WIDTH>(row, [=](int v) INLINE_LAMBDA { return row[v] * FACTOR; });
  UNROLL for (int v = 0; v < WIDTH / LANES; v++)
    row[v] = Floats(Uints(row[v]) ^ (Uints(signed_factors<WIDTH>(v)) & 1u << 31));
}
