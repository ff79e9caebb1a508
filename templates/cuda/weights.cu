//% include "cuda/attention.h"
//% include "cuda/weights.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, float_config
// ---- The schedule, and the kernels (cuda/weights.cu)

${float_config(schedule, 0, channels, widths, shared_bytes)}
KERNEL(Config::THREADS) total_weights(const Args args) { sum_split<Config>(args); }
//% if spec.key_blocks
KERNEL(Config::THREADS) clear_weights(const Args args) { clear_key_tile<Config>(args); }
KERNEL(Config::THREADS) write_weights(const Args args) { write_listed_keys<Config>(args); }
//% else
KERNEL(Config::THREADS) write_weights(const Args args) { write_key_tile<Config>(args); }
//% endif
${map_kernel(has_maps)}
}  // namespace qgen
