//% set wgmma_widths = [schedule.keys, v.width // 2]
//% include "cuda/attention.h"
//% include "cuda/splits.h"
//% include "cuda/" ~ scheduler ~ "_scheduler.h"
//% include "cuda/hopper/mla.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, tiling
// ---- The schedule, and the kernel (cuda/hopper/mla.cu)

struct Config : Source {
${tiling(schedule, 16)}  static constexpr int STAGES = ${schedule.stages}, ALIGN = 1;
  static constexpr int PRODUCER_REGISTERS = ${producer_registers}, SCORER_REGISTERS = ${scorer_registers};
  static constexpr int FOLLOWER_REGISTERS = 3 * EVEN_REGISTERS - PRODUCER_REGISTERS - SCORER_REGISTERS;
  static constexpr bool WRITES_PAIRS = ${writes_pairs};
  using KReader = Reader<K, ${widths.codes}, ${widths.scales}>;
//% if load.is_copied
  using Load = TileCopy<Config, KReader>;
//% else
  using Load = TileDecode<Config, KReader, ${load.ahead}, ${load.is_wide}, false>;
//% endif
};
static_assert(1024 + sizeof(MlaShared<Config>) == ${shared_bytes}, "Python sizes the launch");
static_assert(Config::FOLLOWER_REGISTERS > EVEN_REGISTERS, "The follower takes registers from the pool");

KERNEL(Config::THREADS, 1) wgmma_mla(const Args args) {
  auto turn = swizzled_shared_memory<MlaShared<Config>>().first_turn();
  for_splits<Config>(args, [&](const Split& split) { attend_mla<Config>(args, split, turn); });
}
${map_kernel(has_maps)}
}  // namespace qgen
