/*# Needs cuda/ptx.h. #*/
//% include "common/rotation.h"
// ---- To and from a rotated format's basis, in float32 (cuda/basis.h)
//
// LANES neighbouring lanes hold a row, in alternating runs of RUN channels. The whole warp must call these.

template <class F, int RUN, int LANES>
struct Basis {
  static constexpr float FACTOR = hadamard_factor(F::WIDTH);

  static INLINE int channel(int i) { return (i / RUN * LANES + lane_index() % LANES) * RUN + i % RUN; }

  template <int COUNT>
  static INLINE void rotate(float (&x)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] *= sign(i) * FACTOR;
    transform(x);
  }

  template <int COUNT>
  static INLINE void rotate_back(float (&x)[COUNT]) {
    UNROLL for (float& each : x) each *= FACTOR;
    rotate_scaled_back(x);
  }

  // This is rotate_back for a row that has already been multiplied by FACTOR.
  template <int COUNT>
  static INLINE void rotate_scaled_back(float (&x)[COUNT]) {
    transform(x);
    UNROLL for (int i = 0; i < COUNT; ++i) x[i] *= sign(i);
  }

  // This is rotate_back for each row of a thread's Sums, as cuda/carry.h describes them.
  template <class Sums>
  static INLINE void rotate_rows_back(Sums& sums) {
    UNROLL for (int row = 0; row < Sums::ROWS; ++row) {
      float x[Sums::VALUES];
      UNROLL for (int i = 0; i < Sums::VALUES; ++i) x[i] = sums.value(row, i);
      rotate_back(x);
      UNROLL for (int i = 0; i < Sums::VALUES; ++i) sums.value(row, i) = x[i];
    }
  }

  // A sign is the parity of a channel's pairs of neighbouring ones. Only the pairs with a bit of the lane are not known
  // to the compiler, so a lane has at most four signs to keep.
  static INLINE float sign(int i) {
    constexpr int NEIGHBOURS = RUN / 2 | RUN * LANES;
    const int own = i / RUN * LANES * RUN + i % RUN, near = own & NEIGHBOURS, bits = lane_index() % LANES * RUN | near;
    const float of_lane = __popc(bits & bits >> 1) % 2 ? -1.0f : 1.0f;
    return is_negated(own) ? -of_lane : of_lane;
  }

 private:
  // Channels past the row's end mix only with each other.
  template <int COUNT>
  static INLINE void transform(float (&x)[COUNT]) {
    UNROLL for (int level = 0; level < 10; ++level) {
      const int distance = 1 << level;
      if (distance >= hadamard_size(F::WIDTH)) continue;
      if (RUN <= distance && distance < RUN * LANES) {
        const float own = lane_index() & distance / RUN ? -1.0f : 1.0f;
        UNROLL for (float& each : x) each = fmaf(each, own, __shfl_xor_sync(ALL_LANES, each, distance / RUN));
      } else {
        const int apart = distance < RUN ? distance : distance / LANES;
        UNROLL for (int i = 0; i < COUNT; ++i) {
          if (i & apart || i + apart >= COUNT) continue;
          const float a = x[i], b = x[i + apart];
          x[i] = a + b, x[i + apart] = a - b;
        }
      }
    }
    if constexpr (hadamard_runs(F::WIDTH) > 1) reflect_runs(x);
  }

  // A channel has the same place in its run as those a PERIOD away in this lane, and as those of some other lanes.
  template <int COUNT>
  static INLINE void reflect_runs(float (&x)[COUNT]) {
    constexpr int SIZE = hadamard_size(F::WIDTH), PERIOD = max(SIZE / LANES, RUN);
    UNROLL for (int place = 0; place < PERIOD; ++place) {
      float total = 0;
      UNROLL for (int i = place; i < COUNT; i += PERIOD) total += channel(i) < F::WIDTH ? x[i] : 0;
      UNROLL for (int bit = SIZE / RUN; bit < LANES; bit *= 2) total += __shfl_xor_sync(ALL_LANES, total, bit);
      UNROLL for (int i = place; i < COUNT; i += PERIOD)
        if (channel(i) < F::WIDTH) x[i] -= total * (2.0f / hadamard_runs(F::WIDTH));
    }
  }
};
