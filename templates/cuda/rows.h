/*# Needs common/tiles.h, cuda/ptx.h and cuda/convert.h. #*/
// ---- Finishing a row (cuda/rows.h)

// One split's result for a row. The values are already divided by `sum`, so that merging them cannot overflow.
struct alignas(16) Partial {
  float row_max, sum;  // The sum is of exp(score - row_max). With no key seen, they are -inf and 0.
  uint64 arrivals;     // A group of splits counts its arrivals here, in row 0 of its second split.
  alignas(16) float values[Spec::V_HEAD_DIM];
};

// Subtracting a row_max of -inf would turn hidden scores into NaN.
INLINE float finite_max(float row_max) { return row_max == -INF ? 0.0f : row_max; }
INLINE float exp_below(float score, float row_max) { return ex2((score - row_max) * LOG2_E); }

// A whole row's softmax, with its sink. A key's weight is exp_below(score, row_max) * inverse.
struct Denominator {
  float row_max, inverse, lse;
};

INLINE Denominator denominator_of(const Args& args, int head, float keys_max, float sum) {
  const float sink = sink_of(args, head), row_max = finite_max(fmaxf(keys_max, sink));
  const float total = fmaf(sum, exp_below(keys_max, row_max), exp_below(sink, row_max));
  return {row_max, total == 0 ? 0.0f : reciprocal(total), fmaf(__log2f(total), LN_2, row_max)};
}

// Normalises and stores a row. Its `write` takes each channel's sum(exp(score - row_max) * value).
struct RowWriter {
  char* row;
  float factor;  // A kernel may fold in any factor that its sums still need.
  bool is_partial;

  INLINE void write(int channel, float x) const {
    if (is_partial) store<float>(row + 4 * channel, x * factor);
    else store_float<Spec::OUT_TYPE>(row + size_of(Spec::OUT_TYPE) * channel, x * factor);
  }

  // The channel must be even, and the rows of `out` aligned to two elements.
  INLINE void write(int channel, float x, float next) const {
    if (is_partial) store_pair<Type::FLOAT32>(row + 4 * channel, x * factor, next * factor);
    else store_pair<Spec::OUT_TYPE>(row + size_of(Spec::OUT_TYPE) * channel, x * factor, next * factor);
  }
};

// The row goes to partials[row], or to the output if `partials` is null. A block must finish each of its rows and write
// all their channels, even if it saw no key. Exactly one of the threads that call this for a row is the `leader`. A sum
// of NaN, as for a bad page, makes the row NaN.
INLINE RowWriter finish_row(const Args& args, const RowTile& tile, Partial* partials, int row, float row_max, float sum,
                            bool leader) {
  if (!tile.request.valid) sum = NOT_A_NUMBER;
  if (sum == 0) row_max = -INF;
  if (partials) {
    if (leader) partials[row].row_max = row_max, partials[row].sum = sum;
    return {reinterpret_cast<char*>(partials[row].values), sum == 0 ? 0.0f : reciprocal(sum), true};
  }
  const int index = tile.request.index, head = tile.head(row), query = tile.request.first_query + tile.query(row);
  const Denominator whole = denominator_of(args, head, row_max, sum);
  if (leader && args.lse.data) store<float>(args.lse.at(index, head, query), whole.lse);
  return {args.out.at(index, head, query), exp_below(row_max, whole.row_max) * whole.inverse, false};
}
