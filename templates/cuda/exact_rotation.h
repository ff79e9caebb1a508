/*# Needs common/exact.h and cuda/fragments.h. #*/
//% include "common/rotation.h"
//% include "common/rotated_values.h"
// ---- The Hadamard transform of a row, bit for bit (cuda/exact_rotation.h)
//
// A Row is a thread's fragment: F::VECTORS structs, each with F::VECTOR values in `x`. Whole warps call these.

INLINE Real negated_if(bool condition, Real x) { return from_bits(bits_of(x) ^ (condition ? exact::SIGN : 0)); }

INLINE void butterfly(Real& a, Real& b) {
  const Real sum = a + b;
  b = a - b, a = sum;
}

template <class F, class Row>
INLINE void flip_signs(const Fragment<F>& fragment, Row& row) {
  static_assert(F::VECTOR == 16, "only bit 3 of a channel pairs with a bit of its vector's number");
  UNROLL for (int v = 0; v < F::VECTORS; ++v)
    UNROLL for (int i = 0; i < F::VECTOR; ++i)
      row[v].x[i] = negated_if(is_negated(fragment.first_channel(v) + (i & 8)) != is_negated(i), row[v].x[i]);
}

// Partners lie first within a vector, then in other lanes, and last in the thread's other vectors.
template <class F, class Row>
INLINE void hadamard(const Fragment<F>& fragment, Row& row) {
  constexpr int RUN = hadamard_size(F::WIDTH) / F::VECTOR;
  constexpr float FACTOR = hadamard_factor(F::WIDTH);
  UNROLL for (int v = 0; v < F::VECTORS; ++v) {
    Real* const x = row[v].x;
    UNROLL for (int i = 0; i < F::VECTOR; ++i) x[i] = bounded(x[i]) * real(FACTOR);
    UNROLL for (int distance = 1; distance < F::VECTOR; distance *= 2)
      UNROLL for (int i = 0; i < F::VECTOR; ++i)
        if (!(i & distance)) butterfly(x[i], x[i | distance]);
    UNROLL for (int bit = 1; bit < min(RUN, F::LANES); bit *= 2)
      UNROLL for (int i = 0; i < F::VECTOR; ++i)
        x[i] = real(__shfl_xor_sync(ALL_LANES, x[i].value, bit)) + negated_if(fragment.lane & bit, x[i]);
  }
  if constexpr (RUN > F::LANES) {
    static_assert(RUN == 2 * F::LANES && F::VECTORS == 2, "only the widest row outgrows a warp");
    UNROLL for (int i = 0; i < F::VECTOR; ++i) butterfly(row[0].x[i], row[1].x[i]);
  }
}

template <class F, class Row>
INLINE void rotate(const Fragment<F>& fragment, Row& row) {
  flip_signs(fragment, row), hadamard(fragment, row);
}

template <class F, class Row>
INLINE void rotate_back(const Fragment<F>& fragment, Row& row) {
  hadamard(fragment, row), flip_signs(fragment, row);
}
