/*# The constants that every attention kernel's config has. #*/
//% macro tiling(schedule, merge_loads)
  static constexpr int ROWS = ${schedule.rows}, KEYS = ${schedule.keys}, WARPS = ${schedule.warps};
  static constexpr int THREADS = WARPS * WARP_SIZE;
//% if merge_loads
  static constexpr int MERGE_LOADS = ${merge_loads};  // A merging thread has this many vectors in flight.
//% endif
//% endmacro

//% macro readers(widths)
//% for name, (codes, scales) in [("K", widths[0]), ("V", widths[1])]
  using ${name}Reader = Reader<${name}, ${codes}, ${scales}>;
//% endfor
//% endmacro

/*# The whole config of a kernel that is built on cuda/scores.h. `widths` has a pair for each source. #*/
//% macro float_config(schedule, merge_loads, channels, widths, shared_bytes)
struct Config : ${"PageSource" if widths[1:] else "Source"} {
${tiling(schedule, merge_loads)}  static constexpr int ALIGN = 1, CHANNELS = ${channels};
  static constexpr bool KEEPS_K = ${schedule.method == "kept"};
  static constexpr int WARP_ROWS = ROWS / WARPS, LANE_KEYS = KEYS / WARP_SIZE;
${readers(widths[0])}};
//% if widths[1:]
${""}
template <>
struct Unquantized<Config> : RowSource<Config> {
${readers(widths[1])}};
//% endif
static_assert(SCHEDULER_BYTES + sizeof(FloatShared<Config>) == ${shared_bytes}, "Python sizes the launch");
//% endmacro

/*# The launch that goes before a kernel with masks. Its scheduler has numbered the tiles. #*/
//% macro map_kernel(has_maps)
//% if has_maps
${""}
KERNEL(MAP_THREADS) map_tiles(const Args args) {
  write_maps<Config>(args, [&](int number, int kv_head) { return numbered_tile<Config>(args, number, kv_head); });
}
//% endif
//% endmacro
