//% include "common/prelude.h"
//% include "cuda/ptx.h"
//% include "cuda/convert.h"
//% include "common/merge.h"

// ---- Joining results over disjoint keys, a warp to a row (cuda/merge.cu)

constexpr int WARPS = ${warps};

KERNEL(WARPS * WARP_SIZE) merge(const Args args) {
  const int64 row = int64(blockIdx.x) * WARPS + threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  if (row >= args.rows) return;
  const MergedRow merged(args, row);
  if (lane == 0) store<float>(args.lse.at(row), merged.lse);
  for (int64 index = row * args.width + lane; index < (row + 1) * args.width; index += WARP_SIZE)
    store_float<OUT_TYPE>(args.out.at(index), merged.value(index));
}

}  // namespace qgen
