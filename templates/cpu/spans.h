/*# Needs common/spans.h, cpu/vector.h, cpu/pool.h and cpu/exact.h. #*/
// ---- Walking over spans, sixteen channels at a time (cpu/spans.h)

#define FLATTEN __attribute__((flatten))

constexpr int PIECE = 16, VECTORS = PIECE / LANES;  // sixteen codes of any size fill whole bytes, and lie in one block
constexpr int TASK_VALUES = 1 << 16;
constexpr int PREFETCH_BYTES = 8192;  // past a whole group of blocks, whose first pass does little but wait for them

using Bytes = Vec<uint8, 16>;

// Calls visit(channel, count) for each piece of a span. In the loop that matters, `count` is a constant.
template <class Visit>
INLINE void for_pieces(int channels, Visit visit) {
  if constexpr (!RAGGED) channels = F::WIDTH;
  int channel = 0;
  for (; channel + PIECE <= channels; channel += PIECE) visit(channel, PIECE);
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

  // `count` of the bytes of `data`.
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

// Shares the spans out among tasks, each of which calls work(first, end, output).
template <class Work>
inline Status for_tasks(const Args& args, const Pool& pool, int threads, Work work) {
  constexpr int64 SPANS = round_up(ceil_div(TASK_VALUES / ROW_TOKENS, F::WIDTH), ROW_TOKENS > 1 ? 1 : LANES);
  const int64 spans = args.rows * ceil_div<int64>(args.width, F::WIDTH);
  const Output output{args.width >= ${streamed_row}};
  return parallel_for(pool, threads, ceil_div(spans, SPANS), 0, false, [&](int64 task, void*) {
    work(task * SPANS, min(spans, (task + 1) * SPANS), output);
    output.finish();
  });
}

// Calls visit(span, channels) for those spans from `first` up to `end` that have a place to go.
template <class Visit>
INLINE void for_spans(const Args& args, int64 first, int64 end, Visit visit) {
  const int64 width = args.width, per_row = ceil_div<int64>(width, F::WIDTH);
  int64 row = first;
  for (int64 at = peel(row, per_row), left = end - first; left > 0; at = 0, row++) {
    const int64 stop = min(per_row, at + left);
    left -= stop - at;
    Span span = first_span(args, row);
    if (span.tokens == 0) continue;
    for (span = span + at; at < stop; at++, span = span + 1)
      visit(span, RAGGED ? int(min<int64>(F::WIDTH, width - at * F::WIDTH)) : F::WIDTH);
  }
}
