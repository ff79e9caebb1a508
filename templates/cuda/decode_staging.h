/*# codegen/cuda/staging.py computes the layout. #*/
// ---- A run of keys in shared memory (cuda/decode_staging.h)
//
// Each warp has stages of its own, so the main loop needs no barrier. Rows lie as they do in the cache, still packed,
// an odd number of 16 bytes apart so that eight of them fill the banks.

// The rows of one array. LANES lanes share a row, and each moves GRANULE bytes at a time.
template <int OFFSET, int BYTES_, int PITCH, int GRANULE_, int LANES_, int TOKENS_>
struct Part {
  static constexpr int BYTES = BYTES_, GRANULE = GRANULE_, LANES = LANES_, TOKENS = TOKENS_;  // that share a row
  static INLINE int row(int token) { return OFFSET + uint32(token) / TOKENS * PITCH; }
};
using Absent = Part<0, 0, 0, 16, 1, 1>;

// How elements become values of q's type.
enum class Route {
  UNSCALED,   // they are already
  STORED,     // by one 16-bit fma on each pair, with scales as they are stored
  CONVERTED,  // the same, with scales that are first rounded to q's type
  WIDENED,    // by a float32 fma on each
};

//% for name, staged in [("K", staging.k), ("V", staging.v)]
struct Staged${name} : ${name} {
  static constexpr Route ROUTE = Route::${staged.route | upper};
  static constexpr int FIELDS = ${staged.fields}, CHUNKS = ${staged.chunks}, STEPS = ${staged.steps};
  static constexpr float UNIT = ${staged.unit | literal};  // elements are unpacked over this
//% for role in ("codes", "scales", "biases")
  using ${role | title} = ${"Part<%s>" % (staged.parts[role] | join(", ")) if role in staged.parts else "Absent"};
//% endfor
//% if staged.level_bytes
  static CONSTEXPR uint32 level_bytes(int byte, int index) {
    constexpr uint32 WORDS[2][4] = {
//% for words in staged.level_bytes
        {/*% for word in words %*/${"0x%08x" % word}${"" if loop.last else ", "}/*% endfor %*/},
//% endfor
    };
    return WORDS[byte][index];
  }
//% endif
};
${""}
//% endfor
constexpr int STAGE_BYTES = ${staging.bytes};
constexpr bool READS_PADDING = ${staging.reads_padding};  // which no copy writes, so it is cleared at the start

// The keys that a warp is about to copy. With pages, lane i has looked up key i.
struct Source {
  int request, head, first_key;
  Span wanted;  // the others become zeros, codes and scales alike: they may hold anything
  int page, slot;

  // Whether any of a row's tokens is wanted, and if so where the row begins. `token` counts from first_key.
  template <int TOKENS>
  INLINE bool find(const Array<3>& array, int token, const char*& row) const {
    const int key = first_key + token;
    const bool found = key + TOKENS > wanted.begin && key < wanted.end;
    if constexpr (PAGED) {
      const int its_page = __shfl_sync(ALL_LANES, page, token);
      row = array.at(uint32(its_page), head, uint32(__shfl_sync(ALL_LANES, slot, token)) / TOKENS);
      return found && its_page >= 0;
    }
    row = array.at(request, head, uint32(key) / TOKENS);
    return found;
  }
};

// cp.async cannot move fewer than 4 bytes. Narrower granules wait in registers until `finish`, so nothing stalls.
template <class P>
struct PartCopy {
  static constexpr int ROWS = P::BYTES ? ceil_div(WARP_KEYS, P::TOKENS) : 0, ROWS_AT_ONCE = WARP_SIZE / P::LANES;
  static constexpr int RUN = P::LANES * P::GRANULE, RUNS = ceil_div(P::BYTES, RUN), PASSES = ROWS / ROWS_AT_ONCE;
  static constexpr bool IS_ASYNC = P::GRANULE >= 4;
  uint16 held[IS_ASYNC ? 1 : PASSES * RUNS];

  // Short runs that are written together go to rows far enough apart to lie in different banks.
  static INLINE int token_of(int pass) {
    int row = lane_index() / P::LANES;
    if constexpr (ROWS_AT_ONCE >= 8 && P::BYTES > 16 && (RUN == 32 || RUN == 64))
      row = row / 8 * 8 + row % (128 / RUN) * (RUN / 16) + row % 8 / (128 / RUN);
    return (pass * ROWS_AT_ONCE + row) * P::TOKENS;
  }

  // Calls visit(slot in `held`, byte of the row, its place in the stage) for each of this lane's granules in a pass.
  template <class Visit>
  static INLINE void for_granules(char* stage, int pass, Visit visit) {
    char* row = stage + P::row(token_of(0)) + P::row(pass * ROWS_AT_ONCE * P::TOKENS) - P::row(0);
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const int byte = run * RUN + lane_index() % P::LANES * P::GRANULE;
      if ((run + 1) * RUN <= P::BYTES || byte < P::BYTES) visit(pass * RUNS + run, byte, row + byte);
    }
  }

  INLINE void start(char* stage, const Array<3>& array, const Source& source) {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const char* row;
      const bool wanted = source.find<P::TOKENS>(array, token_of(pass), row);
      for_granules(stage, pass, [&](int slot, int byte, char* to) {
        if constexpr (IS_ASYNC) cp_async<P::GRANULE>(shared_address(to), row + byte, wanted);
        else held[slot] = !wanted ? 0 : P::GRANULE == 2 ? load<uint16>(row + byte) : load<uint8>(row + byte);
      });
    }
  }

  INLINE void finish(char* stage) const {
    if constexpr (!IS_ASYNC)
      UNROLL for (int pass = 0; pass < PASSES; ++pass)
        for_granules(stage, pass, [&](int slot, int, char* to) {
          if constexpr (P::GRANULE == 2) store<uint16>(to, held[slot]);
          else store<uint8>(to, held[slot]);
        });
  }
};

// A run of keys on its way. It has arrived after `finish`, a wait for its cp.async group, and a __syncwarp.
struct RunCopy {
  char* stage;
//% for tensor in "kv"
//% for role in staging[tensor].parts
  PartCopy<Staged${tensor | upper}::${role | title}> ${tensor}_${role};
//% endfor
//% endfor
${""}
  // Sets `is_lost` if the page table sends one of this lane's keys outside the pool.
  INLINE RunCopy(const Args& args, const Tile& tile, int first_key, char* stage, bool& is_lost) : stage(stage) {
    Source source{tile.request.index, tile.kv_head, first_key, tile.keys, -1, 0};
    if (PAGED && tile.keys.begin < tile.keys.end) {
      // An unwanted key may share its row of scales with wanted ones, and then it shares their page too.
      const int key = first_key + lane_index() % WARP_KEYS;
      const uint32 entry = uint32(clamp(key, tile.keys.begin, tile.keys.end - 1)) / uint32(args.page_size);
      source.page = page_of(args, tile.request, entry);
      source.slot = key - entry * args.page_size;
      is_lost |= source.page < 0;
    }
//% for tensor in "kv"
//% for role in staging[tensor].parts
    ${tensor}_${role}.start(stage, args.${tensor}_${role}, source);
//% endfor
//% endfor
    cp_async_commit();
  }

  INLINE void finish() const {
//% for tensor in "kv"
//% for role in staging[tensor].parts
    ${tensor}_${role}.finish(stage);
//% endfor
//% endfor
  }
};
