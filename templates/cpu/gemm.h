/*# Needs cpu/vector.h. #*/
// ---- Matrix products in registers (cpu/gemm.h)
//
// A Dot says what a lane of an operand holds: DEPTH values, which one instruction multiplies and adds together. It
// may need SCRATCH registers for that.

struct Float32Dot {
  using Sums = Floats;
  static constexpr int DEPTH = 1, SCRATCH = 0;
  static INLINE Floats broadcast(const float* x) { return splat(*x); }
  static INLINE Floats pack(const Floats* x) { return *x; }
  static INLINE void add(Floats& sum, Floats a, Floats b) { add_product(sum, a, b); }
};
//% if "bf16" in target.features

struct BFloat16Dot : Float32Dot {
  static constexpr int DEPTH = 2;

  static INLINE Floats pack(const Floats* x) {
    Vec<uint16> halves;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(x[0]), "v"(x[1]));
    return Floats(shuffle(halves, halves, [](int i) { return i / 2 + i % 2 * LANES; }));
  }

  static INLINE void add(Floats& sum, Floats a, Floats b) { asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
};
//% endif

// A fragment is the part of a product that is in registers: up to this many vectors of rows, by this many columns.
constexpr int FRAGMENT_VECTORS = 3, COLUMNS = min(REGISTERS / 4, LANES);

// sums[n][i] += a[n][step] * b[i * ACROSS + step * ALONG], for each step from `begin` up to `end`. They go in twos.
template <class Dot, int ACROSS, int ALONG, int VECTORS, int LENGTH>
INLINE void gemm(typename Dot::Sums (&sums)[VECTORS][COLUMNS], const Floats (*a)[LENGTH], const float* b, int begin,
                 int end) {
  // A vector of `a` that finds no register is read anew for each column, which costs no instruction.
  constexpr int HELD = min(VECTORS, REGISTERS - VECTORS * COLUMNS - 1 - Dot::SCRATCH);
  const Floats *rows = *a + begin, *const last = *a + end;
  b += begin * ALONG;
  do {
    UNROLL for (int step = 0; step < 2; step++) {
      Floats x[HELD];
      UNROLL for (int n = 0; n < HELD; n++) x[n] = rows[n * LENGTH + step];
      UNROLL for (int i = 0; i < COLUMNS; i++) {
        const Floats y = Dot::broadcast(b + i * ACROSS + step * ALONG);
        UNROLL for (int n = 0; n < HELD; n++) Dot::add(sums[n][i], x[n], y);
        if constexpr (HELD < VECTORS)
          UNROLL for (int n = HELD; n < VECTORS; n++) Dot::add_from(sums[n][i], rows + n * LENGTH + step, y);
      }
    }
    b += 2 * ALONG;
  } while ((rows += 2) != last);
}

// Calls visit(Constant<count>), for a count from 1 to MOST.
template <int MOST, class Visit>
INLINE void with_constant(int count, Visit visit) {
  if (count == MOST) visit(Constant<MOST>{});
  else if constexpr (MOST > 1) with_constant<MOST - 1>(count, visit);
}
