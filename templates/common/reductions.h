/*# Needs common/exact.h. #*/
// ---- Reductions (common/reductions.h)
//
// `blocks.highest(key)` is the largest `key(x, own, index)` in each block, and `own(t)` is the element's block's `t`.
// Floats are mapped to integer keys that sort alike, with every NaN on top, so that any order gives the same result.

INLINE Int sortable(Int bits) { return bits ^ (bits >> 31 & exact::MAGNITUDE); }  // It undoes itself.

template <class Blocks, class Term>
INLINE Real block_max(Blocks& blocks, Term term) {
  constexpr int NANS = 0x7fffff;  // Each sign has this many. The negative ones wrap around to the top.
  const Int highest =
      blocks.highest([&](Real x, auto own, Int) { return wrapping_add(sortable(bits_of(term(x, own))), -NANS); });
  return from_bits(sortable(wrapping_add(highest, NANS)));
}

template <class Blocks, class Term>
INLINE Real block_min(Blocks& blocks, Term term) {
  return exact::negative(block_max(blocks, [&](Real x, auto own) { return exact::negative(term(x, own)); }));
}

template <class Blocks, class Term>
INLINE Real block_amax(Blocks& blocks, Term term) {
  return from_bits(blocks.highest([&](Real x, auto own, Int) { return bits_of(term(x, own)) & exact::MAGNITUDE; }));
}

template <class Blocks, class Term>
INLINE Real first_largest(Blocks& blocks, Term term) {
  const Real largest = block_amax(blocks, term);
  // The lowest index wins, and brings its sign along in the last bit.
  const Int first = blocks.highest([&](Real x, auto own, Int index) {
    const Int bits = bits_of(term(x, own));
    return (bits & exact::MAGNITUDE) == bits_of(own(largest)) ? (bits >> 31) - 2 * index : integer(exact::SIGN);
  });
  return ((first & 1) != 0 ? exact::negative(largest) : largest) + real(0);
}

// Adds up to MOST terms, which come in order: neighbours in pairs, then those sums, and so on. It counts in binary, and
// each set bit of the count has a sum that waits for its neighbour. In an unrolled loop only the additions remain.
template <int MOST>
struct PairwiseSum {
  static CONSTEXPR int digits(int count) { return count > 1 ? 1 + digits(count / 2) : 1; }
  static constexpr int LEVELS = digits(MOST);
  Real waiting[LEVELS] = {};
  int count = 0;

  INLINE void add(Real term) {
    bool carries = true;
    UNROLL for (int level = 0; level < LEVELS; level++) {
      if (!carries) continue;
      carries = count >> level & 1;
      if (carries) term = waiting[level] + term;
      else waiting[level] = term;
    }
    count++;
  }

  INLINE Real total() const {
    Real sum = real(0);
    UNROLL for (int level = 0; level < LEVELS; level++) sum = count >> level & 1 ? waiting[level] + sum : sum;
    return sum;
  }
};

// The same for a power of two of terms that are all at hand. Their sum may be -0.
template <int COUNT>
INLINE Real pairwise_sum(const Real* terms) {
  if constexpr (COUNT == 1) return *terms;
  else return pairwise_sum<COUNT / 2>(terms) + pairwise_sum<COUNT / 2>(terms + COUNT / 2);
}

template <class Blocks, class Term> INLINE Real block_sum(Blocks& blocks, Term term) { return blocks.sum(term); }

template <class Blocks, class Term>
INLINE Real block_mean(Blocks& blocks, Term term) {
  return blocks.sum(term) / blocks.size();
}
