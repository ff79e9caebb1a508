/*# Needs cpu/key_walk.h, and with a mask_mod cpu/functions.h. #*/
//% if mods.mask_mod
//% include "common/verdict.h"
//% endif
// ---- Which tokens each row sees (cpu/masks.h)
//
// A word has a bit for each of 32 tokens, and the rows' words lie side by side. So one layout serves kernels whose
// lanes are rows and those whose lanes are tokens, and a row of `mask` needs no transposing.

INLINE uint32 bits_below(int count) { return uint32((1ull << clamp(count, 0, 32)) - 1); }

INLINE Uints bits_below(Ints count) {
  return ((1 + Uints{}) << Uints(maximum(count, Ints{}) & 31)) - 1 | Uints(count > 31);
}

// A bit for each of 32 bytes that is not zero. The product moves the bytes' top bits together.
INLINE uint32 nonzero_bytes(const char* bytes) {
  constexpr uint64 LOW = 0x7f7f7f7f7f7f7f7f;
  uint32 bits = 0;
  UNROLL for (int i = 0; i < 32; i += 8) {
    const uint64 x = load<uint64>(bytes + i);
    bits |= uint32((((x & LOW) + LOW | x) & ~LOW) * 0x0002040810204081 >> 56) << i;
  }
  return bits;
}

INLINE uint32 in_any_lane(Uints bits) { return reduce(bits, [](Uints a, Uints b) INLINE_LAMBDA { return a | b; })[0]; }

template <class C>
struct MaskedKeys : Keys<C> {
  static constexpr int WORDS = C::KEYS / 32;
  Uints kept[WORDS][PADDED_ROWS<C> / LANES];

  INLINE uint32& word(int index, int row) { return reinterpret_cast<uint32*>(kept[index])[row]; }
  INLINE uint32 word(int index, int row) const { return reinterpret_cast<const uint32*>(kept[index])[row]; }

  // The tokens from the first to the last that is seen by the vectors of rows from `first` up to `end`.
  INLINE Span seen_by(int first, int end) const {
    Span seen = {};
    for (int w = 0; w < WORDS; w++) {
      Uints any = {};
      for (int n = first; n < end; n++) any |= kept[w][n];
      if (const uint32 bits = in_any_lane(any))
        seen = {seen.end ? seen.begin : 32 * w + __builtin_ctz(bits), 32 * w + 32 - __builtin_clz(bits)};
    }
    return seen;
  }

  // The lanes are the rows of vector n.
  INLINE void hide_by_rows(Floats* scores, int n, Span tokens) const {
    for (int w = tokens.begin / 32; 32 * w < tokens.end; w++) {
      const Uints bits = kept[w][n];
      const uint32 within = bits_below(tokens.end - 32 * w) & ~bits_below(tokens.begin - 32 * w);
      for (uint32 left = in_any_lane(~bits) & within; left; left &= left - 1) {
        Floats& score = scores[32 * w + __builtin_ctz(left)];
        score = (bits & (left & -left)) == 0 ? splat(-INF) : score;
      }
    }
  }

  // The lanes are a row's tokens.
  INLINE void hide_by_tokens(Floats* scores, int row) const {
    const Uints lane_bit = by_lane<Uints>([](int i) { return 1u << i; });
    for (int first = 0, vectors = this->vectors(); first < vectors; first += 32 / LANES) {
      uint32 bits = word(first * LANES / 32, row);
      if (bits == ~0u) continue;
      for (int v = first; v < min(first + 32 / LANES, vectors); v++, bits >>= LANES)
        scores[v] = (lane_bit & bits) == 0 ? splat(-INF) : scores[v];
    }
  }
};

template <class C, Along ALONG>
struct Masks {
  static constexpr int WORDS = MaskedKeys<C>::WORDS, ROW_VECTORS = PADDED_ROWS<C> / LANES;

  Ints seen_begin[ROW_VECTORS], seen_end[ROW_VECTORS];  // These are each row's keys_seen.
  int vectors;
//% if mods.mask_mod
  RowBounds all_rows, vector_rows[ROW_VECTORS];
  Function<MaskMod, C, ALONG> function;
//% endif

  NOINLINE void start(const Args& args, const RowTile& tile) {
    vectors = ceil_div(tile.rows, LANES);
    for (int row = 0; row < vectors * LANES; row++) {
      const Span seen = keys_seen(args, tile.request, tile.query(row));
      seen_begin[row / LANES][row % LANES] = seen.begin, seen_end[row / LANES][row % LANES] = seen.end;
    }
//% if mods.mask_mod
    function.set_rows(args, tile);
    all_rows.clear();
    for (int n = 0; n < vectors; n++) {
      RowBounds rows;
      rows.clear();
      for (int row = n * LANES; row < min((n + 1) * LANES, tile.rows); row++)
        rows.add(args, tile.request, tile.head(row), tile.query(row));
      all_rows.include(vector_rows[n] = rows);
    }
//% endif
  }

  // Returns whether any row sees any of the keys. If so, it has set their bits.
  INLINE bool test(const Args& args, const RowTile& tile, MaskedKeys<C>& keys) {
//% if mods.mask_mod
    KeyBounds terms, word_terms[WORDS];
    terms.clear();
    for (KeyBounds& word : word_terms) word.clear();
    for_words(keys, [&](int w, int first_key, Span within) INLINE_LAMBDA {
      KeyBounds word = word_terms[w];
      _Pragma("GCC unroll 2") for (int key = first_key + within.begin; key < first_key + within.end; key++)
        word.add(args, tile.request, tile.head(0), key);
      terms.include(word_terms[w] = word);
    });
    const bounds::Truth verdict = judge(args, all_rows, terms);
    if (!verdict.high) return false;
//% endif
    keep_seen(tile, keys);
    if constexpr (Spec::MASK) apply_mask(args, tile, keys);
//% if mods.mask_mod
    if (!verdict.low) apply_function(args, tile, keys, terms, word_terms);
//% endif
    return !Spec::MASKS_KEYS || keys.seen_by(0, vectors).end > 0;
  }

 private:
  // Calls visit(w, first_key, within) for each span's part of each word. Bit i within it stands for first_key + i.
  template <class Visit>
  static INLINE void for_words(const Keys<C>& keys, Visit visit) {
    keys.for_spans([&](int token, int key, int count) INLINE_LAMBDA {
      for (int w = token / 32, begin = token % 32; begin + count > 0; w++, begin -= 32)
        visit(w, key - begin, Span{max(begin, 0), min(begin + count, 32)});
    });
  }

  INLINE void keep_seen(const RowTile& tile, MaskedKeys<C>& keys) const {
    uint32 by_all[WORDS] = {};
    for (int w = 0; w < WORDS; w++)
      for (int n = 0; n < vectors; n++) keys.kept[w][n] = Uints{};
    for_words(keys, [&](int w, int first_key, Span within) INLINE_LAMBDA {
      const uint32 bits = bits_below(within.end) & ~bits_below(within.begin);
      if (tile.seen_by_all.begin <= first_key + within.begin && first_key + within.end <= tile.seen_by_all.end)
        by_all[w] |= bits;
      else
        for (int n = 0; n < vectors; n++)
          keys.kept[w][n] |= bits_below(seen_end[n] - first_key) & ~bits_below(seen_begin[n] - first_key) & bits;
    });
    for (int w = 0; w < WORDS; w++)
      for (int n = 0; n < vectors; n++) keys.kept[w][n] |= by_all[w];
  }

  INLINE void apply_mask(const Args& args, const RowTile& tile, MaskedKeys<C>& keys) const {
    const int64 stride = args.mask.stride[3];
    char copy[C::KEYS] = {};
    for (int row = 0; row < vectors * LANES; row++) {
      const char *bytes = copy, *mask = args.mask.at(tile.request.index, tile.head(row), tile.query(row));
      if (row < tile.rows)
        keys.for_spans([&](int token, int key, int count) INLINE_LAMBDA {
          if (stride == 1 && count == C::KEYS) bytes = mask + key;
          else if (stride == 1) __builtin_memcpy(copy + token, mask + key, count);
          else for (int i = 0; i < count; i++) copy[token + i] = mask[(key + i) * stride];
        });
      for (int w = 0; w < WORDS; w++) keys.word(w, row) &= row < tile.rows ? nonzero_bytes(bytes + 32 * w) : 0;
    }
  }
//% if mods.mask_mod

  static NOINLINE bounds::Truth judge(const Args& args, const RowBounds& rows, const KeyBounds& keys) {
    return mask_mod(args, rows, keys);
  }

  // The tile is undecided, so its parts are judged in turn, and those still undecided are tested.
  NOINLINE void apply_function(const Args& args, const RowTile& tile, MaskedKeys<C>& keys, const KeyBounds& terms,
                               const KeyBounds* word_terms) {
    function.set_keys(args, tile, keys);
    const int tokens = keys.vectors() * LANES;
    if constexpr (ALONG == Along::ROWS) {
      for (int n = 0; n < vectors; n++) {
        const bounds::Truth of_all = judge(args, vector_rows[n], terms);
        for (int w = 0; !of_all.low && 32 * w < tokens; w++) {
          if (!lane_bits(keys.kept[w][n] != 0)) continue;
          const bounds::Truth verdict = of_all.high ? judge(args, vector_rows[n], word_terms[w]) : of_all;
          if (verdict.low) continue;
          Uints bits = {};
          if (verdict.high)
            for (int token = min(32 * w + 32, tokens); token-- > 32 * w;)
              bits += bits - Uints(function(args, n * LANES, token).low);
          keys.kept[w][n] &= bits;
        }
      }
    } else {
      for (int row = 0; row < vectors * LANES; row++)
        for (int w = 0; 32 * w < tokens; w++) {
          uint32 bits = 0;
          if (row < tile.rows && keys.word(w, row))
            NO_UNROLL for (int token = 32 * w, end = min(token + 32, tokens); token < end; token += LANES)
              bits |= lane_bits(function(args, row, token).low) << token % 32;
          keys.word(w, row) &= bits;
        }
    }
  }
//% endif
};
