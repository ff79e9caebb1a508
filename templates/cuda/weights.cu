//% include "cuda/attention.h"
//% include "cuda/weights.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, float_config
// ---- The schedule, and the kernels (cuda/weights.cu)

${float_config(schedule, 0, channels, widths, shared_bytes)}
KERNEL(Config::THREADS) total_weights(const Args args) { sum_split<Config>(args); }
KERNEL(Config::THREADS) write_weights(const Args args) { write_key_tile<Config>(args); }
${map_kernel(has_maps)}
}  // namespace qgen
