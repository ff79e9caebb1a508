/*# Needs common/spans.h and cuda/ptx.h. #*/
// ---- A thread's share of a span, and how its bytes move (cuda/shares.h)

// LANES neighbouring threads share a span. Each takes PIECES runs of PIECE consecutive channels.
constexpr int THREADS = ${block_threads};
constexpr int LANES = ${threads.lanes}, PIECES = ${threads.pieces}, PIECE = ${threads.piece};
constexpr int CODE_BYTES = F::HEADER_BYTES + PIECE * F::BITS / 8;  // of a piece; a record is one

CONSTEXPR int code_bit(int channel) {
  const bool in_halves = F::RECORD_BYTES > 0 && F::BITS == 4;
  return 8 * F::HEADER_BYTES + (in_halves ? channel % 16 * 8 + channel / 16 * 4 : channel * F::BITS);
}

struct Share {
  Span span;
  int lane, channels;  // of the span; none for a thread with nothing to do

  INLINE explicit Share(const Args& args) : lane(threadIdx.x % LANES) {
    int64 row = (uint64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
    const int64 at = peel(row, uint64(args.width + F::WIDTH - 1) / F::WIDTH);
    span = first_span(args, row) + at;
    channels = span.tokens == 0 ? 0 : RAGGED ? min<int64>(F::WIDTH, args.width - at * F::WIDTH) : F::WIDTH;
  }

  INLINE int first_channel(int p) const { return (p * LANES + lane) * PIECE; }
  INLINE int count(int p) const { return clamp(channels - first_channel(p), 0, PIECE); }
  INLINE char* values(int p) const { return span.values + int64(first_channel(p)) * VALUE_BYTES; }
  INLINE char* codes(int p) const { return span.codes + first_channel(p) / 8 * F::BITS; }
  INLINE int code_bytes(int p) const { return count(p) == PIECE ? CODE_BYTES : count(p) * F::BITS / 8; }
};

// SIZE bytes in registers. Every position must be known at compile time.
template <int SIZE>
struct Bytes {
  static constexpr int WIDEST = min(SIZE & -SIZE, 16);  // the access that divides them
  uint32 words[ceil_div(SIZE, 4)] = {};

  INLINE uint32 get(int bit, int bits) const {
    const uint32 low = words[bit / 32] >> bit % 32;
    return (bit % 32 + bits > 32 ? low | words[bit / 32 + 1] << (32 - bit % 32) : low) & ~0u >> (32 - bits);
  }

  // Into bits that are still zero.
  INLINE void put(int bit, int bits, uint32 field) {
    field &= ~0u >> (32 - bits);
    words[bit / 32] |= field << bit % 32;
    if (bit % 32 + bits > 32) words[bit / 32 + 1] |= field >> (32 - bit % 32);
  }

  // The first `count` bytes, UNIT at a time.
  template <int UNIT>
  INLINE void read(const char* address, int count = SIZE) {
    UNROLL for (int at = 0; at < SIZE; at += UNIT) {
      uint32* word = words + at / 4;
      if (at >= count) continue;
      if constexpr (UNIT == 16) {
        const uint4 loaded = load<uint4>(address + at);
        word[0] = loaded.x, word[1] = loaded.y, word[2] = loaded.z, word[3] = loaded.w;
      } else if constexpr (UNIT == 8) {
        const uint2 loaded = load<uint2>(address + at);
        word[0] = loaded.x, word[1] = loaded.y;
      } else if constexpr (UNIT == 4) {
        word[0] = load<uint32>(address + at);
      } else {
        put(8 * at, 8 * UNIT, UNIT == 2 ? load<uint16>(address + at) : load<uint8>(address + at));
      }
    }
  }

  template <int UNIT>
  INLINE void write(char* address, int count = SIZE) const {
    UNROLL for (int at = 0; at < SIZE; at += UNIT) {
      const uint32* word = words + at / 4;
      if (at >= count) continue;
      if constexpr (UNIT == 16) store<uint4>(address + at, {word[0], word[1], word[2], word[3]});
      else if constexpr (UNIT == 8) store<uint2>(address + at, {word[0], word[1]});
      else if constexpr (UNIT == 4) store<uint32>(address + at, word[0]);
      else if constexpr (UNIT == 2) store<uint16>(address + at, get(8 * at, 16));
      else store<uint8>(address + at, get(8 * at, 8));
    }
  }
};

// A thread's own accesses: the widest, or ones of UNIT bytes for a piece that is short or lies askew.
template <int SIZE, int UNIT>
INLINE Bytes<SIZE> read_alone(const char* address, int count) {
  constexpr int WIDEST = Bytes<SIZE>::WIDEST;
  Bytes<SIZE> bytes;
  if (count == SIZE && uint64(address) % WIDEST == 0) bytes.template read<WIDEST>(address);
  else if (count > 0) bytes.template read<UNIT>(address, count);
  return bytes;
}

template <int UNIT, int SIZE>
INLINE void write_alone(char* address, int count, const Bytes<SIZE>& bytes) {
  constexpr int WIDEST = Bytes<SIZE>::WIDEST;
  if (count == SIZE && uint64(address) % WIDEST == 0) bytes.template write<WIDEST>(address);
  else if (count > 0) bytes.template write<UNIT>(address, count);
}

// Where a warp's pieces lie end to end, they pass through shared memory. Whatever their size, global memory then sees
// only consecutive 16-byte accesses.
template <int SIZE>
struct Relay {
  static constexpr bool HELPS = PIECES == 1 && SIZE != 16;
  static constexpr int VECTORS = WARP_SIZE * SIZE / 16;
  const int lane = threadIdx.x % WARP_SIZE;

  INLINE uint4* vectors() const {
    __shared__ uint4 buffer[THREADS / WARP_SIZE][VECTORS];
    return buffer[threadIdx.x / WARP_SIZE];
  }

  INLINE char* piece() const { return reinterpret_cast<char*>(vectors()) + lane * SIZE; }

  // Where the warp's run of pieces begins, or null if there is none.
  INLINE uint4* run(const char* address, int count) const {
    const uint64 start = uint64(address) - lane * SIZE, first = __shfl_sync(ALL_LANES, start, 0);
    const bool joined = __all_sync(ALL_LANES, count == SIZE && start == first && start % 16 == 0);
    return joined ? reinterpret_cast<uint4*>(const_cast<char*>(address) - lane * SIZE) : nullptr;
  }

  INLINE void copy(uint4* to, const uint4* from) const {
    UNROLL for (int first = 0; first < VECTORS; first += WARP_SIZE)
      if (first + lane < VECTORS) to[first + lane] = from[first + lane];
  }
};

// These two are called by whole warps.
template <int SIZE, int UNIT>
INLINE Bytes<SIZE> read_together(const char* address, int count) {
  if constexpr (Relay<SIZE>::HELPS) {
    const Relay<SIZE> relay;
    if (const uint4* run = relay.run(address, count)) {
      relay.copy(relay.vectors(), run);
      __syncwarp();
      Bytes<SIZE> bytes;
      bytes.template read<Bytes<SIZE>::WIDEST>(relay.piece());
      return bytes;
    }
  }
  return read_alone<SIZE, UNIT>(address, count);
}

template <int UNIT, int SIZE>
INLINE void write_together(char* address, int count, const Bytes<SIZE>& bytes) {
  if constexpr (Relay<SIZE>::HELPS) {
    const Relay<SIZE> relay;
    if (uint4* run = relay.run(address, count)) {
      __syncwarp();  // values and codes of one size share a buffer
      bytes.template write<Bytes<SIZE>::WIDEST>(relay.piece());
      __syncwarp();
      return relay.copy(run, relay.vectors());
    }
  }
  write_alone<UNIT>(address, count, bytes);
}
