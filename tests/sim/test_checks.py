"""Each check catches a seeded bug, and passes the same kernel without it."""

import numpy as np
import pytest

from qgen.errors import SimulationError
from qgen.sim import launch
from tests.sim.kernels import cuda

PRELUDE = r"""
#define ALL 0xffffffffu
unsigned address(const void* p) { return __cvta_generic_to_shared(p); }
void copy(int* to, const int* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(to)), "l"(from) : "memory");
}
void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int N> void wait() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }
int ldmatrix(const int* row) {
    int x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(x) : "r"(address(row)) : "memory");
    return x;
}
void barrier(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
"""
T = np.arange(64)
SHARED_RACE, GLOBAL_RACE, UNWAITED = "shared memory race", "global memory race", "before the wait for the cp.async"

# name: (body, the fault with `bug`, a block's output without it). Two blocks of 64 threads run, and in[i] is i.
CASES = {
    "load_past_end": ("o[t] = in[t + 64 + bug];", r"out of bounds.*byte 512 of args\[0\]", T + 64),
    "load_before_start": ("o[t] = in[t - bug];", "out of bounds", T),
    "store_past_end": ("o[t + bug * blockIdx.x] = t;", "out of bounds", T),
    "global_misaligned": (
        "int2 x = *(const int2*)(in + 2 * (t / 2) + bug); o[t] = x.x + x.y;",
        "misaligned",
        T // 2 * 4 + 1,
    ),
    "shared_past_end": ("s[t + 64 + bug] = t; o[t] = s[t + 64];", "out of bounds.*shared", T),
    "shared_misaligned": ("*(volatile int*)((char*)(s + t) + 2 * bug) = t; o[t] = s[t];", "misaligned", T),
    "local_past_end": ("volatile int a[4]; a[(t & 3) + bug] = t; o[t] = a[t & 3];", "out of bounds.*local", T),
    "unwritten": ("if (t >= bug) s[t] = t; __syncthreads(); o[t] = s[63 - t];", "unwritten shared", 63 - T),
    "unwritten_byte": (
        "volatile char* b = (volatile char*)(s + t); b[0] = t; b[1] = b[2] = 0; if (!bug) b[3] = 0; o[t] = s[t];",
        "unwritten shared",
        T,
    ),
    "read_after_write": ("s[t] = t; if (!bug) __syncthreads(); o[t] = s[63 - t];", SHARED_RACE, 63 - T),
    "write_after_read": (
        "s[t] = t; __syncthreads(); o[t] = s[63 - t]; if (!bug) __syncthreads(); s[t] = 0;",
        SHARED_RACE + ".*write after the read",
        63 - T,
    ),
    "write_after_broadcast": (
        "s[t] = t; __syncthreads(); o[t] = s[5]; bug ? __syncwarp() : __syncthreads(); if (t == 63) s[5] = 0;",
        SHARED_RACE + ".*write after the read",
        5 + 0 * T,
    ),
    "write_after_earlier_reader": (
        "s[t] = t; __syncthreads(); int x = s[t ^ 1]; o[t] = x + s[t]; if (!bug) __syncwarp(); s[t] = 0;",
        SHARED_RACE + ".*write after the read",
        T + (T ^ 1),
    ),
    "write_after_write": ("s[t] = 0; if (!bug) __syncthreads(); s[63 - t] = t; o[t] = s[63 - t];", SHARED_RACE, T),
    "colliding_writes": ("s[t >> bug] = t; __syncthreads(); o[t] = s[t];", SHARED_RACE + ".*different value", T),
    "lanes_of_a_warp": ("s[t] = t; if (!bug) __syncwarp(); o[t] = s[t ^ 1];", SHARED_RACE, T ^ 1),
    "warp_barrier_across_warps": ("s[t] = t; __syncwarp(); o[t] = s[t ^ (16 << bug)];", SHARED_RACE, T ^ 16),
    "half_warp_barrier": ("s[t] = t; __syncwarp(0xffffu << (t & 16)); o[t] = s[t ^ (8 << bug)];", SHARED_RACE, T ^ 8),
    "named_barrier": ("s[t] = t; barrier(1 + t / 32, 32); o[t] = s[t ^ (16 << bug)];", SHARED_RACE, T ^ 16),
    "shared_atomic": (
        "if (!t) s[0] = 0; __syncthreads(); atomicAdd((int*)s, t); if (!bug) __syncthreads(); o[t] = s[0];",
        SHARED_RACE + ".*after the atomic",
        T.sum() + 0 * T,
    ),
    "ldmatrix_of_own_row": (
        "for (int i = 0; i < 4; i++) if (t % 32 < 8) s[4 * t % 96 + i] = 4 * (t % 32) + i;"
        "if (!bug) __syncwarp(); o[t] = ldmatrix((int*)s + t / 32 * 32 + t % 8 * 4);",
        SHARED_RACE,
        T % 32,
    ),
    "blocks_write_one_place": ("out[t + !bug * blockIdx.x * 64] = t + bug * blockIdx.x;", GLOBAL_RACE, T),
    "block_reads_another": (
        "o[t] = t; __syncthreads(); o[t] = ((volatile int*)out)[(o - out + t) ^ bug * 64];",
        GLOBAL_RACE,
        T,
    ),
    "global_write_after_read": ("int x = o[63 - t]; if (!bug) __syncthreads(); o[t] = x + t;", GLOBAL_RACE, T),
    "last_block_without_fence": (
        "o[t] = t; if (!bug) __threadfence(); __syncthreads(); if (!t) s[0] = atomicAdd((int*)in, 1); __syncthreads();"
        "if (s[0]) o[t] = ((volatile int*)out)[(o - out + t) ^ 64];",
        GLOBAL_RACE,
        T,
    ),
    "last_block_counts_before_its_barrier": (
        "o[t] = t; __threadfence(); if (!bug) __syncthreads(); if (!t) s[0] = atomicAdd((int*)in, 1); __syncthreads();"
        "if (s[0]) o[t] = ((volatile int*)out)[(o - out + t) ^ 64];",
        GLOBAL_RACE,
        T,
    ),
    "last_block_reads_before_its_barrier": (
        "o[t] = t; __syncthreads(); if (!t) { __threadfence(); atomicAdd((int*)in, 1); } if (!bug) __syncthreads();"
        "if (blockIdx.x) o[t] = ((volatile int*)out)[t];",
        GLOBAL_RACE,
        T,
    ),
    "widened_load_still_checks_its_used_bytes": (
        r"""for (int i = 0; i < 3 - bug; i++) if (t < 32) s[4 * t + i] = t; __syncthreads(); int x;
        asm volatile("{.reg .b32 r<3>; .pragma \"used_bytes_mask 0xfff\"; ld.shared.v4.b32 {r0, r1, %0, r2}, [%1];}"
                     : "=r"(x) : "r"(address((int*)s + t % 32 * 4)) : "memory");
        o[t] = x;""",
        "unwritten shared",
        T % 32,
    ),
    "write_after_many_reads": (
        "s[t] = t; __syncthreads(); o[t] = s[63 - t]; if (!bug) __syncthreads();"
        "for (int i = 0; i < 3 * in[100]; i++) (void)s[t]; s[t] = 0;",
        SHARED_RACE + ".*write after the read",
        63 - T,
    ),
    "barrier_out_of_range": ("barrier(15 + bug, 64); o[t] = t;", "only 16 barriers", T),
    "barrier_counts_absent_threads": (
        "barrier(1 + t / 32, 32 + 64 * bug); o[t] = t;",
        "deadlock: barrier 1 has only 32 of its 96",
        T,
    ),
    "barriers_by_name": ('asm volatile("bar.sync %0;" ::"r"(bug * t / 32)); o[t] = t;', "name different barriers", T),
    "unequal_membermasks": (
        "o[t] = __shfl_xor_sync(ALL >> (bug && t == 0), t, 1);",
        "do not all give the same",
        T ^ 1,
    ),
    "async_source_too_long": (
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.wait_all;"'
        '::"r"(address((int*)s + t)), "l"(in + t), "r"(4 + bug) : "memory"); o[t] = s[t];',
        "source size",
        T,
    ),
    "async_unwaited": ("copy((int*)s + t, in + t); commit(); if (!bug) wait<0>(); o[t] = s[t];", UNWAITED, T),
    "async_uncommitted": ("copy((int*)s + t, in + t); if (!bug) commit(); wait<0>(); o[t] = s[t];", UNWAITED, T),
    "async_wrong_group": (
        "copy((int*)s + t, in + t); commit(); copy((int*)s + 64 + t, in); commit(); wait<1>(); o[t] = s[t + 64 * bug];",
        UNWAITED,
        T,
    ),
    "async_barrier_before_wait": (
        "copy((int*)s + t, in + t); commit(); if (!bug) wait<0>(); __syncthreads(); wait<0>(); o[t] = s[63 - t];",
        SHARED_RACE,
        63 - T,
    ),
    "async_overwrites_stage": (
        "s[t] = t; __syncwarp(); o[t] = s[t ^ 1]; if (!bug) __syncwarp(); copy((int*)s + t, in);",
        SHARED_RACE + ".*write after the read",
        T ^ 1,
    ),
    "async_source_past_end": (
        "copy((int*)s + t, in + 64 + t + bug); commit(); wait<0>(); o[t] = s[t];",
        "out of bounds",
        T + 64,
    ),
    "barrier_skipped_by_a_warp": ("if (t >= 32 * bug) __syncthreads(); o[t] = t;", "divergent barrier", T),
    "barrier_in_uneven_loop": (
        "for (int i = 0; i < in[3 + bug * t]; i++) __syncthreads(); o[t] = t;",
        "divergent barrier",
        T,
    ),
    "two_barriers": (
        'if (t < 32 * bug) asm volatile("bar.sync 1;"); else __syncthreads(); o[t] = t;',
        "divergent barrier",
        T,
    ),
    "shuffle_names_absent_lane": (
        "int x = t; if (t % 32 < 16) x = __shfl_xor_sync(bug ? ALL : 0xffff, t, 1); o[t] = x;",
        "divergent warp",
        np.where(T % 32 < 16, T ^ 1, T),
    ),
    "lane_outside_membermask": ("o[t] = __shfl_xor_sync(ALL >> bug, t, 1);", "not in its own membermask", T ^ 1),
    "ldmatrix_in_part_of_a_warp": (
        "s[t] = t; __syncthreads(); int x = 0; if (t >= bug) x = ldmatrix((int*)s + t % 8 * 4); o[t] = x;",
        "all 32 threads",
        T % 32,
    ),
    "trap": ("if (bug && t == 9) __trap(); o[t] = t;", r"trapped, at `trap`.*block \(0, 0, 0\), thread \(9, 0, 0\)", T),
}


@pytest.fixture(scope="module", params=["sm_80", "sm_120"])
def module(request):
    kernels = (
        f"""extern "C" __global__ void {name}(const int* in, int* out, int bug) {{
            __shared__ __align__(16) volatile int s[128];
            int t = threadIdx.x, *o = out + blockIdx.x * 64;
            {body}
        }}"""
        for name, (body, _, _) in CASES.items()
    )
    return cuda(PRELUDE + "\n".join(kernels), request.param)


def run(module, name, bug):
    out = np.zeros((2, 64), np.int32)
    launch(module, name, 2, 64, [np.arange(128, dtype=np.int32), out, bug])
    return out


@pytest.mark.parametrize("name", CASES)
def test_seeded_bug_is_caught_and_its_twin_passes(module, name):
    _, message, expected = CASES[name]
    np.testing.assert_array_equal(run(module, name, bug=0), [expected, expected])
    with pytest.raises(SimulationError, match=message) as fault:
        run(module, name, bug=1)
    assert fault.match(r"at `.+` \(PTX line \d+\) in block \(\d, 0, 0\), thread \(\d+, 0, 0\)")


def test_race_between_blocks_that_run_far_apart():
    source = """extern "C" __global__ void k(int* out, int bug) {
        if (threadIdx.x == 0) out[blockIdx.x] = 1 + out[blockIdx.x ? blockIdx.x : 99 * bug];
    }"""
    out = np.zeros(100, np.int32)
    launch(cuda(source), "k", 100, 1024, [out, 0])
    assert (out == 1).all()
    with pytest.raises(SimulationError, match=r"write after the read by block \(0, 0, 0\).* in block \(99, 0, 0\)"):
        launch(cuda(source), "k", 100, 1024, [out, 1])


@pytest.mark.parametrize(
    "second_block",
    [
        "if (t == 0) atomicAdd(count, 1); if (t < 32 && t >= 16 * bug) { __syncwarp(~0u << 16 * bug); READ }",
        'if (t == 0) { atomicAdd(count, 1); if (bug) asm volatile("exit;"); } __syncthreads(); READ',
    ],
)
def test_only_a_thread_that_reaches_a_barrier_shares_what_it_acquired(second_block):
    source = f"""#define READ if (t == 20) out[1] = out[0];
    extern "C" __global__ void k(int* out, int* count, int bug) {{
        const int t = threadIdx.x;
        if (blockIdx.x == 0 && t == 0) out[0] = 7, __threadfence(), atomicAdd(count, 1);
        __syncthreads();
        if (blockIdx.x == 0) return;
        {second_block}
    }}"""
    out = np.zeros(2, np.int32)
    launch(cuda(source), "k", 2, 64, [out, np.zeros(1, np.int32), 0])
    assert out.tolist() == [7, 7]
    with pytest.raises(SimulationError, match="race"):
        launch(cuda(source), "k", 2, 64, [out, np.zeros(1, np.int32), 1])
