/*# Needs cpu/vector.h. #*/
// ---- Matrix products in registers (cpu/products.h)
//
// A cell is one lane of an operand: a float32, or two bfloat16 that are multiplied and added together.

constexpr int PANEL = 3, SCALARS = ${scalars};  // the tile of sums, in vectors by broadcast cells
//% if schedule.method == "bfloat16"
constexpr int DEPTH = 2;  // values in a cell

INLINE Floats cells_of(const Floats* x) {
  Vec<uint16> halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(x[0]), "v"(x[1]));
  return Floats(shuffle(halves, halves, [](int i) { return i / 2 + i % 2 * LANES; }));
}

INLINE void add_cells(Floats& sum, Floats a, Floats b) { asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
//% else
constexpr int DEPTH = 1;  // values in a cell

INLINE Floats cells_of(const Floats* x) { return *x; }
INLINE void add_cells(Floats& sum, Floats a, Floats b) { add_product(sum, a, b); }
//% endif

// sums[n][i] += vectors[n][step] * cells[i * ACROSS + step * ALONG], for each step from `begin` up to `end`.
template <int ACROSS, int ALONG, int VECTORS, int LENGTH>
INLINE void multiply(Floats (&sums)[VECTORS][SCALARS], const Floats (*vectors)[LENGTH], const float* cells, int begin,
                     int end) {
  _Pragma("GCC unroll 2") for (int64 step = begin; step < end; step++) {
    Floats x[VECTORS];
    UNROLL for (int n = 0; n < VECTORS; n++) x[n] = vectors[n][step];
    UNROLL for (int i = 0; i < SCALARS; i++) {
      const Floats cell = splat(cells[i * ACROSS + step * ALONG]);
      UNROLL for (int n = 0; n < VECTORS; n++) add_cells(sums[n][i], x[n], cell);
    }
  }
}

// Calls visit(Constant<count>), for a count from 1 to MOST.
template <int MOST, class Visit>
INLINE void with_constant(int count, Visit visit) {
  if (count == MOST) visit(Constant<MOST>{});
  else if constexpr (MOST > 1) with_constant<MOST - 1>(count, visit);
}
