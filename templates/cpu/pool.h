// ---- Threads (cpu/pool.h)

// The process has one Pool, in a library of its own. Every kernel is exported as
//   KERNEL int name(const Args& args, const Pool& pool, int threads)
// and returns a Status.
#define KERNEL extern "C" __attribute__((visibility("default")))

enum Status { DONE, OUT_OF_MEMORY, BAD_INDICES };  // nothing has been written unless it is DONE

struct Job {
  void (*task)(const void* context, int64 index, void* scratch);
  const void* context;
  int64 count;
  int64 scratch_bytes;
  bool flush_denormals;
};

struct Pool {
  bool (*run)(const Job& job, int threads);
  // Memory for all tasks of the calling thread's jobs, aligned to 64 bytes and valid until that thread asks again.
  void* (*shared_memory)(int64 bytes);
};

// Calls task(index, scratch) for each index below `count`, in rising order but on up to `threads` threads. `scratch` is
// uninitialised memory that belongs to the thread, aligned to 64 bytes. Tasks round to nearest whatever the caller's
// mode, and flush denormals to zero just if asked to.
template <class Task>
inline Status parallel_for(const Pool& pool, int threads, int64 count, int64 scratch_bytes, bool flush_denormals,
                           const Task& task) {
  const auto call = [](const void* context, int64 index, void* scratch) {
    (*static_cast<const Task*>(context))(index, scratch);
  };
  return pool.run(Job{call, &task, count, scratch_bytes, flush_denormals}, threads) ? DONE : OUT_OF_MEMORY;
}
