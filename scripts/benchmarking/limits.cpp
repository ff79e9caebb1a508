// What one CPU thread can do at best: read memory, and multiply and add.

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#elif defined(__AVX2__)
constexpr int BYTES = 32;
#else
constexpr int BYTES = 16;
#endif
using Word = unsigned long long;
using Words = Word __attribute__((vector_size(BYTES), aligned(8)));
using Floats = float __attribute__((vector_size(BYTES)));

// The sum of `count` words, a multiple of 512. Several streams keep more cache lines in flight than one.
extern "C" __attribute__((visibility("default"))) Word sum_words(const Word* words, long count) {
  constexpr int STREAMS = 4, LINE = 8, AHEAD = 32 * LINE;
  const long length = count / STREAMS;
  Words sums = {};
  for (long i = 0; i < length; i += LINE) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; ++stream) {
      const Word* line = words + stream * length + i;
      __builtin_prefetch(line + AHEAD);
#pragma GCC unroll 4
      for (int part = 0; part < 64 / BYTES; ++part) sums += reinterpret_cast<const Words*>(line)[part];
    }
  }
  Word sum = 0;
  for (int lane = 0; lane < BYTES / 8; ++lane) sum += sums[lane];
  return sum;
}

// Runs `x = x * one + one` in independent chains, and returns how many times it did.
extern "C" __attribute__((visibility("default"))) double count_fmas(long steps, float one) {
  constexpr int CHAINS = 12;
  Floats chains[CHAINS];
#pragma GCC unroll 12
  for (int chain = 0; chain < CHAINS; ++chain) chains[chain] = Floats{} + one * chain;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 12
    for (int chain = 0; chain < CHAINS; ++chain) chains[chain] = chains[chain] * one + one;
  }
  double count = 0;
#pragma GCC unroll 12
  for (int chain = 0; chain < CHAINS; ++chain)
    for (int lane = 0; lane < BYTES / 4; ++lane) count += chains[chain][lane] - chain;
  return count;
}
