/*# Needs common/attention.h, cuda/ptx.h and cuda/convert.h. #*/
//% include "cuda/tiles.h"

// ---- Finishing a row, directly or by way of the merge (cuda/splits.h)

// What one split found for one row. `values` are already divided by `sum`, so that merging them cannot overflow.
struct alignas(16) Partial {
  float largest, sum;  // of the scores, and of exp(score - largest); -inf and 0 if no key was seen
  alignas(16) float values[V::WIDTH];
};

INLINE Partial* partials_of(const Args& args, const Request& request, int head, int query) {
  const int64 slot = (args.row_tiles ? int64(request.index) * args.max_queries : request.first_query) + query;
  return reinterpret_cast<Partial*>(args.workspace.data) + (slot * args.kv_heads * GQA + head) * args.splits;
}

// What to subtract from a row's scores: never -inf, which would turn hidden ones into NaN.
INLINE float pivot_of(float largest) { return largest == -INF ? 0.0f : largest; }
INLINE float exp_below(float score, float pivot) { return ex2((score - pivot) * LOG2_E); }

// A whole row's softmax, with its sink: a key's weight is exp_below(score, pivot) * inverse.
struct Denominator {
  float pivot, inverse, lse;
};

INLINE Denominator denominator_of(const Args& args, int head, float largest, float sum) {
  const float sink = sink_of(args, head), pivot = pivot_of(fmaxf(largest, sink));
  const float total = fmaf(sum, exp_below(largest, pivot), exp_below(sink, pivot));
  return {pivot, total == 0 ? 0.0f : reciprocal(total), fmaf(__log2f(total), LN_2, pivot)};
}

// The same from a row's splits, which a whole warp reads together. Empty ones change no bit.
template <class Split>
INLINE Denominator denominator_of(const Args& args, int head, const Split* splits) {
  float largest = -INF, sum = 0;
  for (int i = lane_index(); i < args.splits; i += WARP_SIZE) largest = fmaxf(largest, splits[i].largest);
  largest = warp_max(largest);
  for (int i = lane_index(); i < args.splits; i += WARP_SIZE)
    sum = fmaf(splits[i].sum, exp_below(splits[i].largest, pivot_of(largest)), sum);
  return denominator_of(args, head, largest, warp_sum(sum));
}

// Takes sum(exp(score - largest) * value) for each channel of a row.
struct RowWriter {
  char* row;
  float factor;  // a kernel may multiply in any factor that its sums still lack
  bool is_partial;

  INLINE void write(int channel, float x) const {
    if (is_partial) store<float>(row + 4 * channel, x * factor);
    else store_float<OUT_TYPE>(row + size_of(OUT_TYPE) * channel, x * factor);
  }

  // For an even channel, and rows of `out` that are aligned to two elements.
  INLINE void write(int channel, float x, float next) const {
    if (is_partial) store_pair<Type::FLOAT32>(row + 4 * channel, x * factor, next * factor);
    else store_pair<OUT_TYPE>(row + size_of(OUT_TYPE) * channel, x * factor, next * factor);
  }
};

// Every block that has rows must finish each of them and write all its channels, even if it saw no key. Of the threads
// that call this for one row, exactly one is the `leader`. A `sum` of NaN, as for a bad page, makes the row NaN.
INLINE RowWriter finish_row(const Args& args, const Tile& tile, int row, float largest, float sum, bool leader) {
  const int index = tile.request.index, head = tile.head(row), query = tile.request.first_query + tile.query(row);
  if (!tile.request.valid) sum = NOT_A_NUMBER;
  if (sum == 0) largest = -INF;
  if (args.is_merged) {
    Partial& partial = partials_of(args, tile.request, head, tile.query(row))[blockIdx.y];
    if (leader) partial.largest = largest, partial.sum = sum;
    return {reinterpret_cast<char*>(partial.values), sum == 0 ? 0.0f : reciprocal(sum), true};
  }
  const Denominator whole = denominator_of(args, head, largest, sum);
  if (leader && args.lse.data) store<float>(args.lse.at(index, head, query), whole.lse);
  return {args.out.at(index, head, query), exp_below(largest, whole.pivot) * whole.inverse, false};
}

constexpr int MERGE_THREADS = 128;

// One block for each row.
KERNEL(MERGE_THREADS) merge_splits(const Args args) {
  const int heads = args.kv_heads * GQA, head = blockIdx.x % heads, slot = blockIdx.x / heads;
  const int index = args.row_tiles ? slot / args.max_queries
                                   : find_request(args, slot, [&](int i) { return request_starts(args)[i]; });
  const Request request = served_request(args, index);
  const int query = slot - (args.row_tiles ? index * args.max_queries : request.first_query);
  if (query >= request.queries) return;

  const Partial* splits = partials_of(args, request, head, query);
  const Denominator whole = denominator_of(args, head, splits);
  char* out = args.out.at(index, head, request.first_query + query);
  float values[ceil_div(V::WIDTH, MERGE_THREADS)] = {};
  for (int first = 0; first < args.splits; first += WARP_SIZE) {
    const Partial& own = splits[min(first + lane_index(), args.splits - 1)];
    const float own_share = own.sum * whole.inverse * exp_below(own.largest, whole.pivot);
    _Pragma("unroll 8") for (int i = 0; i < min(WARP_SIZE, args.splits - first); ++i) {
      const float share = __shfl_sync(ALL_LANES, own_share, i);
      UNROLL for (int c = 0; c * MERGE_THREADS < V::WIDTH; ++c)
        if (const int channel = c * MERGE_THREADS + threadIdx.x; channel < V::WIDTH)
          values[c] = fmaf(share, splits[first + i].values[channel], values[c]);
    }
  }
  UNROLL for (int c = 0; c * MERGE_THREADS < V::WIDTH; ++c)
    if (const int channel = c * MERGE_THREADS + threadIdx.x; channel < V::WIDTH)
      store_float<OUT_TYPE>(out + size_of(OUT_TYPE) * channel, values[c]);
  if (threadIdx.x == 0 && args.lse.data) store<float>(args.lse.at(index, head, request.first_query + query), whole.lse);
}
