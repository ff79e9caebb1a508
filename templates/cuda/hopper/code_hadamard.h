/*# Needs cuda/vectors.h. #*/
// ---- The Hadamard transform of a row's bare codes, in integers (cuda/hopper/code_hadamard.h)
//
// Two neighbouring lanes hold a row, with a byte for each code. A lane first combines its own vectors, four bytes at a
// time. The tensor cores then do the levels within a vector, and the one between the lanes. Nothing is rounded.

template <class F>
struct CodeHadamard {
  static constexpr int VECTORS = F::WIDTH / VECTOR / 2;  // A lane holds this many.
  static constexpr int LARGEST_SUM = VECTORS * ((1 << min(F::BITS, 8)) - 1);
  static constexpr bool FITS = LARGEST_SUM < 256 && (VECTORS & VECTORS - 1) == 0;
  // Conversions are slow. An integer sum that starts from this float's bits reads as the float MAGIC + sum.
  static constexpr float MAGIC = 0x1.8p23f;
  uint32 words[2][VECTORS];

  template <class Codes>
  INLINE void set(int v, const Codes& codes) {
    constexpr uint32 ONES = (1 << F::BITS) - 1, FLIP = IS_SIGNED ? 0x01010101u << (F::BITS - 1) : 0;
    UNROLL for (int w = 0; w < 2; ++w) {
      uint32 word = codes.from(channel(w, 0) * F::BITS, F::BITS == 4 ? 32 - 4 * w : 4 * F::BITS);
      if constexpr (F::BITS != 4) {
        word = prmt(word, word >> 2 * F::BITS, 0x5410);
        word = blend(twice(0xff), word, word << (8 - F::BITS));
      }
      words[w][v] = and_xor(word, 0x01010101 * ONES, FLIP | (v == 0 ? 0x01010101u * MIDDLE : 0));
    }
  }

  // Bytes may borrow from each other on the way, since each ends between 0 and 255.
  INLINE void combine_vectors() {
    UNROLL for (auto& x : words) {
      UNROLL for (int i = 0; i < VECTORS; i += 4) combine_four(x[i], x[i + 1], x[i + 2], x[i + 3]);
      UNROLL for (int apart = 4; apart < VECTORS; apart *= 2)
        UNROLL for (int i = 0; i < VECTORS; ++i)
          if (!(i & apart)) combine_two(x[i], x[i + apart]);
      x[0] -= 0x01010101u * MIDDLE;  // The plain sum needs the whole byte.
    }
  }

  // Vectors v and v + 1 of the result, each item plus MAGIC. The whole warp must call this.
  INLINE void finish(int v, float (&x)[2][VECTOR]) const {
    UNROLL for (int n = 0; n < VECTOR / 2; ++n) {
      uint32 sums[4];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
          " {%10, %10, %10, %10};"
          : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
          : "r"(words[0][v]), "r"(words[0][v + 1]), "r"(words[1][v]), "r"(words[1][v + 1]), "r"(signs(0, n)),
            "r"(signs(1, n)), "r"(__float_as_uint(MAGIC)));
      UNROLL for (int i = 0; i < 4; ++i) x[i / 2][2 * n + i % 2] = __uint_as_float(sums[i]);
    }
    // A constant in all the bytes turns into the first lane's first item.
    const float is_first = lane_index() % 2 == 0;
    UNROLL for (int i = 0; i < 2; ++i) x[i][0] = fmaf(is_first, -excess(v + i), x[i][0]);
  }

 private:
  static constexpr bool IS_SIGNED = F::ELEMENT == Element::SIGNED;
  static constexpr int MIDDLE = 128;  // From vector 0 this reaches every result, and keeps differences positive.

  // A mask picks every other nibble.
  static CONSTEXPR int channel(int word, int byte) { return F::BITS == 4 ? 2 * byte + word : 4 * word + byte; }

  // What the 16 bytes of two lanes' vector v hold beyond their elements' sums.
  static CONSTEXPR int excess(int v) {
    constexpr float ZERO = F::ZERO + F::HALF + (IS_SIGNED ? 1 << (F::BITS - 1) : 0);
    return v == 0 ? int(ZERO * F::WIDTH) : MIDDLE * 2 * VECTOR;
  }

  // A row of mma's A has two keys, so B is two Hadamard matrices on a diagonal. Column c of product n goes to lane
  // c / 2 of the four, as its channel 2n + c % 2.
  static INLINE uint32 signs(int word, int n) {
    const int from = lane_index() % 4, column = lane_index() / 4, to = column / 2;
    uint32 even = 0, odd = 0;
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      even |= (__popc(channel(word, byte) & 2 * n) % 2 ? 0xffu : 1) << 8 * byte;
      odd |= (__popc(channel(word, byte) & (2 * n + 1)) % 2 ? 0xffu : 1) << 8 * byte;
    }
    return from / 2 != to / 2 ? 0 : (column % 2 ? odd : even) ^ (from & to & 1 ? 0xfefefefe : 0);
  }

  static INLINE void combine_two(uint32& a, uint32& b) {
    const uint32 sum = a + b;
    b = a - b, a = sum;
  }

  // An addition takes three terms, so two levels need only six. The compiler would regroup them into eight.
  static INLINE void combine_four(uint32& a, uint32& b, uint32& c, uint32& d) {
    asm("{.reg .b32 p, q, c, d; add.u32 p, %0, %1; sub.u32 q, %0, %1; mov.b32 c, %2; mov.b32 d, %3;"
        " add.u32 %0, p, c; add.u32 %0, %0, d; add.u32 %1, q, c; sub.u32 %1, %1, d;"
        " sub.u32 %2, p, c; sub.u32 %2, %2, d; sub.u32 %3, q, c; add.u32 %3, %3, d;}"
        : "+r"(a), "+r"(b), "+r"(c), "+r"(d));
  }
};
