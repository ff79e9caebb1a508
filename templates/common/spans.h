/*# Needs common/prelude.h. #*/
//% from "common/layout.h" import describe, elements
${elements()}
// One span of a row: a block, or just some channels where blocks do not run along the row.
${describe("F", span)}
// ---- Rows of values and their packed parts (common/spans.h)

constexpr Type VALUE = ${dtype | type};
constexpr int VALUE_BYTES = size_of(VALUE);
constexpr bool RAGGED = ${ragged};  // A row's last span may be short.
constexpr bool HAS_SCALE_ARRAY = F::HAS_SCALE && F::RECORD_BYTES == 0;
constexpr int ROW_TOKENS = ${"F::TOKEN_BLOCK" if encodes else 1};  // These are handled together.

// Where a span begins in each array, and with it the rest of its row.
struct Span {
  char *values, *codes, *scales, *biases;
  int tokens;  // This many of ROW_TOKENS exist and have a place to go.

  INLINE Span operator+(int64 spans) const {
    const int64 scale_bytes = HAS_SCALE_ARRAY ? spans * (F::SCALES_PER_ROW * F::SCALE_BYTES) : 0;
    return {values + spans * F::WIDTH * VALUE_BYTES, codes + spans * F::ROW_BYTES, scales + scale_bytes,
            F::HAS_BIAS ? biases + scale_bytes : nullptr, tokens};
  }
};

// Takes the last digit, in base `size`, off `index`. Most arrays fold into few axes, and then need no division.
INLINE int64 peel(int64& index, int64 size) {
  const int64 whole = index;
  index = whole < size ? 0 : size == 1 ? whole : uint64(whole) / uint64(size);
  return whole - index * size;
}

INLINE Span first_span(const Args& args, int64 row) {
  if (row >= args.rows) return {};
  const int64 token = peel(row, ceil_div<int64>(args.tokens, ROW_TOKENS)) * ROW_TOKENS;
  const int64 head = peel(row, args.heads), request = row;
  int64 tokens = args.tokens, page = request, slot = token;
//% if encodes
  if (args.page_table.data) {
    tokens = min<int64>(tokens, load<int32>(args.counts.at(request)));
    int64 position = load<int32>(args.starts.at(request)) + token;
    if (token >= tokens || position < 0 || position % ROW_TOKENS) return {};
    slot = peel(position, args.page_size);
    if (position >= args.max_pages) return {};
    page = load<int32>(args.page_table.at(request, position));
    if (page < 0 || page >= args.pages) return {};
  }
//% endif
  const int64 block = uint64(slot) / F::TOKEN_BLOCK;
  return {args.values.at(request, head, token), args.codes.at(page, head, slot), args.scales.at(page, head, block),
          args.biases.at(page, head, block), int(min<int64>(tokens - token, ROW_TOKENS))};
}
