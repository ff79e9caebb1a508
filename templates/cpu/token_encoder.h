/*# It continues cpu/encoder.h. #*/
// ---- Encoding blocks along tokens (cpu/token_encoder.h)

// One vector of a fragment's blocks along the tokens, with a block in each lane.
template <class F>
struct TokenBlocks : Encodable<F, TokenBlocks<F>> {
  const Fragment* x;
  int tokens, vector;

  struct Own {
    template <class V> INLINE V operator()(V shared) const { return shared; }
  };

  template <Order... ORDERS>
  INLINE void find_extremes(Real (&found)[sizeof...(ORDERS)]) const {
    Int best[] = {Extreme<ORDERS, false>::neutral()...};
    UNROLL_BY(4) for (int token = 0; token < F::TOKEN_BLOCK; token++) {
      Int* to = best;
      (Extreme<ORDERS, false>::take(*to++, bits_of(x[token][vector])), ...);
    }
    UNROLL for (unsigned n = 0; n < sizeof...(ORDERS); n++) found[n] = from_bits(best[n]);
  }

  template <class Key>
  INLINE Int highest(Key key) const {
    Int best = integer(exact::SIGN);
    for (int token = 0; token < tokens; token++) best = higher(best, key(x[token][vector], Own{}, integer(token)));
    return best;
  }

//% if has.sums
  template <class Term>
  INLINE Real sum(Term term) const {
    PairwiseSum<F::TOKEN_BLOCK> terms;
    for (int token = 0; token < tokens; token++) terms.add(term(x[token][vector], Own{}));
    return terms.total();
  }

//% endif
  INLINE Real size() const { return real(tokens); }
};

// Values and codes that a later call will need. It asks for a piece of each with every fragment that it writes.
template <class F>
struct Prefetch {
  const char *values, *codes;

  INLINE void next() {
    if (!values) return;
    __builtin_prefetch(values, 0, 2), __builtin_prefetch(codes, 0, 2);
    values += FRAGMENT * F::VALUE_BYTES, codes += code_byte<F>(FRAGMENT);
  }
};

// `values(token)` is where the span begins in that token's row. All its scales are begun before any is needed.
template <class F, class Values>
INLINE void encode_token_blocks(const RowSpan<F>& span, int channels, int64 code_stride, Values values,
                                Prefetch<F> prefetch = {}) {
  constexpr bool SWAPPED = Reader<F>::CAN_SWAP;
  constexpr Output CACHED{false};  // A fragment fills only part of each line.
  const Reader<F> read{span.tensor_scale};
  const int tokens = span.tokens;
  Fragment x[F::WIDTH / FRAGMENT][F::TOKEN_BLOCK];
  for_fragments<F>(channels, [&](int channel, int count) INLINE_LAMBDA {
    Fragment* const column = x[channel / FRAGMENT];
    for (int token = 0; token < tokens; token++)
      read.template fragment<SWAPPED>(column[token], values(token) + channel * F::VALUE_BYTES, count);
    // Copies of the first token change no extreme.
    for (int token = tokens; token < F::TOKEN_BLOCK; token++) __builtin_memcpy(column + token, column, sizeof *column);
  });

  TokenBlocks<F> blocks{{}, nullptr, tokens};
  Slots<decltype(F::encode(blocks)), F::WIDTH / LANES> encodings;
  NO_UNROLL for (int v = 0; v < ceil_div(channels, FRAGMENT) * VECTORS; v++) {
    blocks.x = x[v / VECTORS], blocks.vector = v % VECTORS;
    encodings.set(v, F::encode(blocks));
  }

  for_fragments<F>(channels, [&](int channel, int count) INLINE_LAMBDA {
    const auto* const own = &encodings[channel / LANES];
    char* codes = span.codes + code_byte<F>(channel);
    for (int token = 0; token < tokens; token++, codes += code_stride) {
      prefetch.next();
      Fragment elements;
      UNROLL for (int v = 0; v < VECTORS; v++)
        elements[v] = own[v].element(x[channel / FRAGMENT][token][v], typename TokenBlocks<F>::Own{});
      write_codes<F, SWAPPED>(CACHED, codes, elements, count);
    }
    Codes scales, biases;
    UNROLL for (int v = 0; v < VECTORS; v++) scales[v] = own[v].scales, biases[v] = own[v].biases;
    if constexpr (SWAPPED) swap_quarters(scales), swap_quarters(biases);
    const int at = channel * F::SCALE_BYTES;
    write_stream<8 * F::SCALE_BYTES>(CACHED, span.scales + at, scales, count);
    if constexpr (F::HAS_BIAS) write_stream<8 * F::SCALE_BYTES>(CACHED, span.biases + at, biases, count);
  });
}
