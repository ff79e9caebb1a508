//% include "standalone/declaration.h"
${""}
#ifndef QGEN_DECLARATION_ONLY
// ---- What the kernel needs of the compiler (standalone/cpu.cpp)

//% set needs = {"avx512": ["avx512f", "avx512bw", "avx512dq", "avx512vl"], "avx2": ["avx2"], "neon": []}[target.arch]
//% set needs = needs + target.features | map("replace", "", "avx512", 1) | list + (["fma"] if needs else [])
#if !defined(__cplusplus) || __cplusplus < 201703L
#error "Build this file as C++17 or later, or define QGEN_DECLARATION_ONLY"
#endif
#if !defined(${"__x86_64__" if needs else "__aarch64__"})
#error "This file is for ${"x86-64" if needs else "AArch64"}"
#endif
//% for need in needs + (["f16c"] if needs else [])
#ifndef __${need | upper}__
#error "Build this file with -m${need}"
#endif
//% endfor
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__) || __FLT_EVAL_METHOD__ < 0 || __FLT_EVAL_METHOD__ == 2
#error "The kernel needs IEEE arithmetic: build this file without -ffast-math, its parts, -Ofast or -mfpmath=387"
#endif
static_assert(sizeof(1.0) == 8, "Build this file without -fsingle-precision-constant");

// No macro shows these flags, so g++ is given them here. Without the second, g++ 12 can drop a loop's stores.
#ifndef __clang__
#pragma GCC optimize("no-strict-aliasing", "no-delete-null-pointer-checks")
#elif !defined(QGEN_NO_STRICT_ALIASING)
#error "Build this file with -fno-strict-aliasing, and say so with -DQGEN_NO_STRICT_ALIASING"
#endif

//% include "cpu/posix.h"
${""}
namespace {

${kernel_source}
namespace qgen::host {

//% include "cpu/workers.h"
//% include "standalone/arguments.h"
// ---- The call (standalone/cpu.cpp)

pthread_once_t pool_started = PTHREAD_ONCE_INIT;

inline bool has_usable_scales(const Array<1>& scales, const Args& args) {
  for (int head = 0; scales.data && head < args.kv_heads; head++)
    if (!is_within(load<float>(scales.at(head)), 0x1p-126f)) return false;
  return true;
}

__attribute__((noinline)) qgen_status attend(const Call* call, int threads) {
  if (!call) return QGEN_NULL_POINTER;
  if (threads < 1) return QGEN_BAD_SIZE;
  const FloatMode mode(false);  // The caller's rounding and traps have no say.
  Args args = {};
  if (const qgen_status status = take_scalars(*call, args)) return status;
  Checks checks;
  take_arrays(*call, args, checks);
  if (checks.status != QGEN_OK || is_empty(args)) return checks.status;
  if (!has_usable_scales(args.k_head_scales, args) || !has_usable_scales(args.v_head_scales, args))
    return QGEN_BAD_OPTION;

  pthread_once(&pool_started, start_pool);
  args.min_queries = 0, args.max_queries = args.q_len;
  const int status = qgen::${module.name}(args, POOL, threads);
  return status == DONE ? QGEN_OK : status == OUT_OF_MEMORY ? QGEN_OUT_OF_MEMORY : QGEN_BAD_INDICES;
}

}  // namespace qgen::host
}  // namespace

//% if needs
// It has no vector instructions of its own, so that it can tell a CPU which lacks them.
//% endif
extern "C" __attribute__((visibility("default")${', target("no-avx")' if needs else ""}))
qgen_status ${name}(const ${name}_args* args, int threads) {
//% if needs
  __builtin_cpu_init();
//% endif
//% for need in needs
  if (!__builtin_cpu_supports("${need}")) return QGEN_CANNOT_RUN;
//% endfor
  return qgen::host::attend(args, threads);
}
#endif
