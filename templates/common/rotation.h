// ---- Rotated formats (common/rotation.h)
//
// A rotated row holds H (signs * x), where H is the orthonormal Hadamard matrix on each run of hadamard_size channels.
// Where there are several runs, H also takes twice their mean from each: a reflection, which spreads a large run.
// H is its own inverse. So attention rotates q as it would a key, and turns its output back by H and then the signs.

// These are the Rudin-Shapiro signs, which spread even a constant row over all channels.
CONSTEXPR bool is_negated(uint32 channel) {
  uint32 pairs = channel & channel >> 1;
  for (int shift = 8; shift > 0; shift /= 2) pairs ^= pairs >> shift;
  return pairs & 1;
}

CONSTEXPR int hadamard_size(int width) { return width & -width; }
CONSTEXPR int hadamard_runs(int width) { return width / hadamard_size(width); }

// This is hadamard_size^-1/2, rounded once.
CONSTEXPR float hadamard_factor(int width) {
  float factor = 1;
  int size = hadamard_size(width);
  for (; size >= 4; size /= 4) factor /= 2;
  return size == 2 ? factor * 0x1.6a09e6p-1f : factor;
}

// Where a format is centred, each MEAN_BLOCK tokens have one of these as their row of biases. It is aligned to 4.
// value = element * (j * |j| * scale_unit) + codes[channel] * step, where j is the token's int8 scale.
template <int WIDTH>
struct BlockMean {
  int8 codes[WIDTH];
  float step, scale_unit;
};
