/*# What a standalone file opens with: its manual, and its declarations in C99. #*/
/*% macro member(type, field, note) %*/${"%-29s // %s" % (type ~ " " ~ field ~ ";", note)}/*% endmacro %*/
//% set suffix = "cu" if target.is_cuda else "cpp"
/* Attention over packed keys and values for ${target}, written by `qgen emit --standalone`.
 *
//% if target.is_cuda
 *   qgen_status ${name}(const ${name}_args* args,
 *       void* workspace, size_t* workspace_bytes, cudaStream_t stream);
 *
 * If `workspace` is NULL, it only sets *workspace_bytes to what these arguments need. Otherwise it queues one launch on
 * `stream`, on the current device, and neither waits nor allocates. The workspace is *workspace_bytes of device memory
 * at a multiple of 16. It need not be cleared, and serves one launch at a time. All arrays lie on the device, so a bad
 * length, offset or page number cannot be returned as a status: it gives NaN rows. Head scales are not checked.
//% else
 *   qgen_status ${name}(const ${name}_args* args, int threads);
 *
 * It works on up to `threads` threads, the caller's among them, and returns when `out` is written. Any thread may call
 * it. Its workers start on demand and last as long as the process, so a library that has them must not be unloaded.
//% endif
 * Unless it returns QGEN_OK, no array has been written.
 *
 * Build, with this file as ${name}.${suffix}:
 *
//% for line in command
 *   ${"" if loop.first else "  "}${line}${"" if loop.last else " \\"}
//% endfor
 *
 * Link with ${"nvcc" if target.is_cuda else "-pthread -lm"}. For the declarations alone, in C or C++:
 *
 *   #define QGEN_DECLARATION_ONLY
 *   #include "${name}.${suffix}"
 *
 * There are heads = ${spec.gqa} * kv_heads query heads, and head h reads KV head h / ${spec.gqa}.
 * It is ${"causal" if spec.causal else "not causal"}. Without q_offset, the queries are a request's newest tokens.
 * A query that sees no key gets zeros in out, and -inf in lse.
//% if most_queries
 * A request may have up to ${most_queries} queries. For more, emit the kernel of `--phase prefill`.
 * With cu_seqlens_q and a greater q_len, max_query_len must promise that.
//% endif
 *
 * Arrays:
 *
//% for line in layout
 *${"   " ~ line if line else ""}
//% endfor
 *
 * Strides are in bytes, for the first three axes; the last axis is dense. Three zeros stand for a dense array.
//% if packs_queries
 * With cu_seqlens_q, the first stride of q, out and lse is unused, and dense means [q_len, heads, ...].
//% endif
 * No row of out or lse may overlap another, and the bytes that they span may hold no other array.
 */

#ifndef QGEN_COMMON_DECLARED
#define QGEN_COMMON_DECLARED
#include <stddef.h>
#include <stdint.h>

typedef enum qgen_status {
//% for status, note in statuses.items()
  ${"%-23s // %s" % (status ~ ",", note)}
//% endfor
} qgen_status;

#ifdef __GNUC__
__attribute__((unused))
#endif
static inline const char* qgen_status_name(qgen_status status) {
  switch (status) {
//% for status in statuses
    case ${status}: return "${status}";
//% endfor
  }
  return "not a qgen_status";
}

typedef struct qgen_input { const void* data; int64_t strides[3]; } qgen_input;
typedef struct qgen_output { void* data; int64_t strides[3]; } qgen_output;
struct CUstream_st;  // A cudaStream_t points to one.
#endif

#ifndef QGEN_DECLARED_${name}
#define QGEN_DECLARED_${name}
// Begin with all zeros, which leave out whatever is optional.
typedef struct ${name}_args {
  int64_t batch, kv_heads, q_len, ${"pages, page_size, max_pages" if spec.paged else "kv_len"};
  qgen_input q;
  qgen_output out;
  ${member("qgen_output", "lse", "Optional: the natural logarithm of each row's denominator.")}
//% for tensor in ("k" if spec.v_in_k else "kv")
//% for array in rows if array.field.startswith(tensor ~ "_")
  qgen_input ${array.field};
//% endfor
  ${member("float", tensor ~ "_tensor_scale", "A positive factor on every value; 0 stands for 1.")}
  ${member("const float*", tensor ~ "_head_scales", "[kv_heads] or NULL. Positive factors that take its place.")}
//% endfor
//% for option in options
  ${member(option.c_type, option.field, option.note)}
//% endfor
  int has_q_offset;
} ${name}_args;

#ifdef __cplusplus
extern "C"
#endif
//% if target.is_cuda
qgen_status ${name}(const ${name}_args* args,
    void* workspace, size_t* workspace_bytes, struct CUstream_st* stream);
//% else
qgen_status ${name}(const ${name}_args* args, int threads);
//% endif
#endif
