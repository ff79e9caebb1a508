/*# Needs common/prelude.h. #*/
//% from "common/layout.h" import elements
${elements()}
// ---- Rows of values and their packed parts (common/spans.h)
//
// A config `F` describes one span of a row: a block, or just some channels where blocks do not run along the row.

template <class F> constexpr bool HAS_SCALE_ARRAY = F::HAS_SCALE && F::RECORD_BYTES == 0;

// Where a span begins in each array, and with it the rest of its row.
template <class F>
struct RowSpan {
  char *values, *codes, *scales, *biases;
  int tokens;  // This many of F::ROW_TOKENS exist and have a place to go.
  float tensor_scale;

  INLINE RowSpan operator+(int64 spans) const {
    const int64 scale_bytes = HAS_SCALE_ARRAY<F> ? spans * (F::SCALES_PER_ROW * F::SCALE_BYTES) : 0;
    return {values + spans * F::WIDTH * F::VALUE_BYTES, codes + spans * F::ROW_BYTES, scales + scale_bytes,
            F::BIAS_ROW_BYTES > 0 ? biases + scale_bytes : nullptr, tokens, tensor_scale};
  }
};

// The channels of span number `at` in a row of `width`.
template <class F>
INLINE int span_channels(int64 width, int64 at) {
  return F::RAGGED ? int(min<int64>(F::WIDTH, width - at * F::WIDTH)) : F::WIDTH;
}

// Returns index % size, and leaves index / size. Most arrays fold into few axes, and then need no division.
INLINE int64 peel(int64& index, int64 size) {
  const int64 whole = index;
  index = whole < size ? 0 : size == 1 ? whole : uint64(whole) / uint64(size);
  return whole - index * size;
}
