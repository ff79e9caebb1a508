/*# Goes after the kernel, in its namespace. It does for the C struct what qgen/arrays does for a Python call. #*/
// ---- From the C struct to Args (standalone/arguments.h)

using Call = ::${name}_args;

constexpr int64 MAX_LENGTH = ${max_length}, MAX_OFFSET = ${max_position};
constexpr double MAX_BYTES = 0x1p56;  // No array spans more, so no sum of offsets overflows.

struct Shape {
  int64 size[3];
  bool is_packed;  // All requests share the rows, and the queries are the outer axis.
};

template <class Given> constexpr bool IS_WRITTEN = false;
template <> constexpr bool IS_WRITTEN<qgen_output> = true;

// Takes a call's arrays, and remembers the first fault.
class Checks {
  struct Extent {
    uint64 begin, end;
    bool is_written;
  };
  Extent extents[${rows | length + options | length + 3}] = {};
  int count = 0;

 public:
  qgen_status status = QGEN_OK;

  bool require(bool holds, qgen_status otherwise) {
    if (!holds && status == QGEN_OK) status = otherwise;
    return holds;
  }

  // The array has the bytes from data + low to data + high.
  void claim(const void* data, int64 low, int64 high, bool is_written) {
    if (low == high || !require(data, QGEN_NULL_POINTER)) return;
    const Extent own = {uint64(data) + low, uint64(data) + high, is_written};
    for (int i = 0; i < count; i++)
      if (is_written || extents[i].is_written)
        require(own.end <= extents[i].begin || extents[i].end <= own.begin, QGEN_OVERLAP);
    extents[count++] = own;
  }

//% if target.is_cuda
  void require_aligned(uint64 bytes, int alignment) { require(bytes % alignment == 0, QGEN_MISALIGNED); }
//% else
  void require_aligned(uint64, int) {}  // CPU kernels take any address.
//% endif
${""}
  template <class T>
  char* dense(const T* data, int64 length) {
    require_aligned(uint64(data), sizeof(T));
    claim(data, 0, length * sizeof(T), false);
    return reinterpret_cast<char*>(const_cast<T*>(data));
  }

  template <class Given>
  Array<3> rows(const Given& given, Shape shape, int row_bytes, int alignment, Type type) {
    constexpr bool is_written = IS_WRITTEN<Given>;
    Array<3> array = {static_cast<char*>(const_cast<void*>(given.data)), {}, type};
    const int64* size = shape.size;
    if (size[0] == 0 || size[1] == 0 || size[2] == 0) return array;
    if (!require(double(size[0]) * size[1] * size[2] * row_bytes <= MAX_BYTES, QGEN_BAD_SIZE)) return array;
    const bool is_dense = (given.strides[0] | given.strides[1] | given.strides[2]) == 0;
    const int64 dense_strides[3] = {size[1] * size[2] * row_bytes, (shape.is_packed ? 1 : size[2]) * row_bytes,
                                    (shape.is_packed ? size[1] : 1) * row_bytes};
    int64 low = 0, high = row_bytes, reach[3] = {};
    for (int axis = 0; axis < 3; axis++) {
      if (size[axis] == 1) continue;  // Its stride means nothing, and stays 0.
      const int64 stride = array.stride[axis] = is_dense ? dense_strides[axis] : given.strides[axis];
      if (!require(__builtin_fabs(double(stride)) * size[axis] <= MAX_BYTES, QGEN_BAD_SIZE)) return array;
      require_aligned(stride, alignment);
      (stride < 0 ? low : high) += stride * (size[axis] - 1);
      reach[axis] = stride < 0 ? -stride : stride;
    }
    // Rows lie apart if each stride steps over all that the smaller ones span.
    for (int axis = 0; is_written && axis < 3; axis++) {
      int64 inner = row_bytes;
      for (int other = 0; other < 3; other++)
        if (other != axis && reach[other] <= reach[axis]) inner += reach[other] * (size[other] - 1);
      require(size[axis] == 1 || reach[axis] >= inner, QGEN_OVERLAP);
    }
    require_aligned(uint64(given.data), alignment);
    claim(given.data, low, high, is_written);
    return array;
  }
};

inline bool is_length(double count) { return 0 <= count && count <= MAX_LENGTH; }
inline bool is_within(float x, float least) { return least <= x && x <= 0x1.fffffep127f; }

// Checks and copies the sizes and the scalars. Of the arrays, it needs to know only which are present.
inline qgen_status take_scalars(const Call& call, Args& args) {
  const bool is_packed = ${"call.cu_seqlens_q" if packs_queries else "false"};
  const double heads = double(call.kv_heads) * ${spec.gqa};
  if (!is_length(call.batch) || !is_length(call.q_len) || !is_length(heads) || heads == 0) return QGEN_BAD_SIZE;
  if (!is_length(heads * call.q_len * (is_packed ? 1 : call.batch))) return QGEN_BAD_SIZE;
  args.batch = int(call.batch), args.kv_heads = int(call.kv_heads), args.q_len = int(call.q_len);
//% if spec.paged
  if (!is_length(call.pages) || !is_length(call.page_size) || !is_length(call.max_pages)) return QGEN_BAD_SIZE;
  if (call.page_size == 0 || call.page_size % ${[k.token_unit, v.token_unit] | max} != 0) return QGEN_BAD_SIZE;
  if (!is_length(call.page_size * call.max_pages) || call.batch * call.max_pages > MAX_BYTES) return QGEN_BAD_SIZE;
  args.pages = int(call.pages), args.page_size = int(call.page_size);
  args.kv_len = int(call.page_size * call.max_pages);
//% else
  if (!is_length(call.kv_len)) return QGEN_BAD_SIZE;
  args.kv_len = int(call.kv_len);
//% endif
${""}
//% for option in options if not option.axes and option.field != "max_query_len"
  args.${option.field} = call.${option.field};
//% endfor
  args.has_q_offset = call.has_q_offset || call.q_offsets;
  args.max_query_len = args.q_len;
//% if packs_queries
  if (call.max_query_len != 0 && call.max_query_len < call.q_len) {
    if (call.max_query_len < 0 || !is_packed) return QGEN_BAD_OPTION;
    args.max_query_len = int(call.max_query_len);
  }
//% endif
//% if most_queries
  if (args.max_query_len > ${most_queries}) return QGEN_TOO_MANY_QUERIES;
//% endif
  if (!is_within(__builtin_fabsf(call.scale), 0x1p-126f)) return QGEN_BAD_OPTION;
  if (call.q_offset != 0 && !call.has_q_offset) return QGEN_BAD_OPTION;
  if (call.q_offset < -MAX_OFFSET || call.q_offset > MAX_OFFSET) return QGEN_BAD_OPTION;
  if (call.kv_offset < -MAX_OFFSET || call.kv_offset > MAX_OFFSET) return QGEN_BAD_OPTION;
//% if spec.window
  if (call.window < 1) return QGEN_BAD_OPTION;
  if (call.window > 4 * MAX_OFFSET) args.window = 4 * MAX_OFFSET;
//% endif
//% if spec.softcap
  if (!is_within(call.softcap, 0x1p-100f)) return QGEN_BAD_OPTION;
//% endif
//% for tensor, source in [("k", "k"), ("v", "k" if spec.v_in_k else "v")]
  args.${tensor}_tensor_scale = call.${source}_tensor_scale == 0 ? 1 : call.${source}_tensor_scale;
  if (!is_within(args.${tensor}_tensor_scale, 0x1p-126f)) return QGEN_BAD_OPTION;
//% endfor
  return QGEN_OK;
}

// The sizes must have passed take_scalars.
inline void take_arrays(const Call& call, Args& args, Checks& checks) {
  const int64 batch = call.batch, heads = call.kv_heads * ${spec.gqa};
  const bool is_packed = ${"call.cu_seqlens_q" if packs_queries else "false"};
  const Shape queries = {{is_packed ? 1 : batch, heads, call.q_len}, is_packed};
  const auto keys = [&](int64 tokens) {
//% if spec.paged
    return Shape{{call.pages, call.kv_heads, call.page_size / tokens}, false};
//% else
    return Shape{{batch, call.kv_heads, ceil_div<int64>(call.kv_len, tokens)}, false};
//% endif
  };
//% for array in rows
//% if array.source != array.field
  args.${array.field} = args.${array.source};
//% else
//% set shape = "keys(%d)" % array.tokens if array.tokens else "queries"
//% set facts = [shape, array.bytes, array.alignment, array.dtype | type] | join(", ")
  ${"if (call.lse.data) " * (array.field == "lse")}args.${array.field} = checks.rows(call.${array.field}, ${facts});
//% endif
//% endfor
//% for tensor, source in [("k", "k"), ("v", "k" if spec.v_in_k else "v")]
  if (call.${source}_head_scales)
    args.${tensor}_head_scales = {checks.dense(call.${source}_head_scales, call.kv_heads), {4}, Type::FLOAT32};
//% endfor
//% for option in options if option.axes
//% set size = 8 if option.dtype == "int64" else 4
//% set is_table = option.axes | length > 1
//% if not option.is_required
  if (call.${option.field})
//% endif
  ${"" if option.is_required else "  "}args.${option.field} = {checks.dense(call.${option.field}, ${
    option.axes | join(" * call.")}), {${"%d * call.%s, " % (size, option.axes[1]) if is_table else ""}${size}}, ${
    option.dtype | type}};
//% endfor
}

inline bool is_empty(const Args& args) { return args.q_len == 0 || (args.batch == 0 && !args.cu_seqlens_q.data); }
