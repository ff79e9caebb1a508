"""Each head's error on data like real models'."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qgen
from qgen import reference
from qgen.ir.dtypes import FLOATS, NUMPY
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.realistic import TRAITS, RealisticCase, assert_each_head_keeps_the_promise
from tests.strategies import new_format
from tests.support import BACKENDS, needs_nvrtc, normal, wgmma_used

AFFINE = ("affine4_g64", "affine4_g64")
# Other tests compile these too.
KERNELS = [
    *((dtype, AFFINE, queries) for dtype in FLOATS for queries in (1, 40)),
    ("float16", ("int8", "fp8_e5m2"), 1), ("float16", ("affine4_t32", "affine6_t16"), 1),
]  # fmt: skip
MORE_KERNELS = [
    (dtype, (format, format), queries)
    for format in ("q8_0", "q4_0", "int8", "affine8_g32", "affine2_g32", "affine3_g64", "nvfp4", "fp8_e4m3")
    for dtype, queries in [("float16", 1), ("bfloat16", 1), ("float32", 1), ("float16", 40)]
]


def drawn_cases(dtype, formats, queries, keys):
    traits = st.lists(st.sampled_from(TRAITS), min_size=1, max_size=5, unique=True).map(tuple)
    fixed = map(st.just, (dtype, formats, queries))
    return st.builds(RealisticCase, traits, *fixed, keys=st.sampled_from(keys), seed=st.integers(0, 1 << 16))


def unit_normal(queries=1, keys=600, dim=128):
    return RealisticCase((), queries=queries, keys=keys, dim=dim).arrays()


def levels_that_round_down(dtype):
    return [level + float(ml_dtypes.finfo(NUMPY[dtype]).eps) / 9 for level in (-0.875, -0.3125, 0.3125, 0.875)]


def check(q, k, v, format, dtype="float16", backend="cpu", **options):
    q, k, v = (x.astype(NUMPY[dtype]) for x in (q, k, v))
    k, v = (reference.quantize(x, format) for x in (k, v))
    assert_each_head_keeps_the_promise(backend, q, k, v, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@settings(max_examples=3)
@given(data=st.data())
def test_drawn_data(kernel, backend, data):
    data.draw(drawn_cases(*kernel, keys=[160])).check(backend)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS + MORE_KERNELS, ids=str)
@settings(max_examples=60)
@given(data=st.data())
def test_more_drawn_data_on_the_cpu(kernel, data):
    data.draw(drawn_cases(*kernel, keys=[96, 608])).check("cpu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_data_sharp_scores_and_outliers(dtype, queries, backend):
    q, k, v = unit_normal(queries)
    outliers = np.where(np.arange(128) % 32 == 5, 20, 1)
    uniform = [np.random.default_rng(seed).random(x.shape) for seed, x in enumerate((q, k, v))]
    for *data, scale in [(*uniform, 1), (q * 8, k, v, None), (q * outliers, k * outliers, v * outliers, None)]:
        check(*data, "affine4_g64", dtype, backend, scale=scale)


@pytest.mark.parametrize("loud", ["q's channel", "k's channel", "key"])
@pytest.mark.parametrize("queries", [1, 8])
def test_a_loud_channel_or_key_on_the_cpu(queries, loud):
    for seed in range(3):
        q, k, v = RealisticCase((), queries=queries, seed=seed).arrays()
        if loud == "q's channel":
            q[..., 3], k[..., 3] = 1000, 0
        elif loud == "k's channel":  # It moves the scores no more than any other.
            k[..., 3] *= 1000
            q[..., 3] /= 1000
        else:  # It is all but orthogonal to q, so it neither takes all the weight nor none.
            key = k[0, 0, 7] = reference.dequantize(reference.quantize(k[:, :, 7:8] * 2500, "q8_0")).ravel()
            q += (6 * 128**0.5 - q @ key)[..., None] * key / (key @ key)
        check(q, k, v, "q8_0")


@pytest.mark.parametrize("signs", [1, np.resize([1, -1], 128)], ids=["alike", "alternating"])
@pytest.mark.parametrize("queries", [1, 8])
def test_channels_of_q_that_round_the_same_way_on_the_cpu(queries, signs):
    _, k, v = unit_normal()
    k = k / 4 + normal(3, (600, 1))
    k[..., 3] = 0
    for loudest in range(20, 60, 7):
        q = np.where(np.arange(128) == 3, loudest, np.full((1, 4, queries, 1), 0.1))
        check(signs * q, signs * k, v, "q8_0")


def test_a_score_mod_that_magnifies_scores_on_the_cpu():
    # These keys are exact in float16, so plain attention keeps the bound.
    check(*unit_normal(), "mxfp4", score_mod=lambda score, b, h, q_pos, kv_pos: np.sin(score * 200) * 4)


@pytest.mark.parametrize("gap", [9.5, 11])
@pytest.mark.parametrize("queries", [1, 8])
def test_two_kinds_of_weights_that_round_opposite_ways_on_the_cpu(queries, gap):
    q, k = np.zeros((1, 4, queries, 128)), np.zeros((1, 1, 64, 128))
    v = np.resize([-100.0, 100], (1, 1, 128, 64)).mT
    q[..., 0], k[:, :, 1::2, 0], k[:, :, 0, 0] = 128**0.5, 1, gap
    v[:, :, 0] = 100 * (np.arange(128) % 32 == 5)
    check(q, k, v, "q8_0")


@pytest.mark.parametrize(("format", "gap"), [("q8_0", 10), ("q8_0", 11), ("q8_0", 12), ("int8", 12.625)])
@pytest.mark.parametrize("queries", [1, 8])
def test_light_weights_beside_a_key_whose_value_is_one_channel_on_the_cpu(queries, format, gap):
    q, k, v = unit_normal(queries)
    k, v = k / 100, v / 10 + 100
    q[..., 3], k[:, :, 0, 3] = 4, gap * 128**0.5 / 4
    v[:, :, 0] = 100 * (np.arange(128) == 5)
    check(q, k, v, format)


@pytest.mark.parametrize("queries", [1, 8])
def test_light_weights_on_the_widest_fields_beside_a_bias_on_the_cpu(queries):
    q, k, v = unit_normal(queries)
    k, v = k / 100, (v / 10 + 100) * (np.arange(128) % 64 != 0)
    q[..., 3], k[:, :, 0, 3] = 4, 12.75 * 128**0.5 / 4
    v[:, :, 0] = 100 * (np.arange(128) == 5)
    check(q, k, v, "affine4_g64")


def test_values_that_cancel_in_a_draft_on_the_cpu():
    q, k, v = unit_normal(8, 64)
    v[:, :, 32:] = -v[:, :, 31::-1] / 3
    v[:, :, :32] = v[:, :, :32] * 0.01 - v[:, :, :31:-1]
    check(q * 0, k, v, "float16")


def test_quiet_channels_outlast_a_loud_one_that_cancels_on_the_cpu():
    """Each token's quiet channels are less than half of its step."""
    q, k, v = unit_normal(8, 1000)
    v[...], v[..., 0] = 0.01, np.resize([1000, -1000], 1000) + 20
    check(q * 0, k, v, "float16")


def test_tiles_that_are_alike_do_not_add_up_their_rounding_on_the_cpu():
    """A repeated text has such values. The call is invariant so that threads do not split its keys."""
    q, k, v = unit_normal(8, 64)
    v = np.concatenate([v[:, :, :32], -v[:, :, :32]], axis=2) + 0.005 * v[:, :, -1]
    q, k, v = (x.astype("f2") for x in (q * 0, k, v))
    out = qgen.attention(q, np.tile(k, (256, 1)), np.tile(v, (256, 1)), batch_invariant=True, backend="cpu")
    assert relative_error(out, reference.attention(q, k, v)) <= BOUNDS["float16"]


def test_a_huge_value_before_keys_of_no_weight_on_the_cpu():
    """Its square overflows, which the later tiles must not make the kernel forget."""
    q, k, v = unit_normal(8)
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 4, 1000, v[:, :, 0] * 1e20
    check(q, k, v, "bfloat16", "bfloat16")


def test_tiny_queries_and_huge_keys_on_the_cpu():
    q, k, v = unit_normal(8)
    for size in (1e16, 1e17, 1e18, 1e20):
        check(q / size, k * size, v, "bfloat16", "bfloat16")


@pytest.mark.parametrize("channels", [1, 128])
def test_the_largest_products_of_words_do_not_overflow_on_the_cpu(channels):
    alike = np.ones((1, 1, 64, 1)) * (np.arange(128) < channels) / channels**0.5
    signs = np.resize([1, -1, 1], (64, 1))
    for q_sign in (1, -1, 0):
        check(alike[:, :, :8].repeat(4, 1) * q_sign, alike * signs, alike * (signs + 2), "float16", scale=2)


def test_a_score_function_does_not_magnify_a_drafts_rounding_on_the_cpu():
    q, k, v = (x.astype("f2") for x in unit_normal(8))
    options = {"score_mod": lambda score, b, h, i, j: np.sin(score * 100) * 3}
    out = qgen.attention(q, k, v, backend="cpu", **options)
    assert relative_error(out, reference.attention(q, k, v, **options)) <= BOUNDS["float16"]


@pytest.mark.parametrize("queries", [1, 40])
def test_a_bias_that_cancels_its_float32_product_on_the_cpu(queries):
    q, k, v = unit_normal(queries)
    q[..., 3], k[..., 3] = 1000, 0
    q[..., 4], k[..., 4] = 0, k[..., 4] * 1000
    check(q, k, v, "affine4_g64", "float32")


def a_million_keys(queries):
    """The first scores 21 above the rest, and its value is 0.01 where theirs is 1."""
    q, k, v = (
        np.zeros((1, 4, queries, 16), "f4"),
        np.zeros((1, 1, 1 << 20, 16), "f4"),
        np.ones((1, 1, 1 << 20, 16), "f4"),
    )
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 4, 21, 0.01
    rest = (2**20 - 1) * np.exp(-21)
    return (q, k, v), (0.01 + rest) / (1 + rest), 1 / (1 + rest)


@pytest.mark.parametrize(
    ("queries", "threads", "batch_invariant"), [(1, 1, False), (1, 1, True), (1, 9, False), (5, 1, True)]
)
def test_a_million_keys_on_the_cpu(monkeypatch, queries, threads, batch_invariant):
    monkeypatch.setenv("QGEN_NUM_THREADS", str(threads))
    tensors, true, _ = a_million_keys(queries)
    out = qgen.attention(*tensors, batch_invariant=batch_invariant, backend="cpu")
    np.testing.assert_allclose(out, true, rtol=BOUNDS["float32"])


def test_a_million_quantized_keys_on_the_cpu(monkeypatch):
    monkeypatch.setenv("QGEN_NUM_THREADS", "1")
    q, k, v = np.zeros((1, 4, 1, 128), "f2"), np.zeros((1, 1, 2, 128), "f2"), np.ones((1, 1, 2, 128), "f2")
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 1, 18, 0.01
    k, v = (reference.quantize(x, "q8_0") for x in (k, v))
    (score, _), (first, other) = (reference.dequantize(x, "float64")[0, 0, :, 0] for x in (k, v))
    rest, tokens = (2**20 - 1) * np.exp(-score), np.arange(2**20).clip(max=1)
    out = qgen.attention(q, k[:, :, tokens], v[:, :, tokens], scale=1, backend="cpu")
    np.testing.assert_allclose(out, (first + rest * other) / (1 + rest), rtol=BOUNDS["float16"])


def test_the_weights_of_a_million_keys_on_the_cpu():
    tensors, _, first = a_million_keys(1)
    _, weights = qgen.attention(*tensors, return_weights="last", backend="cpu")
    np.testing.assert_allclose(weights[..., 0], first, rtol=BOUNDS["float32"])


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 5])
def test_a_million_keys_in_a_cache_on_the_cpu(monkeypatch, queries):
    monkeypatch.setenv("QGEN_NUM_THREADS", "1")
    (q, k, v), true, _ = a_million_keys(queries)
    cache = qgen.KVCache(
        qgen.KVPolicy("float32", "float32", keep_first=4, keep_recent=20), 1, 1, 16, "float32", backend="cpu"
    )
    cache.append(k[:, :, :-queries], v[:, :, :-queries])
    out = cache.attend(q, k[:, :, -queries:], v[:, :, -queries:])
    assert relative_error(out, np.full(out.shape, true)) <= BOUNDS["float32"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        ("float16", {"block": 16, "bias": True}),
        ("bfloat16", {"block": 32}),
        pytest.param("bfloat16", {"block": "row", "rotate": True}, marks=pytest.mark.slow),
        pytest.param("float16", {"block": 32, "axis": "token"}, marks=pytest.mark.slow),
    ],
)
def test_the_rounding_of_a_tables_levels_does_not_add_up(dtype, arguments, backend):
    format = new_format(element=levels_that_round_down(dtype), scale="float16", **arguments)
    q, k, v = (x.astype(NUMPY[dtype]) for x in unit_normal(keys=1536, dim=64))
    assert_each_head_keeps_the_promise(backend, q, k, reference.quantize(v, format))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_table_under_a_few_scales_rounds_as_in_plain_attention(backend):
    format = new_format(element=[-0.9, -0.31, 0.33, 0.91], scale="e4m3", block=16, gain=1 / 3)
    q, k, v = (x.astype(NUMPY["bfloat16"]) for x in unit_normal(keys=4096, dim=64))
    assert_each_head_keeps_the_promise(backend, q, k, reference.quantize(v, format))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_table_under_one_scale_rounds_as_in_plain_attention(backend):
    format = qgen.formats.codebook([-0.99366719, -0.31028154, 0.31614858, 1.01301467], block=32)
    q, k, v = (x.astype(NUMPY["bfloat16"]) for x in unit_normal(keys=4096, dim=64))
    v = reference.quantize(v, format)
    v.codes.view("u1")[:] = np.random.default_rng(4).integers(0, 256, v.codes.view("u1").shape)
    v.scales[:] = 1.546875
    assert_each_head_keeps_the_promise(backend, q, k, v)


@pytest.mark.parametrize(
    ("backend", "dtype", "dim"),
    [
        ("cpu", "bfloat16", 64),
        pytest.param("sim", "bfloat16", 64, marks=needs_nvrtc),
        pytest.param("cuda", "bfloat16", 64, marks=pytest.mark.gpu),
        *(
            pytest.param(backend, dtype, dim, marks=[needs_nvrtc, pytest.mark.slow])
            for backend in ("sim", "sim:sm_90a")
            for dtype, dim in (("bfloat16", 128), ("float16", 192), ("float16", 256))
        ),
    ],
)
def test_prefill_does_not_round_a_rotated_tables_levels(backend, dtype, dim):
    format = new_format(element=levels_that_round_down(dtype), scale="e8m0", block="row", rotate=True)
    q, k, v = (x.astype(NUMPY[dtype]) for x in unit_normal(queries=40, keys=512, dim=dim))
    with wgmma_used() as used:
        assert_each_head_keeps_the_promise(backend, q, k, reference.quantize(v, format))
    assert bool(used) == backend.endswith("sm_90a")
