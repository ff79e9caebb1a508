"""Kernels against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qgen
from qgen import reference
from qgen.ir.dtypes import FLOATS, LARGEST, NUMPY
from tests import strategies
from tests.support import BACKENDS, SIM, assert_matches_reference, make_qkv, needs_nvrtc

# One of each way of unpacking, as K and as V.
FORMAT_PAIRS = [
    ("affine4_g64", "affine8_g32"), ("affine8_g64", "affine4_g16"), ("affine2_g32", "affine3_g64"),
    ("affine5_g32", "affine2_g16"), ("affine4_t32", "affine6_t16"), ("mxfp4", "nvfp4"), ("kvfp4", "mxfp8"),
    ("int8", "fp8_e5m2"), ("fp8_e4m3", "fp8_block128"), ("q4_0", "q8_0"), ("q8_0", "q4_1"),
]  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_mix_of_formats_and_options(backend):
    @settings(max_examples=10 if backend == "sim" else 20)  # scripts/fuzz.py draws more.
    @given(spec=strategies.specs(), data=st.data())
    def check(spec, data):
        for _ in range(3):
            data.draw(strategies.attention_cases(spec, max_rows=80)).check(backend)

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("formats", FORMAT_PAIRS, ids="-".join)
def test_decode_in_every_family(formats, dtype, backend):
    tensors = make_qkv(dtype, *formats, batch=2, heads=(4, 1), lengths=(1, 1100), dims=(128, 128))
    assert_matches_reference(backend, *tensors, seq_lens=[1100, 77], kv_start=[5, 0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dims", "queries"), [((80, 80), 40), ((96, 96), 1), ((192, 128), 40), ((256, 256), 2), ((512, 512), 9)]
)
def test_head_sizes(dims, queries, backend):
    tensors = make_qkv("bfloat16", "affine4_g16", "bfloat16", lengths=(queries, 90), dims=dims)
    assert_matches_reference(backend, *tensors, causal=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_latent_attention_whose_v_is_a_view_of_k(backend):
    q, k, _ = make_qkv(heads=(128, 1), lengths=(1, 100), dims=(576, 64))
    assert np.shares_memory(k.codes, k[..., :512].codes)
    assert_matches_reference(backend, q, k, k[..., :512])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_largest_head(backend):
    assert_matches_reference(backend, *make_qkv(k="int8", heads=(2, 1), lengths=(1, 40), dims=(1024, 1024)))


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_120"])
@pytest.mark.parametrize("queries", [1, 40])
def test_other_architectures(arch, queries):
    assert_matches_reference(f"sim:{arch}", *make_qkv("bfloat16", "fp8_e4m3", "affine4_g64", lengths=(queries, 300)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("end", ["largest", "small"])
def test_values_at_the_ends_of_the_range(end, dtype, queries, backend):
    size = LARGEST[dtype] if end == "largest" else 1e-3 if dtype == "float16" else 1e-25
    q, k, _ = make_qkv(dtype, lengths=(queries, 600), dims=(128, 128))
    v = (size * np.random.default_rng(0).uniform(0.5, 1, (1, 1, 600, 128))).astype(NUMPY[dtype])
    assert_matches_reference(backend, q, k, reference.quantize(v, "affine4_g64"), scale=0.01)


@pytest.mark.parametrize("backend", ["cpu", SIM])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("format", ["q4_0", "affine4_g64"])
def test_a_nan_that_is_seen_shows(format, queries, backend):
    for broken in range(3):
        tensors = make_qkv("float16", format, lengths=(queries, 100), dims=(128, 128))
        first = (
            tensors[broken] if broken == 0 else tensors[broken].codes if format == "q4_0" else tensors[broken].scales
        )
        first.view("u1")[0, 0, 0, :2] = 0xFF
        assert np.isnan(qgen.attention(*tensors, backend=backend)[0, 0, 0, 0])
