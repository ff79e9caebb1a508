/*# Needs common/spans.h, cpu/vector.h and cpu/exact.h. #*/
// ---- Walking over spans, sixteen channels at a time (cpu/spans.h)

#define FLATTEN __attribute__((flatten))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(times) PRAGMA(GCC unroll times)

// Sixteen codes of any size fill whole bytes, and lie in one block.
constexpr int FRAGMENT = 16, VECTORS = FRAGMENT / LANES;
// This reaches past a whole group of blocks, whose first pass would otherwise do little but wait for them.
constexpr int PREFETCH_BYTES = 8192;
// A thread must have some microseconds of work to repay waking it.
constexpr int64 MIN_THREAD_VALUES = 1 << 14;

using Bytes = Vec<uint8, 16>;

// Calls visit(channel, count) for each fragment of a span. In the loop that matters, `count` is a constant. That loop
// takes up to STRIDE fragments in a turn.
template <class F, int STRIDE = 1, class Visit>
INLINE void for_fragments(int channels, Visit visit) {
  if constexpr (!F::RAGGED) channels = F::WIDTH;
  int channel = 0;
  if constexpr (!F::RAGGED && F::WIDTH <= 64) {
    UNROLL for (; channel + FRAGMENT <= F::WIDTH; channel += FRAGMENT) visit(channel, FRAGMENT);
  } else {
    if constexpr (STRIDE > 1 && F::WIDTH >= STRIDE * FRAGMENT)
      NO_UNROLL for (; channel + STRIDE * FRAGMENT <= channels; channel += STRIDE * FRAGMENT)
        UNROLL for (int at = 0; at < STRIDE; at++) visit(channel + at * FRAGMENT, FRAGMENT);
    for (; channel + FRAGMENT <= channels; channel += FRAGMENT) visit(channel, FRAGMENT);
  }
  if (channel < channels) visit(channel, channels - channel);
}

// The SIZE bytes at an address. If only the first `count` exist, it is a copy of those, with zeros after them.
template <int SIZE>
struct Padded {
  char copy[SIZE];

  INLINE const char* operator()(const char* address, int count) {
    if (count >= SIZE) return address;
    __builtin_memset(copy, 0, SIZE);
    __builtin_memcpy(copy, address, count);
    return copy;
  }
};

// Whether a large output goes straight to memory, which saves reading each line before it is overwritten.
struct Output {
  bool streams;

  // Writes the first `count` bytes of `data`.
  template <class Data>
  INLINE void write(char* address, const Data& data, int count) const {
//% if target.arch != "neon"
    if (sizeof data % 16 == 0 && count == sizeof data && streams && uint64(address) % 16 == 0) {
      UNROLL for (unsigned at = 0; at < sizeof data; at += 16)
        asm("vmovntdq %1, %0" : "=m"(*reinterpret_cast<Memory<16>*>(address + at))
                              : VREG(load<Bytes>(reinterpret_cast<const char*>(&data) + at)));
      return;
    }
//% endif
    __builtin_memcpy(address, &data, count);
  }

  INLINE void finish() const {
//% if target.arch != "neon"
    if (streams) asm volatile("sfence" ::: "memory");
//% endif
  }
};

// The address of a span's first scale or bias.
template <bool IS_BIAS, class F>
INLINE char* scale_address(const RowSpan<F>& span) {
  return (F::RECORD_BYTES ? span.codes : IS_BIAS ? span.biases : span.scales) + scale_byte<F, IS_BIAS>(0);
}
