/*# Needs cuda/warp_rows.h, and `wgmma_widths`: the numbers of columns that the kernel's products have. #*/
//% macro accumulators(width)
//% for row in range(width // 2) | batch(16)
      "/*% for i in row %*/${"{" if i == 0 else ""}%${i}${"}" if i == width // 2 - 1 else ""}, /*% endfor %*/"
//% endfor
//% endmacro
//% macro sums(width)
//% for row in range(width // 8) | batch(8)
      ${":" if loop.first else " "} SUMS(d[${row | join("]), SUMS(d[")}])${"" if loop.last else ","}
//% endfor
//% endmacro
// ---- Products by a warpgroup, from swizzled tiles (cuda/hopper/wgmma.h)
//
// Four warps multiply 64 rows together, and go on while the tensor cores work. Each warp has 16 of the rows, and holds
// its part of A and of the sums as it would for `mma`.

constexpr int WARPGROUP_SIZE = 128, WARPGROUP_ROWS = 64;

// The shuffle shows ptxas that this is uniform in a warp. ptxas serialises any wgmma under a branch that may diverge.
INLINE int warpgroup_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_SIZE, 0); }

// Each thread starts with this many registers: an SM's, divided among three warpgroups, in multiples of eight.
constexpr int EVEN_REGISTERS = 65536 / (3 * WARPGROUP_SIZE) / 8 * 8;

// A warpgroup gives registers to the block's pool, or waits until it can take them.
template <int COUNT> INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A barrier for some of a block's warps. Number 0 is __syncthreads's.
template <int NUMBER, int THREADS>
struct NamedBarrier {
  static INLINE void sync() { asm volatile("bar.sync %0, %1;" ::"n"(NUMBER), "n"(THREADS) : "memory"); }

  static INLINE bool any(bool holds) {
    uint32 found = holds;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
                 : "+r"(found) : "n"(NUMBER), "n"(THREADS) : "memory");
    return found;
  }
};

// wgmma reads shared memory through the async proxy, so this must come between a store and the wgmma that needs it.
INLINE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The consumers bring q to where wgmma takes it, and wait for each other.
template <class Consumers, class Tile>
INLINE void stage_q(Tile& q, const Args& args, const RowTile& tile) {
  if (tile.keys.begin < tile.keys.end) load_q<Consumers>(q, args, tile);
  cp_async_commit();
  cp_async_wait<0>();
  proxy_fence();
  NamedBarrier<1, Consumers::THREADS>::sync();
}

// Where an operand lies in shared memory, in units of 16 bytes.
struct Descriptor {
  uint32 start_and_leading, stride_and_swizzle;

  INLINE Descriptor operator+(int bytes) const { return {start_and_leading + bytes / 16, stride_and_swizzle}; }
  INLINE uint64 bits() const { return uint64(stride_and_swizzle) << 32 | start_and_leading; }
};

// 16-bit rows, cut into panels of 64 channels. A row's eight vectors in a panel are permuted by the row's number, so
// that both eight vectors of a row and one vector of eight rows fill the banks.
template <int ROWS, int CHANNELS>
struct alignas(1024) SwizzledTile {
  static constexpr int PANELS = CHANNELS / 64, VECTORS = CHANNELS / 8, PANEL_BYTES = 128 * ROWS;
  static_assert(CHANNELS % 64 == 0 && ROWS % 8 == 0);
  uint4 panels[PANELS][ROWS][8];

  INLINE uint4& at(uint32 row, uint32 vector) { return panels[vector / 8][row][(vector ^ row) % 8]; }
  INLINE uint32 address(int row, int vector) { return shared_address(&at(row, vector)); }

  // For a product that sums over channels: 16 of them, of the rows from first_row on.
  INLINE Descriptor channels(int step, int first_row = 0) const {
    return corner(16) + 128 * first_row + step_bytes(step);
  }
  static CONSTEXPR int step_bytes(int step) { return step / 4 * PANEL_BYTES + step % 4 * 32; }

  // For a TRANSPOSED operand, whose product sums over rows: 16 of them, of the panels from first_panel on.
  INLINE Descriptor rows(int step, int first_panel = 0) const {
    return corner(PANEL_BYTES) + PANEL_BYTES * first_panel + ROW_STEP_BYTES * step;
  }
  static constexpr int ROW_STEP_BYTES = 16 * 128;

 private:
  // Groups of eight rows are 1,024 bytes apart, and have the 128-byte swizzle. An address's top bit adds nothing to
  // that, but ptxas would load a constant anew for each product. A latent's many would not fit the registers.
  INLINE Descriptor corner(uint32 leading) const {
    const uint32 address = shared_address(this);
    return {address / 16 % 0x4000 | leading / 16 << 16, (1024 / 16 | 1 << 30) + (Spec::V_IN_K ? 0 : address >> 31)};
  }
};

// The shared memory after the scheduler's, from byte 1,024 on, where a swizzle may begin.
template <class T>
INLINE T& swizzled_shared_memory() {
  extern __shared__ __align__(1024) char aligned_shared[];
  static_assert(SCHEDULER_BYTES <= 1024);
  return *reinterpret_cast<T*>(aligned_shared + 1024);
}

// Gives the block's first THREADS the same object, by an address that ptxas cannot trace. Once divergent code has used
// an address, ptxas keeps it out of the uniform registers, with all the descriptors that follow from it.
template <int THREADS, class T>
INLINE T& uniform(T& shared) {
  const uint32 address = __shfl_sync(ALL_LANES, shared_address(&shared) + threadIdx.x / THREADS, 0);
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// The compiler does not know that a product is still under way. This keeps it from moving any use of these registers
// across the fence before the product, or the wait after it.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(uint32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class T, int COUNT>
INLINE void pin(T (&items)[COUNT]) {
  UNROLL for (T& item : items) pin(item);
}

// A group of products begins with a fence for the registers that it uses, and ends with a commit.
template <class... Registers>
INLINE void wgmma_fence(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of the newest groups are under way. The registers are those of the others.
template <int PENDING, class... Registers>
INLINE void wgmma_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(registers), ...);
}

// d[64 x N] = a[64 x 16] b[16 x N], plus d if it `adds`. The operands have q's type.
#define SUMS(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
//% set ptx = "f16" if spec.dtype == "float16" else "bf16"
//% for width in wgmma_widths | unique
//% set n = width // 2
${""}
template <bool TRANSPOSED = false>
INLINE void wgmma(float (&d)[${width // 8}][4], Descriptor a, Descriptor b, bool adds = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %${n + 2}, 0; wgmma.mma_async.sync.aligned.m64n${width}k16.f32.${ptx}.${ptx} "
${accumulators(width)}      "%${n}, %${n + 1}, p, 1, 1, 0, %${n + 3};}"
${sums(width)}      : "l"(a.bits()), "l"(b.bits()), "r"(uint32(adds)),
        "n"(int(TRANSPOSED)));
}

template <bool TRANSPOSED = false>
INLINE void wgmma(float (&d)[${width // 8}][4], const uint32 (&a)[4], Descriptor b, bool adds = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %${n + 5}, 0; wgmma.mma_async.sync.aligned.m64n${width}k16.f32.${ptx}.${ptx} "
${accumulators(width)}      "{%${n}, %${n + 1}, %${n + 2}, %${n + 3}}, %${n + 4}, p, 1, 1, %${n + 6};}"
${sums(width)}      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(uint32(adds)),
        "n"(int(TRANSPOSED)));
}
//% endfor
#undef SUMS
