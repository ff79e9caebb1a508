// ---- Each part's share of a row (common/merge.h)

constexpr int PARTS = ${parts};
constexpr Type OUT_TYPE = ${dtype | type};

struct Shares {
  const Array<1>* outs[PARTS];
  float of[PARTS], lse;

  INLINE Shares(const Args& args, int64 row)
      : outs{/*% for part in range(parts) %*/&args.out${part}${"" if loop.last else ", "}/*% endfor %*/} {
    const Array<1>* lses[] = {
        /*% for part in range(parts) %*/&args.lse${part}${"" if loop.last else ", "}/*% endfor %*/};
//% set libm = "" if target.is_cuda else "__builtin_"
    float max_lse = -0x1.fffffep127f, total = 0;
    UNROLL for (int i = 0; i < PARTS; i++) {
      of[i] = i < args.parts ? load_float(lses[i]->at(row), lses[i]->type) : -INF;
      max_lse = max(of[i], max_lse);
    }
    UNROLL for (int i = 0; i < PARTS; i++) total += of[i] = of[i] == -INF ? 0 : ${libm}expf(of[i] - max_lse);
    UNROLL for (int i = 0; i < PARTS; i++) of[i] = of[i] == 0 ? 0 : of[i] / total;
    lse = max_lse + ${libm}logf(total);
  }

  // A part with no share is not read: it may hold anything.
  INLINE float value(int64 index) const {
    float sum = 0;
    UNROLL for (int i = 0; i < PARTS; i++)
      if (of[i] != 0) sum += of[i] * load_float(outs[i]->at(index), outs[i]->type);
    return sum;
  }
};
