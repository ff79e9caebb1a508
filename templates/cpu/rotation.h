/*# Needs cpu/vector.h. #*/
//% include "common/rotation.h"
// ---- The Hadamard transform of a row (cpu/rotation.h)
//
// Operations come in the order that the format specifies, so exact builds get exact results.

template <int WIDTH>
INLINE void flip_signs(Floats* row) {
  struct Signs {
    uint32 bits[WIDTH] = {};
    constexpr Signs() {
      for (int channel = 0; channel < WIDTH; channel++) bits[channel] = uint32(is_negated(channel)) << 31;
    }
  };
  static constexpr Signs SIGNS;
  UNROLL for (int v = 0; v < WIDTH / LANES; v++) row[v] = Floats(Uints(row[v]) ^ load<Uints>(SIGNS.bits + v * LANES));
}

template <int DISTANCE = 1>
INLINE Floats hadamard_of_lanes(Floats x) {
  if constexpr (DISTANCE == LANES) {
    return x;
  } else {
    const Uints signs = by_lane<Uints>([](int i) { return i & DISTANCE ? 1u << 31 : 0; });
    const Floats partners = shuffle(x, x, [](int i) { return i ^ DISTANCE; });
    return hadamard_of_lanes<2 * DISTANCE>(partners + Floats(Uints(x) ^ signs));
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
  for (int v = 0; v < RUN; v++) {
    Floats total = row[v];
    for (int run = 1; run < RUNS; run++) total += row[run * RUN + v];
    for (int run = 0; run < RUNS; run++) row[run * RUN + v] -= total * (2.0f / RUNS);
  }
}

template <int WIDTH>
INLINE void hadamard(Floats* row) {
  constexpr float FACTOR = hadamard_factor(WIDTH);
  UNROLL for (int v = 0; v < WIDTH / LANES; v++) row[v] = hadamard_of_lanes(row[v] * FACTOR);
  hadamard_of_vectors<WIDTH>(row);
  if constexpr (hadamard_runs(WIDTH) > 1) reflect_runs<WIDTH>(row);
}

template <int WIDTH> NOINLINE void rotate(Floats* row) { flip_signs<WIDTH>(row), hadamard<WIDTH>(row); }
template <int WIDTH> NOINLINE void rotate_back(Floats* row) { hadamard<WIDTH>(row), flip_signs<WIDTH>(row); }
