/*# Needs cpu/pool.h and cpu/posix.h, and goes in an unnamed namespace. #*/
// ---- The pool (cpu/workers.h)

constexpr int64 SPIN_NANOSECONDS = 30'000;

// Sets this thread's floating-point mode for a scope.
class FloatMode {
//% if target.arch == "neon"
  static constexpr unsigned long DEFAULT = 0, FLUSH = 1 << 24;
  static unsigned long get() { unsigned long mode; asm volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
  static void set(unsigned long mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
//% else
  static constexpr unsigned DEFAULT = 0x1f80, FLUSH = 0x8040;
  static unsigned get() { unsigned mode; asm volatile("stmxcsr %0" : "=m"(mode)); return mode; }
  static void set(unsigned mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }
//% endif
  const decltype(get()) before = get();

 public:
  explicit FloatMode(bool flush_denormals) { set(flush_denormals ? DEFAULT | FLUSH : DEFAULT); }
  ~FloatMode() { set(before); }
};

// Memory that a thread keeps from call to call, and frees when it ends. Its size lies in its first cache line.
pthread_key_t scratch_key, shared_key;

void* thread_memory(pthread_key_t key, int64 bytes) {
  void* block = pthread_getspecific(key);
  if (!block || *static_cast<int64*>(block) < bytes) {
    free(block);
    if (posix_memalign(&block, 64, 64 + bytes) != 0) block = nullptr;
    pthread_setspecific(key, block);
    if (!block) return nullptr;
    *static_cast<int64*>(block) = bytes;
  }
  return static_cast<char*>(block) + 64;
}

template <class T> T read(const T& shared) { return __atomic_load_n(&shared, __ATOMIC_SEQ_CST); }
template <class T> void write(T& shared, T value) { __atomic_store_n(&shared, value, __ATOMIC_SEQ_CST); }
template <class T> T add(T& shared, T step) { return __atomic_fetch_add(&shared, step, __ATOMIC_SEQ_CST); }

// One caller at a time owns the workers. It opens its job to a number of them and works on it too. Then it closes the
// job and waits for those that have joined, but never for a worker that is yet to wake.
struct State {
  pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
  int workers = 0, sleepers = 0;
  const Job* job = nullptr;
  int owner_cpu = -1;
  alignas(64) int openings = 0;
  alignas(64) int finished = 0;
  alignas(64) int64 next_task = 0;
} state;

template <class Condition>
bool spin_until(Condition condition) {
  const auto now = [] {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000ll + time.tv_nsec;
  };
  for (const int64 deadline = now() + SPIN_NANOSECONDS; now() < deadline;) {
    for (int i = 0; i < 8; i++) {
      if (condition()) return true;
      asm volatile("${"yield" if target.arch == "neon" else "pause"}");
    }
  }
  return false;
}

bool take_opening() {
  int openings = read(state.openings);
  while (openings > 0)
    if (__atomic_compare_exchange_n(&state.openings, &openings, openings - 1, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
      return true;
  return false;
}

void work_on(const Job& job, int64& next_task, void* scratch) {
  const FloatMode mode(job.flush_denormals);
  for (int64 index; (index = add(next_task, 1ll)) < job.count;) job.task(job.context, index, scratch);
}

// When other threads spin on every core, as OpenMP's do between a model's layers, Linux wakes a worker on the core of
// the thread that woke it, where it adds nothing. A worker that finds itself there moves.
void leave_owners_cpu() {
#ifdef __linux__
  cpu_set_t allowed, others;
  const int cpu = sched_getcpu();
  if (cpu != read(state.owner_cpu) || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

void* worker(void*) {
  for (;;) {
    if (spin_until(take_opening)) {
      if (void* scratch = thread_memory(scratch_key, state.job->scratch_bytes))
        work_on(*state.job, state.next_task, scratch);
      add(state.finished, 1);
      continue;
    }
    pthread_mutex_lock(&state.mutex);
    add(state.sleepers, 1);
    if (read(state.openings) == 0) pthread_cond_wait(&state.wake, &state.mutex);
    add(state.sleepers, -1);
    pthread_mutex_unlock(&state.mutex);
    leave_owners_cpu();
  }
}

void start_workers(int wanted) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, 1 << 20);
  sigset_t all, before;  // workers inherit the mask, and signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; state.workers < wanted && pthread_create(&thread, &attributes, worker, nullptr) == 0;)
    state.workers++;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
}

bool run(const Job& job, int threads) {
  void* scratch = thread_memory(scratch_key, job.scratch_bytes);
  if (!scratch) return false;
  const int openings = int(job.count < threads ? job.count : threads) - 1;
  // If another thread's call has the workers, this one runs alone. Its tasks, and so its bits, are the same.
  if (openings <= 0 || pthread_mutex_trylock(&state.owner) != 0) {
    int64 next_task = 0;
    work_on(job, next_task, scratch);
    return true;
  }
  if (state.workers < openings) start_workers(openings);
  state.job = &job;
  state.next_task = state.finished = 0;
  write(state.openings, openings);
  if (read(state.sleepers) > 0) {
#ifdef __linux__
    write(state.owner_cpu, sched_getcpu());
#endif
    pthread_mutex_lock(&state.mutex);
    pthread_mutex_unlock(&state.mutex);
    pthread_cond_broadcast(&state.wake);
  }
  work_on(job, state.next_task, scratch);
  const int joined = openings - __atomic_exchange_n(&state.openings, 0, __ATOMIC_SEQ_CST);
  while (!spin_until([&] { return read(state.finished) == joined; })) sched_yield();
  pthread_mutex_unlock(&state.owner);
  return true;
}

void* shared_memory(int64 bytes) { return thread_memory(shared_key, bytes); }

// This must run once, before any job.
void start_pool() {
  pthread_key_create(&scratch_key, free);
  pthread_key_create(&shared_key, free);
  pthread_atfork(nullptr, nullptr, [] { state = State{}; });  // a child has none of the workers
}

constexpr Pool POOL = {run, shared_memory};
