/*# Needs cpu/key_tiles.h. #*/
// ---- Bias, ALiBi and score_mod (cpu/adjuster.h)
//
// This is adjust_score of common/attention.h over vectors. It also adjusts hidden scores, which are then replaced.

template <class C, Along ALONG>
struct Adjuster {
  static constexpr bool BY_ROWS = ALONG == Along::ROWS;
//% if spec.bias
  Floats biases[BY_ROWS ? LANES : 1][C::KEYS / LANES];
//% endif
//% if spec.alibi
  float slopes[PADDED_ROWS<C>];
  int32 own_keys[2][PADDED_ROWS<C>];  // These are the halves of the key that has each row's position.
  bool is_near;                       // Whether all distances fit 32 bits.
//% endif
//% if mods.score_mod
  Function<ScoreMod, C, ALONG> function;
//% endif

  INLINE void set_rows(const Args& args, const RowTile& tile) {
//% if spec.alibi
    is_near = true;
    for (int row = 0; row < round_up(tile.rows, LANES); row++) {
      const int64 own_key = tile.request.q_origin + tile.query(row) - tile.request.kv_origin;
      slopes[row] = load_float(args.alibi_slopes.at(tile.head(row)), args.alibi_slopes.type);
      own_keys[0][row] = low_half(own_key), own_keys[1][row] = high_half(own_key);
      is_near &= -(1 << 29) < own_key && own_key < 1 << 30;
    }
//% endif
//% if mods.score_mod
    function.set_rows(args, tile);
//% endif
  }

  INLINE void set_keys(const Args& args, const RowTile& tile, const Keys<C>& keys) {
//% if mods.score_mod
    function.set_keys(args, tile, keys);
//% endif
  }

  // The scores are those of `row`, or of the vector of rows that begins there.
  INLINE void adjust(Floats* scores, const Args& args, const RowTile& tile, const Keys<C>& keys, int row, Span tokens) {
    [[maybe_unused]] const auto for_scores = [&](auto visit) INLINE_LAMBDA {
      constexpr int STEP = BY_ROWS ? 1 : LANES;
      for (int i = tokens.begin / STEP; i < tokens.end / STEP; i++) visit(scores[i], i * STEP);
    };
//% if spec.bias
    for (int i = 0; i < (BY_ROWS ? LANES : 1); i++) load_biases(floats_of(biases[i]), args, tile, keys, row + i);
    if constexpr (BY_ROWS) {
      for (int v = tokens.begin / LANES; v * LANES < tokens.end; v++) {
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = biases[i][v];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) scores[v * LANES + i] += square[i];
      }
    } else {
      for_scores([&](Floats& score, int token) INLINE_LAMBDA { score += biases[0][token / LANES]; });
    }
//% endif
//% if spec.alibi
    const auto of_row = [&](const void* table) INLINE_LAMBDA {
      const int32* at = static_cast<const int32*>(table) + row;
      return BY_ROWS ? load<Ints>(at) : load<int32>(at) + Ints{};
    };
    const auto key_at = [&](int token) INLINE_LAMBDA {
      if constexpr (BY_ROWS) return keys.key(token) + Ints{};
      else return ${"load<Ints>(keys.key_of + token)" if spec.key_blocks else "keys.key(token) + lane_index()"};
    };
    const Floats slope = Floats(of_row(slopes));
    const Lanes<int64> own_key = {of_row(own_keys[0]), of_row(own_keys[1])};
    for_scores([&, is_near = is_near](Floats& score, int token) INLINE_LAMBDA {
      const Ints key = key_at(token);
      score -= slope * absolute(is_near ? to_floats(own_key.low - key)
                                        : lanes::to_floats(lanes::subtract(own_key, widened(key))));
    });
//% endif
//% if mods.score_mod
    for_scores([&](Floats& score, int token) INLINE_LAMBDA { score = floats_of(function(args, row, token, score)); });
//% endif
  }
//% if spec.bias

 private:
  static NOINLINE void load_biases(float* into, const Args& args, const RowTile& tile, const Keys<C>& keys, int row) {
    const Type type = args.bias.type;
    const int64 stride = args.bias.stride[3];
    keys.for_spans([&](int token, int key, int count) INLINE_LAMBDA {
      const char* first = args.bias.at(tile.request.index, tile.head(row), tile.query(row), key);
      int i = 0;
//% for name in ("FLOAT32", "FLOAT16", "BFLOAT16")
      if (type == Type::${name} && stride == size_of(type))
        for (; i + LANES <= count; i += LANES) store(into + token + i, load_floats<Type::${name}>(first + i * stride));
//% endfor
      for (; i < count; i++) into[token + i] = load_float(first + i * stride, type);
    });
  }
//% endif
};
