/*# Needs cuda/pieces.h. It goes last, so that no kernel can name it. #*/
//% include "common/source.h"
//% if cache
//% from "common/layout.h" import describe_both
// ---- A KVCache's two sources (cuda/source.h)

${describe_both("Residual", cache.residual_k, cache.residual_v)}
struct PageSource : Source {
  using K = InPages<KFormat, false>;
  using V = InPages<VFormat, true>;
  static constexpr Storage STORAGE = Storage::CACHE_PAGES;
};

// The unquantized tokens, under C's schedule.
template <class C>
struct RowSource : C {
  using K = InRows<ResidualKFormat, false>;
  using V = InRows<ResidualVFormat, true>;
  static constexpr Storage STORAGE = Storage::CACHE_ROWS;
//% for name in "kv"
  static INLINE Tensor ${name}(const Args& args, const RowTile&) {
    return {args.${name}_new, args.${name}_scales, args.${name}_biases, 1};
  }
//% endfor
};
//% endif
