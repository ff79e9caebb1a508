/*# Needs cuda/fragments.h. #*/
// ---- Reading and writing a fragment's bytes (cuda/bytes.h)

// SIZE bytes in registers. Every position must be known at compile time.
template <int SIZE>
struct Bytes {
  static constexpr int WIDEST = min(SIZE & -SIZE, 16);  // This is the widest access that divides them.
  uint32 words[ceil_div(SIZE, 4)] = {};

  INLINE uint32 get(int bit, int bits) const {
    const uint32 low = words[bit / 32] >> bit % 32;
    return (bit % 32 + bits > 32 ? low | words[bit / 32 + 1] << (32 - bit % 32) : low) & ~0u >> (32 - bits);
  }

  // The bits must still be zero.
  INLINE void put(int bit, int bits, uint32 field) {
    field &= ~0u >> (32 - bits);
    words[bit / 32] |= field << bit % 32;
    if (bit % 32 + bits > 32) words[bit / 32 + 1] |= field >> (32 - bit % 32);
  }

  // The first `count` bytes, WIDTH at a time.
  template <int WIDTH>
  INLINE void read(const char* address, int count = SIZE) {
    UNROLL for (int at = 0; at < SIZE; at += WIDTH) {
      uint32* word = words + at / 4;
      if (at >= count) continue;
      if constexpr (WIDTH == 16) {
        const uint4 loaded = load<uint4>(address + at);
        word[0] = loaded.x, word[1] = loaded.y, word[2] = loaded.z, word[3] = loaded.w;
      } else if constexpr (WIDTH == 8) {
        const uint2 loaded = load<uint2>(address + at);
        word[0] = loaded.x, word[1] = loaded.y;
      } else if constexpr (WIDTH == 4) {
        word[0] = load<uint32>(address + at);
      } else {
        put(8 * at, 8 * WIDTH, WIDTH == 2 ? load<uint16>(address + at) : load<uint8>(address + at));
      }
    }
  }

  template <int WIDTH>
  INLINE void write(char* address, int count = SIZE) const {
    UNROLL for (int at = 0; at < SIZE; at += WIDTH) {
      const uint32* word = words + at / 4;
      if (at >= count) continue;
      if constexpr (WIDTH == 16) store<uint4>(address + at, {word[0], word[1], word[2], word[3]});
      else if constexpr (WIDTH == 8) store<uint2>(address + at, {word[0], word[1]});
      else if constexpr (WIDTH == 4) store<uint32>(address + at, word[0]);
      else if constexpr (WIDTH == 2) store<uint16>(address + at, get(8 * at, 16));
      else store<uint8>(address + at, get(8 * at, 8));
    }
  }
};

// These access global memory directly: as widely as possible, or WIDTH bytes at a time if short or misaligned.
template <int SIZE, int WIDTH>
INLINE Bytes<SIZE> read_alone(const char* address, int count) {
  constexpr int WIDEST = Bytes<SIZE>::WIDEST;
  Bytes<SIZE> bytes;
  if (count == SIZE && uint64(address) % WIDEST == 0) bytes.template read<WIDEST>(address);
  else if (count > 0) bytes.template read<WIDTH>(address, count);
  return bytes;
}

template <int WIDTH, int SIZE>
INLINE void write_alone(char* address, int count, const Bytes<SIZE>& bytes) {
  constexpr int WIDEST = Bytes<SIZE>::WIDEST;
  if (count == SIZE && uint64(address) % WIDEST == 0) bytes.template write<WIDEST>(address);
  else if (count > 0) bytes.template write<WIDTH>(address, count);
}

// Where a warp's vectors lie end to end, they pass through shared memory. Whatever their size, global memory then sees
// only consecutive 16-byte accesses.
template <int SIZE>
struct Coalescer {
  static constexpr int QUADS = WARP_SIZE * SIZE / 16;
  const int lane = threadIdx.x % WARP_SIZE;

  INLINE uint4* buffer() const {
    __shared__ uint4 buffers[THREADS / WARP_SIZE][QUADS];
    return buffers[threadIdx.x / WARP_SIZE];
  }

  INLINE char* vector() const { return reinterpret_cast<char*>(buffer()) + lane * SIZE; }

  // Where the warp's run of vectors begins, or null if there is none.
  INLINE uint4* run(const char* address, int count) const {
    const uint64 start = uint64(address) - lane * SIZE, first = __shfl_sync(ALL_LANES, start, 0);
    const bool joined = __all_sync(ALL_LANES, count == SIZE && start == first && start % 16 == 0);
    return joined ? reinterpret_cast<uint4*>(const_cast<char*>(address) - lane * SIZE) : nullptr;
  }

  INLINE void copy(uint4* to, const uint4* from) const {
    UNROLL for (int first = 0; first < QUADS; first += WARP_SIZE)
      if (first + lane < QUADS) to[first + lane] = from[first + lane];
  }
};

template <class F, int SIZE> constexpr bool IS_WORTH_COALESCING = F::VECTORS == 1 && SIZE != 16;

// These two are called by whole warps.
template <class F, int SIZE, int WIDTH>
INLINE Bytes<SIZE> read_together(const char* address, int count) {
  if constexpr (IS_WORTH_COALESCING<F, SIZE>) {
    const Coalescer<SIZE> coalescer;
    if (const uint4* run = coalescer.run(address, count)) {
      __syncwarp();  // The warp's last span may have used the buffer.
      coalescer.copy(coalescer.buffer(), run);
      __syncwarp();
      Bytes<SIZE> bytes;
      bytes.template read<Bytes<SIZE>::WIDEST>(coalescer.vector());
      return bytes;
    }
  }
  return read_alone<SIZE, WIDTH>(address, count);
}

template <class F, int WIDTH, int SIZE>
INLINE void write_together(char* address, int count, const Bytes<SIZE>& bytes) {
  if constexpr (IS_WORTH_COALESCING<F, SIZE>) {
    const Coalescer<SIZE> coalescer;
    if (uint4* run = coalescer.run(address, count)) {
      __syncwarp();  // Values and codes of one size share a buffer.
      bytes.template write<Bytes<SIZE>::WIDEST>(coalescer.vector());
      __syncwarp();
      return coalescer.copy(run, coalescer.buffer());
    }
  }
  write_alone<WIDTH>(address, count, bytes);
}
