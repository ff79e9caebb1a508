/*# Needs the target's encoder.h. #*/
//% from "common/conversion.h" import configure
// ---- From tokens to their slots in the caller's pools (common/write_kv.h)

INLINE int64 slot_of(const Args& args, int64 token) { return load_integer(args.slots.at(token), args.slots.type); }

// One tensor's arrays.
struct Destination {
  const Array<2>& values;
  const Array<3> &codes, &scales, &biases;
  const Array<1>& head_scales;
  float tensor_scale;
  int64 width;
};

// Rows go by token, then by head. One whose slot lies outside the pool has no tokens.
template <class F>
INLINE RowSpan<F> first_span(const Args& args, const Destination& to, int64 row) {
  const int64 head = peel(row, args.heads), token = row;
  int64 page = token < args.tokens ? slot_of(args, token) : -1;
  if (uint64(page) >= uint64(args.pool_slots)) return {};
  const int64 slot = peel(page, args.page_size);
  return {to.values.at(token, head),
          to.codes.at(page, head, slot),
          to.scales.at(page, head, slot),
          to.biases.at(page, head, slot),
          1,
          to.head_scales.data ? load<float>(to.head_scales.at(head)) : to.tensor_scale};
}

//% for name, conversion in [("k", k), ("v", v)]
${configure(name | upper, conversion)}
INLINE Destination ${name}_destination(const Args& args) {
  return {args.${name}, args.${name}_codes, args.${name}_scales, args.${name}_biases, args.${name}_head_scales,
          args.${name}_tensor_scale, args.${name}_width};
}
${""}
//% endfor
