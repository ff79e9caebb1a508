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


def run(ptx, name, grid, args):
    scratch = [0] * (len(re.findall(r"^\.param", ptx, re.MULTILINE)) - len(args))
    shared = int(re.search(r"shared_mem=(\d+)", ptx)[1])
    return launch(ptx, name, grid, 128, args + scratch, shared, count=True)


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
