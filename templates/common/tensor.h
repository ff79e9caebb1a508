/*# Needs common/spans.h. #*/
// ---- The rows of a whole tensor (common/tensor.h)

template <class F>
INLINE RowSpan<F> first_span(const Args& args, int64 row) {
  if (row >= args.rows) return {};
  const int64 token = peel(row, ceil_div<int64>(args.tokens, F::ROW_TOKENS)) * F::ROW_TOKENS;
  const int64 head = peel(row, args.heads), request = row;
  return {args.values.at(request, head, token),
          args.codes.at(request, head, token),
          args.scales.at(request, head, uint64(token) / F::TOKEN_BLOCK),
          args.biases.at(request, head, uint64(token) / F::TOKEN_UNIT),
          int(min<int64>(args.tokens - token, F::ROW_TOKENS)),
          args.head_scales.data ? load<float>(args.head_scales.at(request, head, token)) : args.tensor_scale};
}
