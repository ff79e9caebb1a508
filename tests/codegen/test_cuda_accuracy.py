"""The CUDA kernels keep each head's promise, on the data that each of their short cuts finds hardest."""

import random

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.ir.dtypes import NUMPY
from qgen.runtime.select import backend_named
from tests.realistic import TRAITS, RealisticCase, assert_each_head_keeps_the_promise
from tests.support import SIM, normal, run_on

pytestmark = pytest.mark.parametrize("backend", [SIM, pytest.param("cuda", marks=pytest.mark.gpu)])
SLOW = pytest.mark.slow
SINK = ("dominant first key", "quiet first value")


@pytest.fixture
def one_processor(backend, monkeypatch):
    """A long request is then hardly split, as in a big batch."""
    monkeypatch.setattr(type(backend_named(backend)), "processors", 1)


def behind_a_dominant_key(dtype, queries, keys, gap, dim=128):
    """Every key but the first scores `gap` below it, at scale 1."""
    q, k, v = np.zeros((1, 4, queries, dim)), np.zeros((1, 1, keys, dim)), np.ones((1, 1, keys, dim))
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 1, gap, 0.01
    return [x.astype(NUMPY[dtype]) for x in (q, k, v)]


@pytest.mark.parametrize(
    "case",
    [
        RealisticCase(SINK, "float16", ("int8", "fp8_e5m2"), seed=1),
        pytest.param(RealisticCase(SINK, "float16", ("int8", "int8"), seed=1), marks=SLOW),
        RealisticCase(("dominant first key", "key biases"), "bfloat16", ("q8_0", "q4_1"), seed=3),
        RealisticCase(("key biases",), "bfloat16", ("int8", "fp8_e5m2"), seed=8),
    ],
    ids=lambda case: "-".join((case.dtype, *case.formats)),
)
def test_keys_are_not_rounded_twice(case, backend):
    case.check(backend)


@SLOW
def test_a_tensor_scale_is_not_rounded_into_the_scales_of_blocks(backend):
    for seed in range(8):
        q, k, v = (x.astype("f2") for x in RealisticCase(("key biases",), keys=200, seed=seed).arrays())
        k, v = reference.quantize(k, "nvfp4", tensor_scale=0.37), reference.quantize(v, "fp8_e5m2")
        assert_each_head_keeps_the_promise(backend, q, k, v)


def test_a_float32_bias_cancels_as_in_the_reference(backend):
    for seed in range(3):
        RealisticCase(("massive q", "dead k channel", "key biases"), "float32", keys=100, seed=seed).check(backend)


@pytest.mark.usefixtures("one_processor")
def test_float32_keeps_the_weights_behind_a_dominant_key(backend):
    q, k, v = behind_a_dominant_key("float32", 1, 8192, gap=21, dim=32)
    assert_each_head_keeps_the_promise(backend, q, k, v, scale=1)


@SLOW
def test_float32_keeps_a_million_weights_behind_a_dominant_key(backend):
    q, k, v = behind_a_dominant_key("float32", 1, 1 << 20, gap=21, dim=32)
    assert_each_head_keeps_the_promise(backend, q, k, v, scale=1)


@SLOW
@pytest.mark.usefixtures("one_processor")
@pytest.mark.parametrize(("queries", "keys", "lane_keys"), [(1, 1 << 17, 512), (40, 1 << 14, 1024)])
def test_a_row_sum_loses_no_more_than_the_keys_between_two_carries(queries, keys, lane_keys, backend):
    q, k, v = behind_a_dominant_key("bfloat16", queries, keys, gap=16.75, dim=32)
    _, lse = run_on(backend, qgen.attention, q, k, v, scale=1, return_lse=True)
    np.testing.assert_allclose(lse, 16.75 + np.log1p((keys - 1) * np.exp(-16.75)), rtol=0, atol=lane_keys * 2.0**-24)


@pytest.mark.usefixtures("one_processor")
@pytest.mark.parametrize(("queries", "keys"), [(1, 36000), pytest.param(40, 9000, marks=SLOW)])
def test_carried_sums_follow_a_rising_row_max(queries, keys, backend):
    q, k, v = normal(0, (1, 4, queries, 32)), normal(1, (1, 1, keys, 32)), normal(2, (1, 1, keys, 32))
    q[..., 0], k[..., 0] = 4, np.linspace(0, 6, keys)
    q, k, v = (x.astype("f2") for x in (q, k, v))
    assert_each_head_keeps_the_promise(backend, q, k, v)


@SLOW
@pytest.mark.parametrize(
    ("dtype", "format", "queries"),
    [
        *(("float16", each, 1) for each in ("int8", "q8_0", "q4_1", "affine4_t32", "fp8_block128", "mxfp8", "nvfp4")),
        *(("bfloat16", each, 1) for each in ("int8", "q4_0", "q4_1", "affine8_g64", "mxfp4")),
        ("float16", "int8", 40),
        ("bfloat16", "affine4_g64", 40),
        ("float32", "affine4_g64", 1),
    ],
)
def test_any_mix_of_traits(dtype, format, queries, backend):
    for seed in range(20):
        drawn = random.Random(seed).sample(TRAITS, 1 + seed % 5)
        RealisticCase(tuple(drawn), dtype, (format, format), queries, keys=200, seed=seed).check(backend)
