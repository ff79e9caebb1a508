/*# Needs cpu/spans.h. #*/
// ---- From lanes to a bit stream (cpu/packing.h)

using Codes = Int[VECTORS];  // Each of a fragment's codes is in the low bits of its lane.

INLINE Bytes low_bytes(const Codes& x) {
//% if target.lanes == 16
  Bytes bytes;
  asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(x[0]));  // g++ 12 would move them one by one.
  return bytes;
//% elif target.lanes == 8
  // Only the last step crosses between the vector's halves. g++ would do so three times.
  const Vec<uint8> pairs = Vec<uint8>(pair_of(x[0], x[1]));
  const auto quads = Uints(shuffle(pairs, pairs, [](int i) { return i / 16 * 16 + i % 4 * 4 + i % 8 / 4 * 2; }));
  Bytes bytes;
  asm("vextracti128 $1, %1, %0\n\tvpunpckldq %0, %x1, %0" : "=&x"(bytes) : "x"(quads));
  return bytes;
//% else
  const auto evens = [](auto a, auto b) { return shuffle(a, b, [](int i) { return 2 * i; }); };
  using Words = Vec<uint16>;
  return evens(Bytes(evens(Words(x[0]), Words(x[1]))), Bytes(evens(Words(x[2]), Words(x[3]))));
//% endif
}

// Every SIZE bytes of `fields` begin with BITS bits of the stream. Neighbours are joined until they fill whole bytes.
template <int BITS, int SIZE = 1>
INLINE Bytes close_gaps(Bytes fields) {
  if constexpr (BITS % 8 == 0) {
    return shuffle(fields, fields, [](int i) { return (i / (BITS / 8) * SIZE + i % (BITS / 8)) % 16; });
  } else {
    const auto join = [](auto pairs) {
      constexpr auto ONES = decltype(pairs[0] + 0u)((1 << BITS) - 1);
      return Bytes((pairs & ONES) | (pairs >> 8 * SIZE & ONES) << BITS);
    };
    if constexpr (SIZE == 1) fields = join(Vec<uint16, 8>(fields));
    else if constexpr (SIZE == 2) fields = join(Vec<uint32, 4>(fields));
    else fields = join(Vec<uint64, 2>(fields));
    return close_gaps<2 * BITS, 2 * SIZE>(fields);
  }
}

template <int BITS>
INLINE void write_stream(const Output& output, char* address, const Codes& codes, int count) {
  if constexpr (BITS == 32) {
    output.write(address, codes, 4 * count);
  } else if constexpr (BITS == 16) {
    Halves halves[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) halves[v] = narrow(Uints(codes[v]));
    output.write(address, halves, 2 * count);
  } else {
    output.write(address, close_gaps<BITS>(low_bytes(codes)), count * BITS / 8);
  }
}
