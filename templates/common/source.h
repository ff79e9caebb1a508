/*# Needs common/keys.h and the `elements()` of common/layout.h. It goes last, so that no kernel can name it. #*/
//% from "common/layout.h" import describe_both
// ---- The call's own keys and values (common/source.h)

${describe_both("", k, v)}
struct Source {
  using K = KFormat;
  using V = VFormat;
  static constexpr Storage STORAGE = Storage::ARRAYS;
  static constexpr bool PAGED = ${spec.paged};
//% for name in "kv"
  static INLINE Tensor ${name}(const Args& args, const RowTile& tile) {
    const Array<1>& each = args.${name}_head_scales;
    const float scale = each.data ? load<float>(each.at(tile.kv_head)) : args.${name}_tensor_scale;
    return {args.${name}_codes, args.${name}_scales, args.${name}_biases, scale};
  }
//% endfor
};
