//% set wgmma_widths = [schedule.keys, v.width]
//% include "cuda/attention.h"
//% include "cuda/splits.h"
//% include "cuda/grid_scheduler.h"
//% include "cuda/hopper/prefill.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, readers
//% macro loaders(pair)
//% for name, load in [("K", pair[0]), ("V", pair[1])]
//% if load.is_copied
  template <class S> using ${name}Load = TileCopy<S, ${name}Reader>;
//% else
//% set arguments = [load.ahead, load.is_wide, load.rotates_back, name == "V"] | join(", ") | lower
  template <class S> using ${name}Load = TileDecode<S, ${name}Reader, ${arguments}>;
//% endif
//% endfor
//% endmacro
// ---- The schedule, and the kernel (cuda/hopper/prefill.cu)

struct Config : ${"PageSource" if cache else "Source"} {
  static constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys}, STAGES = ${schedule.stages};
  static constexpr int WARPS = ROWS / 16, THREADS = WARPS * WARP_SIZE;  // These count the consumers.
  static constexpr int PRODUCER_REGISTERS = ${registers.producer}, CONSUMER_REGISTERS = ${registers.consumer};
  static constexpr int ALIGN = 1, V_PARTS = 1, MERGE_LOADS = 16;
  static constexpr bool WRITES_PAIRS = ${writes_pairs};
${readers(widths[0])}${loaders(loads[0])}};
//% if cache
${""}
template <>
struct Unquantized<Config> : RowSource<Config> {
${readers(widths[1])}${loaders(loads[1])}};
//% endif
static_assert(1024 + sizeof(HopperShared<Config>) == ${shared_bytes}, "Python sizes the launch");
static_assert(Config::PRODUCER_REGISTERS + 2 * Config::CONSUMER_REGISTERS <= 3 * EVEN_REGISTERS,
              "A warpgroup would wait forever");

KERNEL(Config::THREADS + WARPGROUP_SIZE, 1) wgmma_prefill(const Args args) {
  for_splits<Config>(args, [&](const Split& split) { attend_wgmma_prefill<Config>(args, split); });
}
${map_kernel(has_maps)}
}  // namespace qgen
