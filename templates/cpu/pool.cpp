// The thread pool that all of qgen's CPU kernels share. Unlike OpenMP's it works in a forked child, and it spins only
// briefly, so it does not fight another library's threads for the cores.

//% include "cpu/posix.h"
${""}
using int64 = long long;

//% include "cpu/pool.h"
// ---- The library (cpu/pool.cpp)

namespace {

//% include "cpu/workers.h"
${""}
__attribute__((constructor)) void start() { start_pool(); }

}  // namespace

struct Launch {
  int (*kernel)(const void* args, const Pool& pool, int threads);
  const char* scalars;  // These end Args, after the part that all launches of a call share.
  int scalar_bytes, threads;
};

// Runs a call's launches in order, until one fails or has no kernel.
KERNEL int qgen_run(const Launch* launch, const char* shared, int shared_bytes) {
  const FloatMode mode(false);  // What a kernel works out before its tasks must not follow the caller's mode either.
  for (; launch->kernel; launch++) {
    char* args = static_cast<char*>(__builtin_alloca(shared_bytes + launch->scalar_bytes));
    __builtin_memcpy(args, shared, shared_bytes);
    __builtin_memcpy(args + shared_bytes, launch->scalars, launch->scalar_bytes);
    if (const int status = launch->kernel(args, POOL, launch->threads)) return status;
  }
  return DONE;
}
