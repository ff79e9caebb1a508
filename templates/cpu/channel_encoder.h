/*# It continues cpu/encoder.h. #*/
// ---- Encoding blocks along rows (cpu/channel_encoder.h)

// LANES blocks along rows. What a block shares lies in its lane, so one vector operation serves them all.
template <class F>
struct BlockGroup : Encodable<F, BlockGroup<F>> {
  static constexpr bool PAIRS = F::VALUE_BYTES == 2 && 2 * LANES <= FRAGMENT;  // A fragment's bits fill a vector.
  static constexpr bool SHORT = !F::RAGGED && F::WIDTH <= 2 * FRAGMENT;        // A loop would cost as much as a block.
  Reader<F> read;
  char* const* values;
  const int* channels;
  int count;  // The first block stands in for the rest.

  struct Own {
    int block;
    char* value = nullptr;

    template <class V> INLINE V operator()(const V& shared) const { return shared[block] - V{}; }
    INLINE void keep(Real element) const { store(value, element); }  // A sum over staged values may overwrite them.
  };

  INLINE int channels_of(int block) const { return F::RAGGED ? channels[block] : F::WIDTH; }

  static constexpr int BITS_STEP = (PAIRS ? 2 : 1) * LANES * F::VALUE_BYTES;

  // The bits of the values in BITS_STEP bytes, as float32 unless they are PAIRS.
  static INLINE Int bits_at(const char* address) {
    return PAIRS ? load<Int>(address) : bits_of(load_floats<F::VALUE>(address));
  }

  // Calls visit(bits) with vectors of a block's values as they lie. Its first value stands in for any that are missing.
  template <class Visit>
  INLINE void for_bits(int block, Visit visit) const {
    constexpr int SIZE = FRAGMENT * F::VALUE_BYTES;
    const char* const first = values[block];
    for_fragments<F, 4>(channels_of(block), [&](int channel, int present) INLINE_LAMBDA {
      const char* address = first + channel * F::VALUE_BYTES;
      char padded[SIZE];
      if (present < FRAGMENT) {
        NO_UNROLL for (int at = 0; at < SIZE; at += F::VALUE_BYTES)
          __builtin_memcpy(padded + at, at < present * F::VALUE_BYTES ? address + at : first, F::VALUE_BYTES);
        address = padded;
      }
      UNROLL for (int at = 0; at < SIZE; at += BITS_STEP) visit(bits_at(address + at));
    });
  }

  // Gives each block's extreme in each of the orders.
  template <Order... ORDERS>
  INLINE void find_extremes(Real (&found)[sizeof...(ORDERS)]) const {
    Real each[sizeof...(ORDERS)][LANES];
    const auto search = [&](int block) INLINE_LAMBDA {
      Int best[] = {Extreme<ORDERS, PAIRS>::neutral()...};
      bool is_first = SHORT;
      for_bits(block, [&](Int bits) INLINE_LAMBDA {
        Int* to = best;
        (Extreme<ORDERS, PAIRS>::take(*to++, bits, is_first), ...);
        is_first = false;
      });
      UNROLL for (unsigned n = 0; n < sizeof...(ORDERS); n++) each[n][block] = from_bits(best[n]);
    };
    if constexpr (SHORT) {
      UNROLL for (int block = 0; block < LANES; block++) search(block);
    } else {
      NO_UNROLL for (int block = 0; block < LANES; block++) search(block);
    }
    int n = 0;
    ((found[n] = read.over_scale(Extreme<ORDERS, PAIRS>::template of_each<F::VALUE>(each[n])), n++), ...);
  }

  template <class Key>
  INLINE Int highest(Key key) const {
    Real maxima[LANES];
    NO_UNROLL for (int block = 0; block < LANES; block++) {
      Int best = integer(exact::SIGN);
      for_fragments<F>(channels_of(block), [&](int channel, int present) INLINE_LAMBDA {
        Fragment x;
        read.fragment(x, values[block] + channel * F::VALUE_BYTES, present);
        UNROLL for (int v = 0; v < VECTORS; v++) {
          const Int at = lane_index() + v * LANES, better = higher(best, key(x[v], Own{block}, at + channel));
          best = present == FRAGMENT ? better : at < present ? better : best;
        }
      });
      maxima[block] = from_bits(best);
    }
    return bits_of(reduce_each(maxima, [](Real a, Real b) { return from_bits(higher(bits_of(a), bits_of(b))); }));
  }

//% if has.sums
  // Neighbours lie in one vector, so the blocks' vectors are summed together, and those sums are in the blocks' lanes.
  template <class Term>
  INLINE Real sum(Term term) const {
    constexpr bool WHOLE = !F::RAGGED && F::WIDTH % FRAGMENT == 0;
    constexpr int RUN = F::WIDTH % (4 * FRAGMENT) == 0 ? 4 : F::WIDTH % (2 * FRAGMENT) == 0 ? 2 : 1;  // fragments
    PairwiseSum<ceil_div(F::WIDTH, RUN * FRAGMENT)> runs;
    Real terms[RUN * VECTORS][LANES], sums[RUN * VECTORS];
    for (int block = count; block < LANES; block++)
      for (auto& term_of_each : terms) term_of_each[block] = real(0);
    NO_UNROLL for (int first = 0; first < F::WIDTH; first += RUN * FRAGMENT) {
      NO_UNROLL for (int block = 0; block < count; block++) {
        char* const address = values[block] + first * F::VALUE_BYTES;
        UNROLL for (int at = 0; at < RUN; at++) {
          const int present = WHOLE ? FRAGMENT : clamp(channels_of(block) - first - at * FRAGMENT, 0, FRAGMENT);
          Fragment x;
          read.fragment(x, address + at * FRAGMENT * F::VALUE_BYTES, present);
          UNROLL for (int v = 0; v < VECTORS; v++) {
            const Real each = term(x[v], Own{block, address + (at * VECTORS + v) * LANES * F::VALUE_BYTES});
            terms[at * VECTORS + v][block] = WHOLE ? each : lane_index() + v * LANES < present ? each : real(0);
          }
        }
      }
      NO_UNROLL for (int v = 0; v < RUN * VECTORS; v++) sums[v] = sum_of_each(terms[v]);
      runs.add(pairwise_sum<RUN * VECTORS>(sums));
    }
    return runs.total();
  }

//% endif
  INLINE Real size() const { return F::RAGGED ? to_floats(load<Int>(channels)) : real(F::WIDTH); }
};

// The addresses of up to MOST blocks.
template <int MOST>
struct Addresses {
  char* at[MOST + LANES];

  // Sets LANES of them with two vector stores, however many are wanted.
  template <int STRIDE>
  INLINE void fill(int first, char* address) {
    const auto steps = by_lane<Vec<uint64>>([](int i) { return uint64(i * STRIDE); }) + uint64(address);
    store(at + first, steps), store(at + first + LANES / 2, steps + uint64(LANES / 2 * STRIDE));
  }
};

// Blocks along rows, which wait until they fill some groups. A group's scales come from a long chain of operations, so
// all groups' are begun before any is needed.
template <class F, bool ROTATES = F::IS_ROTATED && !F::IS_STAGED>
struct ChannelBlocks {
  static constexpr int GROUPS = F::IS_STAGED ? 1 : clamp(128 / F::WIDTH, 1, 8), MOST = GROUPS * LANES;
  const Output output;
  Reader<F> reader{1};  // The blocks have one tensor scale.
  int count = 0, channels[MOST + LANES];
  Addresses<MOST> values, codes, scales, biases;

  INLINE explicit ChannelBlocks(Output output = {}) : output(output) {}

  // Takes those spans of a row of `width`. Their values may be read, and their codes written, until the next `flush`.
  INLINE void add(const RowSpan<F>& row, int64 width, int64 first, int64 end) {
    if (row.tensor_scale != reader.tensor_scale) {
      flush();
      reader = {row.tensor_scale};
    }
    constexpr int SCALE_STRIDE = F::RECORD_BYTES ? F::ROW_BYTES : F::SCALES_PER_ROW * F::SCALE_BYTES;
    for (int block = count; first < end;) {
      const RowSpan<F> span = row + first;
      values.template fill<F::WIDTH * F::VALUE_BYTES>(block, span.values);
      codes.template fill<F::ROW_BYTES>(block, span.codes);
      if constexpr (F::HAS_SCALE) scales.template fill<SCALE_STRIDE>(block, scale_address<false>(span));
      if constexpr (F::HAS_BIAS) biases.template fill<SCALE_STRIDE>(block, scale_address<true>(span));
      if constexpr (F::RAGGED) store(channels + block, integer(F::WIDTH));
      const int taken = int(min<int64>(end - first, min(LANES, MOST - block)));
      first += taken, count = block += taken;
      if constexpr (F::RAGGED) channels[block - 1] = span_channels<F>(width, first - 1);
      if (block == MOST) flush(), block = 0;
    }
  }

  NOINLINE FLATTEN void flush() {
    const int end = count;
    if (end == 0) return;
    count = 0;
    values.template fill<0>(end, values.at[0]);
    if constexpr (F::RAGGED) store(channels + end, integer(channels[0]));

    BlockGroup<F> group{{}, reader};
    Slots<decltype(F::encode(group)), GROUPS> encodings;
    NO_UNROLL for (int first = 0; first < end; first += LANES) {
      group.values = values.at + first, group.channels = channels + first, group.count = min(LANES, end - first);
      encodings.set(first / LANES, F::encode(group));
    }
    NO_UNROLL for (int first = 0; first < end; first += LANES)
      write(group.read, encodings[first / LANES], first, min(LANES, end - first));
  }

  template <class Element>
  INLINE void write(const Reader<F> read, const Encoding<Element>& encoding, int first, int blocks) const {
    constexpr bool SWAPPED = Reader<F>::CAN_SWAP;
    [[maybe_unused]] const Output to{output.streams && F::RECORD_BYTES == 0};
    NO_UNROLL for (int lane = 0; lane < blocks; lane++) {
      const int block = first + lane, scale = encoding.scales[lane], bias = encoding.biases[lane];
      char *const from = values.at[block], *const row = codes.at[block];
      if constexpr (F::HAS_SCALE) __builtin_memcpy(scales.at[block], &scale, F::SCALE_BYTES);
      if constexpr (F::HAS_BIAS) __builtin_memcpy(biases.at[block], &bias, F::SCALE_BYTES);
      Bytes nibbles = {};
      for_fragments<F, 2>(F::RAGGED ? channels[block] : F::WIDTH, [&](int channel, int present) INLINE_LAMBDA {
        if (!F::IS_STAGED) __builtin_prefetch(from + channel * F::VALUE_BYTES + PREFETCH_BYTES);
        Fragment x;
        read.template fragment<SWAPPED>(x, from + channel * F::VALUE_BYTES, present);
        UNROLL for (int v = 0; v < VECTORS; v++) x[v] = encoding.element(x[v], typename BlockGroup<F>::Own{lane});
//% if has.codes_in_order
        if constexpr (!HAS_SPLIT_NIBBLES<F>) write_codes<F, SWAPPED>(to, row + code_byte<F>(channel), x, present);
//% else
        static_assert(HAS_SPLIT_NIBBLES<F>);
//% endif
        if constexpr (HAS_SPLIT_NIBBLES<F>) {  // The record's two fragments go into the same bytes.
          nibbles |= Bytes(Vec<uint16, 8>(nearest_codes<F, SWAPPED>(x)) << code_bit<F>(channel) % 8);
          if (channel > 0) store(row + code_byte<F>(channel), nibbles);
        }
      });
    }
  }
};
