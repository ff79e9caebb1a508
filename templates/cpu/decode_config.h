/*# The config of the decode and weights kernels. `products` names the method of QK, and that of PV. #*/
//% include "common/source.h"
// ---- The schedule (cpu/decode_config.h)

struct Config : Source {
  static constexpr int FRAGMENT_ROWS = ${schedule.rows}, ROWS = round_up(${tile_rows}, FRAGMENT_ROWS);
  static constexpr int KEYS = ${schedule.keys};
  static constexpr int ALIGN = key_alignment<Source>(KEYS);
  static constexpr bool PREFETCHES = ${schedule.stages > 0};
//% for role, method in products.items()
  using ${role} = ${method}${role}<Config>;
//% endfor
};
