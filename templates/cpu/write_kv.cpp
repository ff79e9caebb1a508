//% include "common/prelude.h"
//% include "cpu/pool.h"
//% include "cpu/encoder.h"
//% include "common/write_kv.h"

// ---- Quantizing K and V into pages (cpu/write_kv.cpp)

template <class F>
void write_rows(const Args& args, const Destination& to, int64 first, int64 end) {
  const int64 width = to.width, spans = ceil_div<int64>(width, F::WIDTH);
  ChannelBlocks<F> blocks;
  for (int64 row = first; row < end; row++) {
    const RowSpan<F> span = first_span<F>(args, to, row);
    if (span.tokens > 0) blocks.add(span, width, 0, spans);
  }
  blocks.flush();
}

KERNEL int write_kv(const Args& args, const Pool& pool, int threads) {
  for (int64 token = 0; token < args.tokens; token++)
    if (slot_of(args, token) >= args.pool_slots) return BAD_INDICES;

  const int64 rows = args.tokens * args.heads, width = args.k_width + args.v_width;
  const int64 task_rows = ceil_div(MIN_THREAD_VALUES, width);
  threads = int(clamp<int64>(rows / task_rows, 1, threads));
  return parallel_for(pool, threads, ceil_div(rows, task_rows), 0, false, [&](int64 task, void*) {
    const int64 first = task * task_rows, end = min(rows, first + task_rows);
    write_rows<K>(args, k_destination(args), first, end);
    write_rows<V>(args, v_destination(args), first, end);
  });
}

}  // namespace qgen
