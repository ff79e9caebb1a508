//% include "cuda/attention.h"
//% include "cuda/splits.h"
//% include "cuda/" ~ scheduler ~ "_scheduler.h"
//% include "cuda/prefill.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, readers, tiling
// ---- The schedule, and the kernel (cuda/prefill.cu)

struct Config : ${"PageSource" if cache else "Source"} {
${tiling(schedule, 16)}  static constexpr int ALIGN = 1;
  static constexpr int V_PARTS = ${v_parts};  // This many warps have the same rows, and divide V's channels.
  static constexpr bool COPIES_K = ${copied[0][0]}, COPIES_V = ${copied[0][1]}, WRITES_PAIRS = ${writes_pairs};
${readers(widths[0])}};
//% if cache
${""}
template <>
struct Unquantized<Config> : RowSource<Config> {
  static constexpr bool COPIES_K = ${copied[1][0]}, COPIES_V = ${copied[1][1]};
${readers(widths[1])}};
//% endif
static_assert(SCHEDULER_BYTES + sizeof(PrefillShared<Config>) == ${shared_bytes}, "Python sizes the launch");

KERNEL(Config::THREADS, 1) prefill(const Args args) {
  for_splits<Config>(args, [&](const Split& split) { attend_prefill<Config>(args, split); });
}
${map_kernel(has_maps)}
}  // namespace qgen
