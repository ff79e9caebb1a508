/*# Needs common/spans.h and cuda/ptx.h. #*/
// ---- A thread's fragment of a span (cuda/fragments.h)

constexpr int THREADS = ${block_threads};

template <class F> constexpr int CODE_BYTES = F::HEADER_BYTES + F::VECTOR * F::BITS / 8;  // A record is one vector.

// F::LANES neighbouring threads share a span. Each takes F::VECTORS vectors of F::VECTOR consecutive channels.
template <class F>
struct Fragment {
  RowSpan<F> span;
  int lane, channels;  // The span has no channels for a thread with nothing to do.

  // This thread's fragment of span number `at`, in a row of `width` channels.
  INLINE Fragment(const RowSpan<F>& row, int64 width, int64 at)
      : span(row + at), lane(threadIdx.x % F::LANES), channels(row.tokens == 0 ? 0 : span_channels<F>(width, at)) {}

  INLINE int first_channel(int v) const { return (v * F::LANES + lane) * F::VECTOR; }
  INLINE int count(int v) const { return clamp(channels - first_channel(v), 0, F::VECTOR); }
  INLINE char* values(int v) const { return span.values + int64(first_channel(v)) * F::VALUE_BYTES; }
  INLINE char* codes(int v) const { return span.codes + first_channel(v) / 8 * F::BITS; }
  INLINE int code_bytes(int v) const { return count(v) == F::VECTOR ? CODE_BYTES<F> : count(v) * F::BITS / 8; }
};

// This thread's fragment, where `block` and those before it take the spans of `first_span(row)` in their order.
template <class F, class FirstSpan>
INLINE Fragment<F> fragment_in_rows(uint32 block, int64 width, FirstSpan first_span) {
  int64 row = (uint64(block) * THREADS + threadIdx.x) / F::LANES;
  const int64 at = peel(row, uint64(width + F::WIDTH - 1) / F::WIDTH);
  return {first_span(row), width, at};
}
