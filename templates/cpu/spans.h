/*# Needs common/spans.h, cpu/vector.h, cpu/pool.h and cpu/exact.h. #*/
// ---- Walking over spans, sixteen channels at a time (cpu/spans.h)

#define FLATTEN __attribute__((flatten))

// Sixteen codes of any size fill whole bytes, and lie in one block.
constexpr int FRAGMENT = 16, VECTORS = FRAGMENT / LANES;
// This reaches past a whole group of blocks, whose first pass would otherwise do little but wait for them.
constexpr int PREFETCH_BYTES = 8192;

using Bytes = Vec<uint8, 16>;

// Calls visit(channel, count) for each fragment of a span. In the loop that matters, `count` is a constant.
template <class Visit>
INLINE void for_fragments(int channels, Visit visit) {
  if constexpr (!RAGGED) channels = F::WIDTH;
  int channel = 0;
  if constexpr (!RAGGED && F::WIDTH <= 64) {
    UNROLL for (; channel + FRAGMENT <= F::WIDTH; channel += FRAGMENT) visit(channel, FRAGMENT);
  } else {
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

// Divides the spans between tasks, each of which calls work(first, end, output).
template <class Work>
inline Status for_tasks(const Args& args, const Pool& pool, int threads, Work work) {
  // A thread must have some microseconds of work to repay waking it. Tasks are small enough for one that wakes late.
  constexpr int64 MIN_THREAD_VALUES = 1 << 14, MAX_TASK_VALUES = 1 << 16;
  const int64 values = args.rows * ROW_TOKENS * args.width, spans = args.rows * ceil_div<int64>(args.width, F::WIDTH);
  threads = int(clamp<int64>(values / MIN_THREAD_VALUES, 1, threads));
  const int task_values = int(clamp(values / (2 * threads), MIN_THREAD_VALUES / 2, MAX_TASK_VALUES));
  const int64 task_spans = round_up(ceil_div(task_values / ROW_TOKENS, F::WIDTH), ROW_TOKENS > 1 ? 1 : LANES);
  const Output output{args.width >= ${streamed_row}};
  return parallel_for(pool, threads, ceil_div(spans, task_spans), 0, false, [&](int64 task, void*) {
    work(task * task_spans, min(spans, (task + 1) * task_spans), output);
    output.finish();
  });
}

// The address of a span's first scale or bias.
template <bool IS_BIAS>
INLINE char* scale_address(const Span& span) {
  return (F::RECORD_BYTES ? span.codes : IS_BIAS ? span.biases : span.scales) + scale_byte<F, IS_BIAS>(0);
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
