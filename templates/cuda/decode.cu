//% include "cuda/attention.h"
//% include "cuda/splits.h"
//% include "cuda/" ~ scheduler ~ "_scheduler.h"
//% include "cuda/decode.h"
//% if k.format.rotate or v.format.rotate
//% include "cuda/decode_rotated.h"
//% endif
//% include "cuda/source.h"
//% from "cuda/config.h" import map_kernel, tiling
//% macro stages(staging)
  static constexpr int STAGE_BYTES = ${staging.bytes};
  static constexpr bool READS_PADDING = ${staging.reads_padding};
//% for name, staged in [("K", staging.k), ("V", staging.v)]
${""}
  struct Staged${name} : ${name} {
    static constexpr Route ROUTE = Route::${staged.route | upper};
    static constexpr int FIELDS = ${staged.fields}, MATRICES = ${staged.matrices}, STEPS = ${staged.steps};
    static constexpr bool IN_RUNS = ${staged.in_runs}, HAS_REMAINDERS = ${staged.level_bytes | length > 2};
    static constexpr float DIVISOR = ${staged.divisor | literal};  // Unpacked elements are divided by this.
//% for role in ("codes", "scales", "biases")
//% set array = staged.arrays.get(role)
    using ${role | title} = ${"StagedArray<%s>" % (array | join(", ")) if array else "Absent"};
//% endfor
//% if staged.level_bytes
    static CONSTEXPR uint32 level_bytes(int byte, int index) {
      constexpr uint32 WORDS[][4] = {
//% for words in staged.level_bytes
          {/*% for word in words %*/${"0x%08x" % word}${"" if loop.last else ", "}/*% endfor %*/},
//% endfor
      };
      return WORDS[byte][index];
    }
//% endif
  };
//% endfor
//% endmacro
// ---- The schedule, and the kernel (cuda/decode.cu)

struct Config : ${"PageSource" if cache else "Source"} {
${tiling(schedule, 16)}  static constexpr int STAGES = ${schedule.stages}, WARP_KEYS = KEYS / WARPS;
  static constexpr int ALIGN = ${"WARP_KEYS" if cache else "min(WARP_KEYS, max(K::TOKEN_UNIT, V::TOKEN_UNIT))"};
  static constexpr int WARP_BYTES = ${pipelines | map(attribute="bytes") | max};  // These hold a warp's stages.
${stages(pipelines[0].staging)}};
//% if cache
${""}
template <>
struct Unquantized<Config> : RowSource<Config> {
  static constexpr int STAGES = ${pipelines[1].stages}, WARP_KEYS = ${pipelines[1].keys}, KEYS = WARP_KEYS * WARPS;
${stages(pipelines[1].staging)}};
//% endif
static_assert(SCHEDULER_BYTES + sizeof(DecodeShared<Config>) == ${shared_bytes}, "Python sizes the launch");

KERNEL(Config::THREADS, ${resident}) decode(const Args args) {
  for_splits<Config>(args, [&](const Split& split) { attend_decode<Config>(args, split); });
}
${map_kernel(has_maps)}
}  // namespace qgen
