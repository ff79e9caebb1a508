"""Arguments, launch limits, the arrays that a kernel may reach, and the counters."""

import mmap
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from qgen.errors import SimulationError
from qgen.sim import launch
from tests.sim.kernels import cuda, ptx

SOURCE = r"""
struct Args { const short* from; short* to; long long steps[2]; };
extern "C" __global__ void copy(const __grid_constant__ Args args, int which) {
    long long i = blockIdx.x * blockDim.x + threadIdx.x;
    args.to[i * args.steps[which]] = args.from[i * args.steps[0]];
}
extern "C" __global__ void scalars(double* out, signed char a, int b, float c, double d, long long e) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}
extern "C" __global__ void place(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[block * 42 + thread] = 1000 * block + thread;
}
"""


@pytest.fixture(scope="module")
def module():
    return cuda(SOURCE)


def test_a_parameter_is_loaded_whole_whatever_its_mask_says():
    body = """.reg .b64 base, to; .reg .b32 low, high; mov.b64 base, pair; ld.param.u64 to, [out];
    .pragma "used_bytes_mask 15"; ld.param.v2.u32 {low, high}, [base]; st.global.u32 [to], high;"""
    out = np.zeros(1, np.int32)
    launch(ptx(body, ".param .u64 out, .param .align 8 .b8 pair[8]"), "k", 1, 1, [out, struct.pack("ii", 1, 2)])
    assert out.tolist() == [2]


def copy(module, source, target, memory, **options):
    args = struct.pack("QQqq", source.ctypes.data, target.ctypes.data, source.strides[0] // 2, target.strides[0] // 2)
    return launch(module, "copy", 1, len(target), [args, 1], memory=memory, **options)


def test_three_dimensions_and_blocks_that_end_within_a_warp(module):
    out = np.zeros((210, 42), np.int32)
    launch(module, "place", (5, 6, 7), (7, 3, 2), [out])
    np.testing.assert_array_equal(out, 1000 * np.arange(210)[:, None] + np.arange(42))


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_scalars_take_the_declared_type(arch):
    out = np.zeros(5)
    launch(cuda(SOURCE, arch), "scalars", 1, 1, [out, -3, np.int32(-70000), 0.1, 0.1, -(2**40)])
    assert out.tolist() == [-3, -70000, float(np.float32(0.1)), 0.1, -(2**40)]


@pytest.mark.parametrize(
    ("index", "value"),
    [(1, 256), (2, 2**32), (2, 1.0), (2, np.int64(1)), (2, np.float32(1)), (3, np.float64(1)), (3, 1e39),
     (3, np.int32(1)), (2, np.zeros(1)), (0, None), (0, "text"), (5, bytes(8))],
)  # fmt: skip
def test_an_argument_that_does_not_fit_is_refused(module, index, value):
    args = [np.zeros(5), 0, 0, 0.0, 0.0, 0]
    args[index] = value
    with pytest.raises(SimulationError, match=f"argument {index} of scalars"):
        launch(module, "scalars", 1, 1, args)


def test_struct_size_and_argument_count(module):
    data = np.arange(2, dtype=np.int16)
    fields = np.array((data.ctypes.data, data.ctypes.data + 2, 0, 0), "u8,u8,i8,i8")[()]
    launch(module, "copy", 1, 1, [fields, 0], memory=[data])
    assert data.tolist() == [0, 0]
    with pytest.raises(SimulationError, match=r"a struct of 32 bytes.*24 bytes"):
        launch(module, "copy", 1, 1, [bytes(24), 0])
    with pytest.raises(SimulationError, match="takes 2 arguments, not 1"):
        launch(module, "copy", 1, 1, [fields])
    with pytest.raises(SimulationError, match=r"out of bounds.*param"):
        launch(module, "copy", 1, 1, [fields, 2], memory=[data])


@pytest.mark.parametrize(
    ("options", "legal", "illegal"),
    [
        ({}, (1, 1024, 0), (1, (32, 33), 0)),
        ({}, (1, (1, 1, 64), 0), (1, (1, 1, 65), 0)),
        ({}, ((1, 2), 1, 0), ((1, 65536), 1, 0)),
        ({}, (1, 1, 0), (0, 1, 0)),
        ({"directives": ".maxntid 64, 1, 1"}, (1, (8, 8), 0), (1, 65, 0)),
        ({"directives": ".reqntid 64"}, (1, 64, 0), (1, 32, 0)),
        ({"arch": "sm_86"}, (1, 1, 99 * 1024), (1, 1, 99 * 1024 + 1)),
        ({"arch": "sm_90a"}, (1, 1, 227 * 1024), (1, 1, 227 * 1024 + 1)),
    ],
)
def test_launch_limits(options, legal, illegal):
    kernel = ptx("ret;", params="", **options)
    assert launch(kernel, "k", *legal[:2], [], legal[2], count=True).instructions > 0
    with pytest.raises(SimulationError, match="launch limit"):
        launch(kernel, "k", *illegal[:2], [], illegal[2])


def test_dynamic_shared_memory_ends_where_the_launch_says():
    kernel = ptx("st.shared.u32 [extra+60], 1;", params="", before=".extern .shared .align 16 .b8 extra[];")
    launch(kernel, "k", 1, 1, [], 64)
    with pytest.raises(SimulationError, match="out of bounds"):
        launch(kernel, "k", 1, 1, [], 63)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ptx("ret; unreached: ret;").replace(" k(", " other("), "no such kernel; it has: other"),
        ("int main() {}", "not PTX"),
        (ptx("ret;")[:-1], "does not end"),
        (ptx("bra nowhere;"), "no label nowhere"),
        (ptx("pmevent 1;"), r"unknown instruction `pmevent 1` \(PTX line 6\)"),
        (ptx("wgmma.fence.sync.aligned;"), r"`wgmma.fence.sync.aligned` \(PTX line 6\) needs `.target sm_90a`"),
        (ptx("setmaxnreg.dec.sync.aligned.u32 24;"), "needs `.target sm_90a`"),
        (ptx("setmaxnreg.dec.sync.aligned.u32 100;", arch="sm_90a"), "multiple of 8"),
        (ptx(".reg .b32 r; add.sideways.s32 r, 1, 2;"), r"unknown instruction.*no \.sideways"),
        (ptx(".reg .b32 r; add.s32 r, 1;"), "unknown instruction.*operands"),
        (ptx(".reg .b32 r; mov.u32 r, %clock;"), "%clock is no register"),
    ],
)
def test_ptx_that_cannot_run_is_refused(text, message):
    with pytest.raises(SimulationError, match=message):
        launch(text, "k", 1, 1, [0])


def test_strided_reversed_and_broadcast_views(module):
    source, target = np.arange(40).astype(ml_dtypes.bfloat16), np.zeros((8, 3), ml_dtypes.bfloat16)
    reversed_source, repeated = source[::-5], np.broadcast_to(source[3:4], 8)
    copy(module, reversed_source, target[:, 0], [reversed_source, target[:, 0]])
    copy(module, repeated, target[::-1, 2], [repeated, target[::-1, 2]])
    np.testing.assert_array_equal(target.T.astype(int), [range(39, 0, -5), [0] * 8, [3] * 8])


def test_stores_stay_within_the_elements_of_writable_arrays(module):
    source, target = np.ones(8, np.int16), np.zeros((8, 2), np.int16)
    with pytest.raises(SimulationError, match=r"between the elements of memory\[1\]"):
        copy(module, source, target[:7, 1], [source, target[:, 0]])
    with pytest.raises(SimulationError, match="out of bounds"):
        copy(module, source, target[:, 0], [source])
    target.flags.writeable = False
    with pytest.raises(SimulationError, match=r"memory\[1\], which is read-only"):
        copy(module, source, target[:, 0], [source, target])
    assert not target.any()


def test_a_pool_of_over_4_gb_is_touched_only_where_the_kernel_goes(module):
    pool = np.frombuffer(mmap.mmap(-1, 5 << 30), np.int16)
    source, target = pool[:: 1 << 29], pool[7 :: 1 << 29]
    source[:] = range(1, 6)
    copy(module, source, target, [pool, source])
    assert target.tolist() == [1, 2, 3, 4, 5]


def test_launches_from_several_threads(module):
    def run(seed):
        source, target = np.full(64, seed, np.int16), np.zeros(64, np.int16)
        copy(module, source, target, [source, target])
        return target.tolist() == [seed] * 64

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(40)))


@pytest.mark.parametrize(("step", "sectors"), [(1, 4), (4, 16), (16, 64)])
def test_global_traffic(module, step, sectors):
    room = np.zeros(2048, np.int16)
    aligned = room[-room.ctypes.data % 32 // 2 :]
    source, target = aligned[64::step][:64], aligned[:64]
    counters = copy(module, source, target, [source, target], count=True)
    read, written = counters.memory
    assert (read.bytes_read, read.sectors_read, read.bytes_written) == (128, sectors, 0)
    assert (written.bytes_written, written.sectors_written, written.bytes_read) == (128, 4, 0)
    assert (counters.traffic.bytes_read, counters.traffic.sectors_written) == (128, 4)


@pytest.mark.parametrize(
    ("access", "bytes_read", "sectors"),
    [
        ("cp.async.cg.shared.global [a], [g], 16, 5", 32 * 5, 16),
        ("cp.async.cg.shared.global [a], [g], 16, 0", 0, 0),
        ('.pragma "used_bytes_mask 4095"; ld.global.v4.b32 {r0, r1, r2, r3}, [g]', 32 * 16, 16),
    ],
)
def test_a_partial_read_counts_each_sector_once(access, bytes_read, sectors):
    room = np.zeros(544, np.uint8)
    body = f""".reg .b32 r<4>, a; .reg .b64 g; ld.param.u64 g, [out];
        mul.lo.u32 a, %tid.x, 16; mad.wide.u32 g, a, 1, g; {access};"""
    traffic = launch(ptx(body), "k", 1, 32, [room[-room.ctypes.data % 32 :]], 512, count=True).traffic
    assert (traffic.bytes_read, traffic.sectors_read) == (bytes_read, sectors)


def test_a_plain_import_reaches_the_simulator_without_loading_it():
    code = "import sys, qgen; assert 'qgen.sim' not in sys.modules; qgen.sim.launch"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_instructions_count_once_a_warp():
    body = """.reg .b32 i; .reg .pred p; mov.u32 i, %tid.x;
        again: add.u32 i, i, 32; setp.lt.u32 p, i, 97; @p bra again;"""
    counters = launch(ptx(body, params=""), "k", 3, 64, [], count=True)
    assert [line.executed for line in counters.lines] == [6, 21, 21, 21]  # Lane 0 keeps its warp for a fourth turn.
    assert (counters.instructions, counters.by_mnemonic["add"]) == (69, 21)


@pytest.mark.parametrize(
    ("access", "stride", "wavefronts", "conflicts"),
    [
        ("ld.shared.b32 r0, [a]", 4, 1, 0),
        ("ld.shared.b32 r0, [a]", 0, 1, 0),
        ("ld.shared.u8 r0, [a]", 1, 1, 0),
        ("ld.shared.b32 r0, [a]", 8, 2, 1),
        ("st.shared.b32 [a], r0", 128, 32, 31),
        ("ld.shared.v2.b32 {r0, r1}, [a]", 8, 2, 0),
        ("ld.shared.v2.b32 {r0, r1}, [a]", 0, 1, 0),
        ("ld.shared.v4.b32 {r0, r1, r2, r3}, [a]", 16, 4, 0),
        ("ld.shared.v4.b32 {r0, r1, r2, r3}, [a]", 32, 8, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r0, r1}, [a]", 128, 16, 14),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r0, r1, r2, r3}, [a]", 144, 4, 0),
        ("cp.async.cg.shared.global [a], [g], 16", 64, 16, 12),
    ],
)
def test_bank_conflicts(access, stride, wavefronts, conflicts):
    fill = "".join(f"st.shared.v4.b32 [a+{512 * i}], {{0, 0, 0, 0}};" for i in range(9))
    body = f""".reg .b32 r<4>, a; .reg .b64 g; ld.param.u64 g, [out]; mul.lo.u32 a, %tid.x, 16; {fill} bar.sync 0;
        mul.lo.u32 a, %tid.x, {stride}; {access};"""
    counters = launch(ptx(body), "k", 1, 32, [np.zeros(4, np.int32)], 9 * 512, count=True)
    assert (counters.lines[-1].shared_wavefronts, counters.lines[-1].bank_conflicts) == (wavefronts, conflicts)
    assert (counters.shared_wavefronts, counters.bank_conflicts) == (36 + wavefronts, conflicts)


def test_peak_bytes_in_flight():
    stage = "cp.async.cg.shared.global [a+{}], [g], 16; cp.async.commit_group; cp.async.wait_group 2;"
    body = ".reg .b32 a; .reg .b64 g; ld.param.u64 g, [out]; mul.lo.u32 a, %tid.x, 16;"
    body += "".join(stage.format(1024 * i) for i in range(5))
    assert launch(ptx(body), "k", 4, 64, [np.zeros(4, np.int32)], 5120, count=True).peak_async_bytes == 3 * 1024
