//% include "common/prelude.h"
//% include "cpu/vector.h"
//% include "cpu/pool.h"
//% include "common/merge.h"

// ---- Joining results over disjoint keys (cpu/merge.cpp)

INLINE Floats load_any(const char* address, Type type) {
  if (type == Type::FLOAT32) return load_floats<Type::FLOAT32>(address);
  return type == Type::FLOAT16 ? load_floats<Type::FLOAT16>(address) : load_floats<Type::BFLOAT16>(address);
}

INLINE void merge_row(const Args& args, int64 row) {
  const MergedRow merged(args, row);
  store<float>(args.lse.at(row), merged.lse);
  int64 index = row * args.width;
  for (; index + LANES <= (row + 1) * args.width; index += LANES) {
    Floats sum = {};
    for (int i = 0; i < args.parts; i++)
      if (merged.weights[i] != 0) sum += merged.weights[i] * load_any(merged.outs[i]->at(index), merged.outs[i]->type);
    store_floats<OUT_TYPE>(args.out.at(index), sum);
  }
  for (; index < (row + 1) * args.width; index++)
    store_floats<OUT_TYPE, 1>(args.out.at(index), splat(merged.value(index)));
}

KERNEL int merge(const Args& args, const Pool& pool, int threads) {
  constexpr int64 TASK_ROWS = 512;
  return parallel_for(pool, threads, ceil_div(args.rows, TASK_ROWS), 0, false, [&](int64 task, void*) {
    for (int64 row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args.rows); row++) merge_row(args, row);
  });
}

}  // namespace qgen
