// ---- PTX instructions (cuda/ptx.h)

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int WARP_SIZE = 32;
constexpr uint32 ALL_LANES = 0xffffffffu;

INLINE int lane_index() { return threadIdx.x % WARP_SIZE; }
INLINE int warp_index() { return threadIdx.x / WARP_SIZE; }
INLINE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

// (x & mask) | bits, in one instruction even where both are constants.
INLINE uint32 and_or(uint32 x, uint32 mask, uint32 bits) {
  uint32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// (x & mask) ^ bits
INLINE uint32 and_xor(uint32 x, uint32 mask, uint32 bits) {
  uint32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// Each nibble of the selector picks one of the eight bytes of (low, high); its top bit asks for that byte's sign.
INLINE uint32 prmt(uint32 low, uint32 high, uint32 selector) {
  uint32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Conversions are slow. A byte at the end of 2^23's mantissa adds its value. Flipping its sign makes it unsigned.
INLINE float signed_byte(uint32 word, int index) {
  return float_from_bits(prmt(word ^ 0x80808080, 0x4b000000, 0x7440 + index)) - (0x1p23f + 128);
}

INLINE float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2e-7 of tanh(x), which a cap of 50 turns into 1e-5 of a score; tanh.approx would give 2e-2. The error is
// absolute, so small arguments take the series: under a very large cap they are all small.
INLINE float fast_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
  return square < 0.02f ? series : fmaf(reciprocal(ex2(x * (2 * LOG2_E)) + 1), -2.0f, 1.0f);
}

// Correctly rounded, never fused, and keeping the subnormals that CuPy's -ftz=true flushes in plain arithmetic.
INLINE float ieee_multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float ieee_add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Over the lanes whose indices differ only in the bits from FIRST up to, but without, LAST. Every lane gets the result.
template <int FIRST = 1, int LAST = WARP_SIZE>
INLINE float warp_max(float x) {
  UNROLL for (int bit = FIRST; bit < LAST; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

template <int FIRST = 1, int LAST = WARP_SIZE>
INLINE float warp_sum(float x) {
  UNROLL for (int bit = FIRST; bit < LAST; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}
//% if target.capability >= 80

// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory.
template <int BYTES>
INLINE void cp_async(uint32 to, const void* from) {
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
}

// Unless `wanted`, reads nothing and writes zeros.
template <int BYTES>
INLINE void cp_async(uint32 to, const void* from, bool wanted) {
  const int size = wanted ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(size)
                 : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's newest groups are still in flight.
template <int PENDING>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads 8x8 matrices of 16-bit items, one into each register. Lanes 8i to 8i + 7 point to the rows of matrix i. Lane l
// gets items 2(l % 4) and 2(l % 4) + 1 of row l / 4, or with `_trans` of column l / 4.
//% for name, suffix in [("ldmatrix", ""), ("ldmatrix_trans", ".trans")]
INLINE void ${name}(uint32 (&r)[4], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4${suffix}.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

INLINE void ${name}(uint32 (&r)[2], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2${suffix}.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[0]), "=r"(r[1]) : "r"(row) : "memory");
}

//% endfor
${""}
// Transposes the 8x8 matrix that a warp holds in one register.
INLINE uint32 movmatrix(uint32 x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

// c[16x8] += a[16x16] b[16x8]. With g = lane / 4 and t = 2 (lane % 4), a register holds columns (of b, rows) t, t + 1:
//   a[0]: row g   a[1]: row g + 8   a[2], a[3]: the same, 8 columns on   b0: column g   b1: the same, 8 rows on
//   c[0], c[1]: row g, columns t and t + 1   c[2], c[3]: row g + 8
template <Type TYPE>
INLINE void mma(float (&c)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
//% for type, ptx in [("FLOAT16", "f16"), ("BFLOAT16", "bf16")]
  if constexpr (TYPE == Type::${type})
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.${ptx}.${ptx}.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
//% endfor
}
//% endif
