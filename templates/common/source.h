/*# Needs common/keys.h and the `elements()` of common/layout.h. It goes last, so that no kernel can name it. #*/
//% from "common/layout.h" import describe
// ---- The call's own keys and values (common/source.h)

${describe("KFormat", k)}
${describe("VFormat", v)}
struct Source {
  using K = KFormat;
  using V = VFormat;
  static constexpr bool PAGED = ${spec.paged};
//% for name in "kv"
  static INLINE Tensor ${name}(const Args& args) {
    return {args.${name}_codes, args.${name}_scales, args.${name}_biases, args.${name}_tensor_scale};
  }
//% endfor
};
