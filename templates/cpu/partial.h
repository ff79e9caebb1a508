/*# Needs cpu/softmax.h. #*/
// ---- Partial results (cpu/partial.h)
//
// Nothing here depends on a config, so results over keys of different formats merge like any others.

constexpr int V_VECTORS = ceil_div(Spec::V_HEAD_DIM, LANES);

// What some keys give for one row, never rotated. If it saw none of them, row_max is -inf and all else is 0.
struct Partial {
  Floats out[V_VECTORS];
  float row_max, row_sum;
};

INLINE void clear(Partial* partials, int rows) {
  for (int row = 0; row < rows; row++) partials[row] = {{}, -INF, 0};
}

NOINLINE inline void merge(Partial* into, const Partial* from, int rows) {
  for (; rows > 0; rows--, into++, from++) {
    const float row_max = max(into->row_max, from->row_max);
    const float ours = into->row_sum * rescale_factor(into->row_max, row_max);
    const float theirs = from->row_sum * rescale_factor(from->row_max, row_max);
    const float row_sum = ours + theirs, inverse = row_sum == 0 ? 0 : 1 / row_sum;
    for (int v = 0; v < V_VECTORS; v++)
      into->out[v] = into->out[v] * (ours * inverse) + from->out[v] * (theirs * inverse);
    into->row_max = row_max, into->row_sum = row_sum;
  }
}

// Writes out and the LSE, from partials that cover all of the tile's keys.
NOINLINE inline void store_rows(const Args& args, const RowTile& tile, const Partial* partials) {
  for (int row = 0; row < tile.rows; row++) {
    const Partial& keys = partials[row];
    const int index = tile.request.index, head = tile.head(row), query = tile.request.first_query + tile.query(row);
    const Denominator whole(args, head, keys.row_max, keys.row_sum);
    if (args.lse.data) store<float>(args.lse.at(index, head, query), whole.row_max + __builtin_logf(whole.row_sum));
    float factor = 1;
    if (args.sinks.data) factor = keys.row_sum * rescale_factor(keys.row_max, whole.row_max) * whole.inverse();
    char* out = args.out.at(index, head, query);
    for_steps<Spec::V_HEAD_DIM>([&](int channel, auto count) INLINE_LAMBDA {
      constexpr Type TYPE = Spec::OUT_TYPE;
      store_floats<TYPE, count.VALUE>(out + channel * size_of(TYPE), keys.out[channel / LANES] * factor);
    });
  }
}
