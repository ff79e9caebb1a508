"""Exchanges between lanes, matrix fragments and control flow."""

import ml_dtypes
import numpy as np
import pytest

from qgen.sim import launch
from tests.sim.kernels import cuda, ptx

T = np.arange(64)
LANE, BASE = T % 32, T // 32 * 32


def collatz(n):
    return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)


# The body sets x in each thread t of a block of 64. in[i] is i, which the compiler cannot know.
CASES = {
    "shuffle_up": ("x = __shfl_up_sync(ALL, t, 3, 8);", np.where(T % 8 < 3, T, T - 3)),
    "shuffle_down": ("x = __shfl_down_sync(ALL, t, 3, 16);", np.where(T % 16 > 12, T, T + 3)),
    "shuffle_index": ("x = __shfl_sync(ALL, t, 5 * t, 4);", T // 4 * 4 + 5 * T % 4),
    "ballot": ("x = __ballot_sync(ALL, t % 31 == 0);", np.where(T < 32, 1 - 2**31, 2**30)),
    "any_all": ("x = __any_sync(ALL, t == 3) + 2 * __all_sync(ALL, t != 3);", np.where(T < 32, 1, 2)),
    "match": ("x = __match_any_sync(ALL, t / 8) >> (t & 24);", 0xFF),
    "reduce": ("x = __reduce_add_sync(ALL, t);", 32 * BASE + 496),
    "reduce_halves": ("x = __reduce_min_sync(0xffffu << (t & 16), t - 20);", T // 16 * 16 - 20),
    "count": ("x = __syncthreads_count(t % 3 == 0) + 100 * __syncthreads_and(t) + 1000 * __syncthreads_or(t);", 1022),
    "atomic_turns": ("if (!t) s[0] = 0; __syncthreads(); x = atomicAdd(s, 2);", 2 * T),
    "active_mask": ("if (in[t] % 2) x = __activemask() >> 1;", T % 2 * 0x5555_5555),
    "table": ("x = table[in[t] % 4] + counts[in[t] % 2];", np.array([3, -1, 4, -1])[T % 4] + (7 + T % 2)),
    "call": ("x = sum({t, 2 * t}) + sum({1, in[t]});", 4 * T + 1),
    "generic_pointer": (
        "int own[2] = {t, t}; s[t] = -t; x = read(t % 3 ? t % 3 == 1 ? s + t : in + t : own + t % 2);",
        np.where(T % 3 == 1, -T, T),
    ),
    "uneven_loop": (
        "for (int n = in[t] + 1; n != 1; x++) n = n % 2 ? 3 * n + 1 : n / 2; x = __shfl_xor_sync(ALL, x, 1);",
        [collatz((t ^ 1) + 1) for t in T],
    ),
    "continue_then_barrier": (
        "for (int i = 0; i < in[5]; i++) { __syncthreads(); if (in[t + i] % 3 == 0) continue;"
        "for (int j = 0; j < in[t % 4]; j++) { if (in[j] == i) break; x += in[j + 1]; } }",
        [sum(sum(range(1, min(t % 4, i) + 1)) for i in range(5) if (t + i) % 3) for t in T],
    ),
    "switch": (
        "switch (in[t] % 7) { case 0: x = in[9]; break; case 1: x = in[t] / 3; case 2: x += in[4]; break;"
        "case 3: x = read(in); break; case 4: x = in[t + 1]; break; case 5: x = -in[2]; } __syncwarp();",
        [(9, t // 3 + 4, 4, 0, t + 1, -2, 0)[t % 7] for t in T],
    ),
    "early_exit": (
        "if (t >= 32) { atomicAdd(out + blockIdx.x * 64 + t, 3); return; } s[t] = t; __syncthreads(); x = s[31 - t];",
        np.where(T < 32, 31 - T, 3),
    ),
    "zero_fill": (
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.wait_all;"'
        '::"r"((int)__cvta_generic_to_shared(s + t)), "l"(t % 5 ? table_in_memory : nullptr), "r"(t % 5) : "memory");'
        "x = s[t];",
        0x0403_0201 % 256 ** (T % 5),
    ),
}
PRELUDE = """
#define ALL 0xffffffffu
__constant__ short table[4] = {3, -1, 4, -1};
__device__ int counts[2] = {7, 8}, table_in_memory[1] = {0x04030201};
struct Pair { int a, b; };
__noinline__ int sum(Pair p) { return p.a + p.b; }
__noinline__ int read(const int* p) { return *p; }
"""


@pytest.fixture(scope="module", params=["sm_80", "sm_120"])
def module(request):
    kernels = (
        f"""extern "C" __global__ void k_{name}(const int* in, int* out) {{
            __shared__ int s[64];
            int t = threadIdx.x, x = 0;
            {body}
            out[blockIdx.x * 64 + t] = x;
        }}"""
        for name, (body, _) in CASES.items()
    )
    return cuda(PRELUDE + "\n".join(kernels), request.param)


@pytest.mark.parametrize("name", CASES)
def test_kernel(module, name):
    out = np.zeros((3, 64), np.int32)
    launch(module, f"k_{name}", 3, 64, [np.arange(128, dtype=np.int32), out])
    np.testing.assert_array_equal(out, np.broadcast_to(CASES[name][1], out.shape))


def run_warp(code, registers):
    """Run code on one warp, whose registers r0.. start as the columns of `registers`. Returns them."""
    table = np.ascontiguousarray(registers).view(np.uint32)
    count = table.shape[1]
    loads = "".join(f"ld.global.b32 r{i}, [a+{4 * i}];" for i in range(count))
    stores = "".join(f"st.global.b32 [a+{4 * i}], r{i};" for i in range(count))
    body = f""".reg .b32 r<{count}>, t, u; .reg .b64 a; .reg .pred p;
        ld.param.u64 a, [out]; mov.u32 t, %laneid; mad.wide.u32 a, t, {4 * count}, a; {loads} {code} {stores}"""
    launch(ptx(body), "k", 1, 32, [table], shared_mem=512)
    return table


def test_lanes_meet_at_a_block_that_comes_earlier_in_the_text():
    code = """setp.lt.u32 p, t, 9; @p bra cold;
        join: shfl.sync.bfly.b32 r0, r0, 16, 31, -1; bra done;
        cold: mov.u32 r0, 1; bra join;
        done:"""
    np.testing.assert_array_equal(run_warp(code, np.zeros((32, 1), np.uint32))[:, 0], (LANE[:32] ^ 16) < 9)


def test_a_loop_with_two_entries_and_a_branch_table():
    code = """and.b32 u, t, 1; targets: .branchtargets first, second; brx.idx u, targets;
        first: add.u32 r0, r0, 1;
        second: add.u32 r0, r0, 10; setp.lt.u32 p, r0, t; @p bra first;
        bar.sync 0;"""
    expected = [next(n for n in range(11 - t % 2, 99, 11) if n >= t) for t in range(32)]
    np.testing.assert_array_equal(run_warp(code, np.zeros((32, 1), np.uint32))[:, 0], expected)


def test_elect_picks_one_lane():
    table = run_warp("elect.sync r0|p, -1; selp.u32 r1, 1, 0, p;", np.zeros((32, 2), np.uint32))
    np.testing.assert_array_equal(table[:, 1], table[:, 0] == LANE[:32])
    assert table[:, 1].sum() == 1


def test_stmatrix_and_movmatrix_transpose():
    tile = np.arange(64, dtype=np.uint16).reshape(8, 8)
    code = """movmatrix.sync.aligned.m8n8.trans.b16 r1, r0; shl.b32 u, t, 4;
        stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [u], {r0}; bar.warp.sync -1;
        shl.b32 u, t, 2; ld.shared.b32 r2, [u];"""
    table = run_warp(code, np.tile(tile.reshape(32, 2), 3))
    for column in (1, 2):
        np.testing.assert_array_equal(table[:, column].copy().view(np.uint16).reshape(8, 8), tile.T)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_stmatrix_puts_each_row_where_its_lane_says(count, trans):
    tiles = np.arange(64 * count, dtype=np.uint16).reshape(count, 8, 8)
    names = ", ".join(f"r{i}" for i in range(count))
    code = f"""xor.b32 u, t, 5; shl.b32 u, u, 4;
        stmatrix.sync.aligned.m8n8.x{count}{trans}.shared::cta.b16 [u], {{{names}}}; bar.warp.sync -1;
        shl.b32 u, t, {count // 2 + 2}; ld.shared.v{count}.b32 {{{names}}}, [u];"""
    table = run_warp(code, np.hstack(tiles.reshape(count, 32, 2)))
    rows = (tiles.swapaxes(1, 2) if trans else tiles).reshape(-1, 8)
    np.testing.assert_array_equal(table.view(np.uint16).reshape(-1, 8), rows[np.arange(8 * count) ^ 5])


@pytest.mark.parametrize(("a", "c", "expected"), [(1 / 16, 2048, 2048), (3 / 16, 2048, 2052), (4096, 0, np.inf)])
def test_a_float16_accumulator_rounds_and_overflows(a, c, expected):
    code = "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {r0, r1}, {r2, r2, r2, r2}, {r3, r3}, {r0, r1};"
    table = run_warp(code, np.tile(np.float16([c, c, a, 1]).repeat(2), (32, 1)))
    np.testing.assert_array_equal(table.view(np.float16)[:, :4], expected)


@pytest.mark.parametrize(
    ("form", "a_type", "b_type", "c_type"),
    [
        ("m16n8k16.row.col.f32.f16.f16.f32", np.float16, np.float16, np.float32),
        ("m16n8k16.row.col.f16.f16.f16.f16", np.float16, np.float16, np.float16),
        ("m16n8k8.row.col.f16.f16.f16.f16", np.float16, np.float16, np.float16),
        ("m16n8k8.row.col.f32.bf16.bf16.f32", ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
        ("m16n8k32.row.col.s32.u8.s8.s32", np.uint8, np.int8, np.int32),
        ("m16n8k16.row.col.s32.s8.u8.s32", np.int8, np.uint8, np.int32),
        ("m16n8k32.row.col.f32.e4m3.e5m2.f32", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float32),
    ],
)
def test_mma_follows_the_fragment_formulas_of_the_isa(form, a_type, b_type, c_type):
    depth, per = int(form.split(".")[0].split("k")[1]), 4 // np.dtype(a_type).itemsize
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-4, 5, shape).astype(t)
        for shape, t in (((16, depth), a_type), ((depth, 8), b_type), ((16, 8), c_type))
    )
    group, member = LANE[:32, None] // 4, LANE[:32, None] % 4
    i, j, k = np.arange(depth // 2), np.arange(depth // 4), np.arange(4)
    a_part = a[group + 8 * (i // per % 2), member * per + i % per + 4 * per * (i // (2 * per))]
    b_part = b[member * per + j % per + 4 * per * (j // per), group]
    c_index = (group + 8 * (k // 2), 2 * member + k % 2)
    parts = [np.ascontiguousarray(part).view(np.uint32) for part in (c[c_index], a_part, b_part)]
    names = iter(range(10))
    d, left, right = ("{" + ",".join(f"r{next(names)}" for _ in part.T) + "}" for part in parts)
    table = run_warp(f"mma.sync.aligned.{form} {d}, {left}, {right}, {d};", np.hstack(parts))
    expected = a.astype(np.float64) @ b.astype(np.float64) + c
    np.testing.assert_array_equal(table[:, : parts[0].shape[1]].copy().view(c_type), expected[c_index])
