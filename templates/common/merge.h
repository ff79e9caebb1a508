// ---- Merging one row's parts by their LSEs (common/merge.h)

constexpr int PARTS = ${parts};
constexpr Type OUT_TYPE = ${dtype | type};

struct MergedRow {
  const Array<1>* outs[PARTS];
  float weights[PARTS], lse;

  INLINE MergedRow(const Args& args, int64 row)
      : outs{/*% for part in range(parts) %*/&args.out${part}${"" if loop.last else ", "}/*% endfor %*/} {
    const Array<1>* lses[] = {
        /*% for part in range(parts) %*/&args.lse${part}${"" if loop.last else ", "}/*% endfor %*/};
//% set libm = "" if target.is_cuda else "__builtin_"
    float max_lse = -0x1.fffffep127f, total = 0;
    UNROLL for (int i = 0; i < PARTS; i++) {
      weights[i] = i < args.parts ? load_float(lses[i]->at(row), lses[i]->type) : -INF;
      max_lse = max(weights[i], max_lse);
    }
    UNROLL for (int i = 0; i < PARTS; i++)
      total += weights[i] = weights[i] == -INF ? 0 : ${libm}expf(weights[i] - max_lse);
    UNROLL for (int i = 0; i < PARTS; i++) weights[i] = weights[i] == 0 ? 0 : weights[i] / total;
    lse = max_lse + ${libm}logf(total);
  }

  // A part of weight 0 is not read: it may hold anything.
  INLINE float value(int64 index) const {
    float sum = 0;
    UNROLL for (int i = 0; i < PARTS; i++)
      if (weights[i] != 0) sum += weights[i] * load_float(outs[i]->at(index), outs[i]->type);
    return sum;
  }
};
