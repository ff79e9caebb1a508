/*# Needs common/attention.h, and a mask_mod. #*/
//% include "common/bounds.h"
//% from "common/stage.h" import stage_function
//% macro terms(name, printed)
struct ${name}Bounds : TermBounds<${printed[1] | length}> {
//% call stage_function("INLINE void add", name, printed[0])
//% for term in printed[1]
    terms[${loop.index0}].include(bounds::exactly<int64>(${term}));
//% endfor
//% endcall
};
//% endmacro
// ---- What mask_mod does to a whole tile (common/verdict.h)
//
// What it computes of a row alone, or of a key alone, is a term. Terms are computed exactly, so they may read arrays,
// and only what joins them goes by intervals. That takes rows + keys steps, where testing takes rows x keys.

template <int COUNT>
struct TermBounds {
  static constexpr int TERMS = COUNT;
  Bounds<int64> terms[max(COUNT, 1)];

  INLINE void clear() { for (Bounds<int64>& term : terms) term = bounds::nothing(); }
  INLINE void include(const TermBounds& other) { for (int i = 0; i < COUNT; i++) terms[i].include(other.terms[i]); }
};

${terms("Row", mask_bounds.row_terms)}
// A key's terms are the same for all heads of a group, so any of them will do.
${terms("Key", mask_bounds.key_terms)}
//% for slot in mask_bounds.arrays
//% set type, axes = param_types[slot], range(spec.params[slot].ndim)
INLINE Bounds<${type}> param${slot}(const Args& args/*% for axis in axes %*/, Bounds<int64> i${axis}/*% endfor %*/) {
  const Bounds<int64> indices[] = {i${axes | join(", i")}};
  const int64 sizes[] = {args.param${slot}_size${axes | join(", args.param%d_size" % slot)}};
  const auto read = [&](const int64* at) { return param${slot}(args/*% for i in axes %*/, at[${i}]/*% endfor %*/); };
  return bounds::elements<${type}>(indices, sizes, read);
}

//% endfor
// Whether mask_mod keeps all of a tile (`low`), and whether it may keep any (`high`). Neither side may be empty.
INLINE bounds::Truth mask_mod(const Args& args, const RowBounds& rows, const KeyBounds& keys) {
  [[maybe_unused]] const Bounds<int64>*row = rows.terms, *key = keys.terms;
//% for declaration in mask_bounds.pair[0]
  ${declaration}
//% endfor
  return ${mask_bounds.pair[1][0]};
}
