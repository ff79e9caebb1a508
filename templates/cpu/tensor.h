/*# Needs common/tensor.h, cpu/pool.h and cpu/spans.h. #*/
// ---- Sharing a tensor's spans between threads (cpu/tensor.h)

// Divides the spans between tasks, each of which calls work(first, end, output).
template <class F, class Work>
inline Status for_tasks(const Args& args, const Pool& pool, int threads, Work work) {
  // Tasks are small enough for a thread that wakes late, and yet have several tiles of tokens to prefetch across.
  constexpr int64 MAX_TASK_VALUES = 1 << (F::ROW_TOKENS > 1 ? 19 : 16);
  const int64 values = args.rows * F::ROW_TOKENS * args.width;
  const int64 spans = args.rows * ceil_div<int64>(args.width, F::WIDTH);
  threads = int(clamp<int64>(values / MIN_THREAD_VALUES, 1, threads));
  const int task_values = int(clamp(values / (2 * threads), MIN_THREAD_VALUES / 2, MAX_TASK_VALUES));
  const int64 task_spans = round_up(ceil_div(task_values / F::ROW_TOKENS, F::WIDTH), F::ROW_TOKENS > 1 ? 1 : LANES);
  const Output output{args.width >= ${streamed_row}};
  return parallel_for(pool, threads, ceil_div(spans, task_spans), 0, false, [&](int64 task, void*) {
    work(task * task_spans, min(spans, (task + 1) * task_spans), output);
    output.finish();
  });
}

// Calls visit(row, first, end) with each row's share of the spans from `first` up to `end`.
template <class F, class Visit>
INLINE void for_rows(const Args& args, int64 first, int64 end, Visit visit) {
  const int64 per_row = ceil_div<int64>(args.width, F::WIDTH);
  int64 row = first;
  for (int64 at = peel(row, per_row), left = end - first; left > 0; at = 0, row++) {
    const int64 stop = min(per_row, at + left);
    left -= stop - at;
    visit(first_span<F>(args, row), at, stop);
  }
}

// Calls visit(span, channels) for each of those spans.
template <class F, class Visit>
INLINE void for_spans(const Args& args, int64 first, int64 end, Visit visit) {
  const int64 width = args.width;
  for_rows<F>(args, first, end, [&](const RowSpan<F>& row, int64 at, int64 stop) INLINE_LAMBDA {
    for (RowSpan<F> span = row + at; at < stop; at++, span = span + 1) visit(span, span_channels<F>(width, at));
  });
}
