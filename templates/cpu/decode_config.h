/*# The configs of the decode and weights kernels. Each names the method of QK, and that of PV. #*/
//% include "cpu/cache_source.h" if cache else "common/source.h"
// ---- The schedule (cpu/decode_config.h)
//% for config in configs

struct ${config.prefix}Config : ${config.prefix}Source {
  static constexpr int FRAGMENT_ROWS = ${schedule.rows}, ROWS = round_up(${tile_rows}, FRAGMENT_ROWS);
  static constexpr int KEYS = ${config.key_count};
  static constexpr int ALIGN = key_alignment<${config.prefix}Source>(KEYS);
  static constexpr bool PREFETCHES = ${schedule.stages > 0};
//% for role, method in config.products.items()
  using ${role} = ${method}${role}<${config.prefix}Config>;
//% endfor
};
//% endfor
