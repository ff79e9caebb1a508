//% include "cuda/attention.h"
//% include "cuda/splits.h"
//% include "cuda/" ~ scheduler ~ "_scheduler.h"
//% include "cuda/general.h"
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, float_config
// ---- The schedule, and the kernel (cuda/general.cu)

${float_config(schedule, 8, channels, widths, shared_bytes)}
KERNEL(Config::THREADS, ${resident}) general(const Args args) {
  for_splits<Config>(args, [&](const Split& split) { attend_general<Config>(args, split); });
}
${map_kernel(has_maps)}
}  // namespace qgen
