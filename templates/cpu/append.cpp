//% include "common/prelude.h"
//% include "common/cache.h"
//% include "cpu/pool.h"
//% include "cpu/encoder.h"
//% include "common/append.h"

// ---- Appending to a KVCache (cpu/append.cpp)

template <class C>
void quantize_tokens(const Task& task) {
  using F = typename C::F;
  const auto for_rows = [&](auto visit) {
    for (int head = task.first_head; head < task.first_head + task.heads; head++)
      for (int position = task.quantized.begin; position < task.quantized.end; position += F::TOKEN_UNIT)
        visit(head, position, task.first_span<C>(head, position));
  };
  if constexpr (F::TOKEN_UNIT == 1) {
    ChannelBlocks<F> blocks;
    for_rows([&](int, int, const RowSpan<F>& row) { blocks.add(row, C::WIDTH, 0, C::SPANS); });
    blocks.flush();
  } else {
    for_rows([&](int head, int position, const RowSpan<F>& row) {
      const char* rows[F::TOKEN_UNIT];
      for (int token = 0; token < F::TOKEN_UNIT; token++) rows[token] = task.row<C>(head, position + token);
      if constexpr (F::MEAN_BLOCK > 0) {
        encode_centred_block(row, C::ROW_BYTES, C::SCALE_ROW_BYTES, [&](int token) { return rows[token]; });
      } else {
        for (int at = 0; at < C::SPANS; at++)
          encode_token_blocks(row + at, span_channels<F>(C::WIDTH, at), C::ROW_BYTES,
                              [&](int token) { return rows[token] + at * F::WIDTH * F::VALUE_BYTES; });
      }
    });
  }
}

static void copy_to_residual(const Task& task, Positions kept) {
  for (int head = task.first_head; head < task.first_head + task.heads; head++) {
    for (int position = kept.begin; position < kept.end; position++) {
      __builtin_memcpy(task.residual_row<K>(head, position), task.new_row<K>(head, position), K::RESIDUAL_BYTES);
      __builtin_memcpy(task.residual_row<V>(head, position), task.new_row<V>(head, position), V::RESIDUAL_BYTES);
    }
  }
}

KERNEL int append(const Args& args, const Pool& pool, int threads) {
  int64 later_tokens = 0;  // A request's first token does not count, so that a decoding step wakes no thread.
  for (int request = 0; request < args.batch; request++) {
    const Step step = load_step(args, request);
    if (!step.fits) return BAD_INDICES;
    later_tokens += max(step.count - 1, 0);
  }
  threads = int(clamp<int64>(later_tokens * args.kv_heads * (K::WIDTH + V::WIDTH) / MIN_THREAD_VALUES, 1, threads));
  const int task_heads = threads > 1 ? 1 : max(args.kv_heads, 1);  // One token of one head would leave lanes idle.

  const Status status = parallel_for(pool, threads, count_tasks(args, task_heads), 0, false, [&](int64 index, void*) {
    const Task task(args, task_heads, int(index));
    quantize_tokens<K>(task);
    quantize_tokens<V>(task);
    if (!task.owns_residual) return;
    copy_to_residual(task, task.first_tokens());
    copy_to_residual(task, task.recent_tokens());
  });
  for (int request = 0; status == DONE && request < args.batch; request++) advance(args, request);
  return status;
}

}  // namespace qgen
