/*# Needs cpu/spans.h. #*/
// ---- From lanes to a bit stream (cpu/packing.h)

using Codes = Int[VECTORS];  // Each of a fragment's codes is in the low bits of its lane.
using Shorts = Vec<int16, FRAGMENT>;

// Each of these narrows with saturation. Only `in_order` is sure to leave the lanes in their order.
//% if target.arch == "neon"
INLINE Shorts shorts(const Codes& x) {
  Vec<int16> halves[2];
  UNROLL for (int h = 0; h < 2; h++)
    asm("sqxtn %0.4h, %1.4s\n\tsqxtn2 %0.8h, %2.4s" : "=&w"(halves[h]) : "w"(x[2 * h]), "w"(x[2 * h + 1]));
  return load<Shorts>(halves);
}
//% else
INLINE Shorts shorts(const Codes& x) {
  Shorts result;
//% if target.lanes == 16
  asm("vpmovsdw %1, %0" : "=v"(result) : "v"(x[0]));
//% else
  asm("vpackssdw %2, %1, %0" : "=x"(result) : "x"(x[0]), "x"(x[1]));
//% endif
  return result;
}
//% endif
//% for name, x86, neon in [("signed_bytes", "vpacksswb", "sqxtn"), ("unsigned_bytes", "vpackuswb", "sqxtun")]

INLINE Bytes ${name}(Shorts x) {
  Bytes bytes;
//% if target.arch == "neon"
  Vec<int16> halves[2];
  store(halves, x);
  asm("${neon} %0.8b, %1.8h\n\t${neon}2 %0.16b, %2.8h" : "=&w"(bytes) : "w"(halves[0]), "w"(halves[1]));
//% else
  asm("vextracti128 $1, %1, %0\n\t${x86} %0, %x1, %0" : "=&x"(bytes) : "x"(x));
//% endif
  return bytes;
}
//% endfor

// AVX2 packs within each half of a vector, which swaps a fragment's second and third quarters.
constexpr bool PACKING_SWAPS = LANES == 8;

INLINE Bytes in_order(Bytes packed) {
  if constexpr (!PACKING_SWAPS) return packed;
  const auto quarters = Vec<uint32, 4>(packed);
  return Bytes(shuffle(quarters, quarters, [](int i) { return i / 2 + i % 2 * 2; }));
}

// The same swap, on lanes that are still wide.
INLINE void swap_quarters(Codes& x) {
  const Int a = x[0], b = x[VECTORS - 1];
  x[0] = shuffle(a, b, [](int i) { return i % 4 + i / 4 % 2 * LANES; });
  x[VECTORS - 1] = shuffle(a, b, [](int i) { return (i % 4 + 4) % LANES + i / 4 % 2 * LANES; });
}

INLINE Bytes low_bytes(const Codes& x) {
  Codes low;
  UNROLL for (int v = 0; v < VECTORS; v++) low[v] = x[v] & 0xff;
  return in_order(unsigned_bytes(shorts(low)));
}

// Every SIZE bytes of `fields` hold BITS bits of the stream, and zeros. Neighbours are joined until they fill bytes.
template <int BITS, int SIZE = 1>
INLINE Bytes close_gaps(Bytes fields) {
  if constexpr (BITS % 8 == 0) {
    return shuffle(fields, fields, [](int i) { return (i / (BITS / 8) * SIZE + i % (BITS / 8)) % 16; });
  } else {
    const auto join = [](auto pairs) {
      constexpr auto ONES = decltype(pairs[0] + 0u)((1 << BITS) - 1);
      return Bytes((pairs & ONES) | pairs >> 8 * SIZE << BITS);
    };
    if constexpr (SIZE == 4) fields = join(Vec<uint64, 2>(fields));
//% if target.arch == "neon"
    else if constexpr (SIZE == 2) fields = join(Vec<uint32, 4>(fields));
    else fields = join(Vec<uint16, 8>(fields));
//% else
    else if constexpr (SIZE == 1)
      asm("vpmaddubsw %0, %1, %0" : "+x"(fields) : "x"(uint16(1 | 256 << BITS) + Vec<uint16, 8>{}));
    else asm("vpmaddwd %1, %0, %0" : "+x"(fields) : "x"(int32(1 | 65536u << BITS % 16) + Vec<int32, 4>{}));
//% endif
    return close_gaps<2 * BITS, 2 * SIZE>(fields);
  }
}

// Writes the first `count` of a fragment's codes, each of which has a byte with nothing else in it.
template <int BITS>
INLINE void write_stream(const Output& output, char* address, Bytes codes, int count) {
  output.write(address, close_gaps<BITS>(codes), count * BITS / 8);
}

//% if has.wide_codes or has.token_blocks
template <int BITS>
INLINE void write_stream(const Output& output, char* address, const Codes& codes, int count) {
  if constexpr (BITS == 32) {
    output.write(address, codes, 4 * count);
  } else if constexpr (BITS == 16) {
    Halves halves[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) halves[v] = narrow(Uints(codes[v]));
    output.write(address, halves, 2 * count);
  } else {
    write_stream<8>(output, address, low_bytes(codes), count);
  }
}
//% endif
