"""PTX from another compiler: qgen's kernels and its simulator cannot share a mistake about fragment layouts."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from qgen.errors import SimulationError
from qgen.sim import launch


def source(name):
    return (Path(__file__).parent / "triton" / f"{name}.ptx").read_text()


def run(ptx, name, grid, args, threads=128):
    scratch = [0] * (len(re.findall(r"^\.param", ptx, re.MULTILINE)) - len(args))
    shared = int(re.search(r"shared_mem=(\d+)", ptx)[1])
    return launch(ptx, name, grid, threads, args + scratch, shared, count=True)


@pytest.mark.parametrize(
    ("name", "dtype", "result", "depth_per_mma"),
    [("f16", np.float16, np.float16, 16), ("bf16", ml_dtypes.bfloat16, np.float32, 16), ("s8", np.int8, np.int32, 32)],
)
def test_matmul_is_exact_on_small_integers(name, dtype, result, depth_per_mma):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (100, 160)), rng.integers(-4, 5, (160, 192))
    c = np.zeros((100, 192), result)
    counters = run(source(f"matmul_{name}"), "matmul", (2, 3), [a.astype(dtype), b.astype(dtype), c, 100, 192, 160])
    np.testing.assert_array_equal(c, a @ b)
    assert counters.mma == 128 * 192 * 160 // (16 * 8 * depth_per_mma)
    assert counters.args[2].bytes_written == c.nbytes


def attend(ptx):
    q, k, v = np.random.default_rng(1).standard_normal((3, 2, 150, 64)).astype(np.float16)
    out = np.zeros(q.shape, np.float32)
    counters = run(ptx, "attention", (3, 2), [q, k, v, out, 150, 0.125])
    scores = q.astype(np.float64) @ k.astype(np.float64).transpose(0, 2, 1) * 0.125
    weights = np.exp(scores) * np.tri(150)
    return np.abs(out - weights / weights.sum(-1, keepdims=True) @ v).max(), counters


def test_attention():
    error, counters = attend(source("attention"))
    assert error < 1e-3
    assert {"mma", "ldmatrix", "cp", "shfl", "ex2"} <= counters.by_mnemonic.keys()


def test_attention_notices_a_wrong_fragment_layout():
    error, _ = attend(source("attention").replace(".trans", ""))
    assert error > 0.1


@pytest.mark.parametrize(
    ("removed", "message"),
    [(r"bar\.sync 0;", "shared memory race"), (r"cp\.async\.wait_group \d+;", "before the wait")],
)
def test_attention_without_its_synchronisation_faults(removed, message):
    with pytest.raises(SimulationError, match=message):
        attend(re.sub(removed, "", source("attention")))


def test_attention_by_wgmma_counts_the_same_work():
    error, counters = attend(source("attention_sm90a"))
    assert error < 1e-3
    assert "mma" not in counters.by_mnemonic
    assert counters.mma_by_block == attend(source("attention"))[1].mma_by_block
    assert counters.mma == counters.wgmma_clocks == sum(counters.mma_by_block)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (r"fence\.proxy\.async.*", "missing fence.proxy.async"),
        (r"wgmma\.fence.*", "missing wgmma.fence"),
        (r"wgmma\.wait_group.*", "accumulator before the wait"),
        (r"cp\.async\.wait_group.*", "before the wait for the cp.async"),
    ],
)
def test_attention_by_wgmma_without_its_synchronisation_faults(removed, message):
    with pytest.raises(SimulationError, match=message):
        attend(re.sub(removed, "", source("attention_sm90a")))


def small_integers(*shapes):
    rng = np.random.default_rng(2)
    return [rng.integers(-4, 5, shape) for shape in shapes]


def test_wgmma_reads_each_swizzle_in_both_orders():
    (a, b), c = small_integers((64, 64), (64, 128)), np.zeros((6, 64, 128), np.float32)
    run(source("layouts_bf16"), "layouts", 1, [a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), c])
    np.testing.assert_array_equal(c, [a @ b] * 6)


def test_wgmma_of_e4m3_with_a_group_in_flight():
    (a, b), c = small_integers((128, 320), (32, 320)), np.zeros((128, 32), np.float32)
    inputs = [each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)]
    run(source("matmul_e4m3"), "matmul_transposed", 2, [*inputs, c, 320])
    np.testing.assert_array_equal(c, a @ b.T)


def multiply_int4(ptx):
    (a,), c = small_integers((128, 320)), np.zeros((128, 64), np.float32)
    codes = np.random.default_rng(3).integers(0, 256, (320, 32), np.uint8)
    run(ptx, "specialised", 2, [a.astype(np.float16), codes, c, 320], threads=256)
    return c, a @ (np.stack([codes & 15, codes >> 4], -1).reshape(320, 64) - 8.0)


def test_a_producer_feeds_a_consumer():
    np.testing.assert_array_equal(*multiply_int4(source("specialised_int4")))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"cp\.async\.mbarrier.*", "", "before the wait for the cp.async"),
        (r"bar\.sync 2, 128;", "", "could complete before the cp.async.mbarrier.arrive"),
        (r"wgmma\.wait_group.*", "", "stage reused too early"),
        (r"u32 88;", "u32 96;", "deadlock.*registers beyond the pool"),
        (r"(mbarrier\.init.*), 1;", r"\1, 2;", "deadlock.*lacks 1 of its 2 arrivals"),
    ],
)
def test_a_broken_producer_or_consumer_faults(old, new, message):
    with pytest.raises(SimulationError, match=message):
        multiply_int4(re.sub(old, new, source("specialised_int4")))
