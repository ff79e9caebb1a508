/*# Needs cuda/hopper/wgmma.h. #*/
// ---- Stages that one warpgroup fills and others multiply (cuda/hopper/pipeline.h)

// A phase ends when the barrier has had its count of arrivals, and the next begins.
struct Mbarrier {
  uint64 state;

  INLINE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The phase will not end before this thread's cp.async have landed.
  INLINE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Waits for the end of the phase of this parity. To a new barrier, an odd phase has just ended.
  INLINE void wait(uint32 parity) {
    asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A ring of stages in shared memory. Stage is what the tensor cores read, and Note is its metadata.
template <class Stage, class Note, int STAGES>
struct Pipeline {
  Stage stages[STAGES];
  Note notes[STAGES];
  Mbarrier full[STAGES], empty[STAGES];

  // One thread calls this, before a barrier. The arguments count threads.
  INLINE void init(int producers, int consumers) {
    UNROLL for (int i = 0; i < STAGES; ++i) full[i].init(producers), empty[i].init(consumers);
  }

  // A thread's pipeline state, from which follow its stage and phase. Every thread takes every turn, in order.
  struct Turn {
    Pipeline* pipeline;
    uint32 number = 0;

    INLINE void operator++() { ++number; }
    INLINE Turn previous() const { return {pipeline, number - 1}; }
    INLINE Stage& stage() const { return pipeline->stages[number % STAGES]; }
    INLINE Note& note() const { return pipeline->notes[number % STAGES]; }

    // A producer acquires the stage, fills it and commits it. What IS_COPIED by cp.async lands after the commit, so the
    // proxy fence is then left to the consumers.
    INLINE void acquire() const { pipeline->empty[number % STAGES].wait(number / STAGES % 2 ^ 1); }

    template <bool IS_COPIED>
    INLINE void commit() const {
      if constexpr (IS_COPIED) pipeline->full[number % STAGES].expect_copies();
      else proxy_fence();
      pipeline->full[number % STAGES].arrive();
    }

    // A consumer waits for the stage, and releases it when its products have ended.
    template <bool IS_COPIED>
    INLINE void wait() const {
      pipeline->full[number % STAGES].wait(number / STAGES % 2);
      if constexpr (IS_COPIED) proxy_fence();
    }

    INLINE void release() const { pipeline->empty[number % STAGES].arrive(); }
  };
};
