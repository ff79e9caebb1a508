// ---- Counters in memory that nobody has cleared (cuda/arrivals.h)
//
// The workspace may hold anything, and clearing it would take a launch. So a counter says itself whether it is one: it
// is valid while its top 52 bits are TAG, and its low 12 bits then count. Every block that will arrive claims it first,
// which swaps anything else for TAG. Only one such swap can succeed, since a counter stays tagged until all its blocks
// have arrived. No block ever waits for another.
//
// The last block to arrive leaves 0. It must not leave TAG: whoever owns the memory next could overwrite only the low
// bits. So qgen never leaves a tag behind, and other data is unlikely to hold one. As float32, both words of TAG are
// signalling NaNs, which no arithmetic gives. Its top three quarters are NaN in both 16-bit types, and it is no valid
// address. Random bytes match it once in 2^52 counters.
//
// The memory may also have held a MapWord. The granules that a tile sees lie together, and each has a bit in at least
// one of the two words. TAG has bit 17 in neither word, though it has bits 16 and 18, so no MapWord is a tag.

class Arrivals {
  static constexpr uint64 TAG = 0x7fa5'ffb3'ff9d'7000;
  static_assert(((TAG | TAG >> 32) >> 16 & 0b111) == 0b101, "a MapWord must not pass for a tag");
  uint64* counter;
  uint64 found = 0;

 public:
  static constexpr uint64 COUNT = 0xfff;

  // Begins the claim, unless the counter is null. Nothing needs the answer before `is_last`, so no warp stalls for it.
  INLINE explicit Arrivals(uint64* counter) : counter(counter) {
    if (counter && threadIdx.x == 0) found = atomicCAS(counter, 0, TAG);
  }

  // The whole block arrives, as one of `blocks`. The last can then read what all the others wrote before they arrived.
  INLINE bool is_last(int blocks) const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      if (found != 0 && (found & ~COUNT) != TAG) atomicCAS(counter, found, TAG);
      __threadfence();
      is_last = atomicAdd(counter, 1) == TAG + (blocks - 1);
      if (is_last) {
        __threadfence();
        atomicExch(counter, 0);
      }
    }
    return __syncthreads_or(is_last);
  }
};
