"""Every back end against what other libraries produce."""

import numpy as np
import pytest

import qgen
from qgen import compat, reference
from qgen.ir.dtypes import FLOATS
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.golden_cases import ATTENTION, QUANTIZE, assert_same_bytes
from tests.support import BACKENDS, needs_nvrtc, run_on


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
@pytest.mark.parametrize("case", QUANTIZE, ids=str)
def test_bytes_match_the_producer(case, backend):
    theirs = case.packed
    assert_same_bytes(run_on(backend, qgen.dequantize, theirs, case.decoded.dtype.name), case.decoded)
    ours = run_on(backend, qgen.quantize, case.shaped("x"), case.params["format"], case.tensor_scale)
    if case.tensor_scale is not None:
        # MLX multiplies by the global scale's inverse where qgen divides, which moves a few ties.
        assert np.mean(reference.dequantize(ours) != reference.dequantize(theirs)) < 0.01
        return
    for part in ("codes", "scales", "biases"):
        if getattr(theirs, part) is not None:
            assert_same_bytes(getattr(ours, part), getattr(theirs, part))


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_the_reference_attends_as_the_producer(case):
    tensors, options = case.arguments("float32")
    out, lse = reference.attention(*tensors, **options, return_lse=True)
    np.testing.assert_allclose(out, case.out, rtol=0, atol=1e-5)
    if "lse" in case.arrays:
        np.testing.assert_allclose(lse, case.arrays["lse"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(pytest.param("cpu", dtype, marks=pytest.mark.slow if dtype == "bfloat16" else ()) for dtype in FLOATS),
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in FLOATS),
        pytest.param("sim", "float16", marks=needs_nvrtc),
        *(pytest.param("sim", dtype, marks=[needs_nvrtc, pytest.mark.slow]) for dtype in ("bfloat16", "float32")),
        *(pytest.param("sim:sm_90a", each, marks=[needs_nvrtc, pytest.mark.slow]) for each in ("float16", "bfloat16")),
    ],
)
@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_kernels_attend_as_the_producer(case, dtype, backend):
    tensors, options = case.arguments(dtype)
    out, lse = run_on(backend, qgen.attention, *tensors, **options, return_lse=True)
    assert relative_error(out, case.out) <= BOUNDS[dtype]
    if "lse" in case.arrays:
        np.testing.assert_allclose(lse, case.arrays["lse"], rtol=BOUNDS[dtype], atol=2 * BOUNDS[dtype])


def of_format(cases, key, prefix):
    return pytest.mark.parametrize("case", [c for c in cases if (c.params[key] or "").startswith(prefix)], ids=str)


@of_format(QUANTIZE, "format", "kvfp4")
def test_sglangs_call(case):
    codes, scales = compat.KVFP4QuantizeUtil.batched_quantize(case.arrays["x"])
    assert_same_bytes(codes, case.arrays["codes"])
    assert_same_bytes(scales, case.arrays["scales"])
    decoded = case.arrays["dequant"]
    assert_same_bytes(compat.KVFP4QuantizeUtil.batched_dequantize(codes, scales, decoded.dtype), decoded)


@of_format(QUANTIZE, "format", "fp8_block128")
def test_fastdeploys_calls(case):
    codes, scales = compat.per_token_quant(case.arrays["x"], 128)
    assert_same_bytes(codes, case.arrays["codes"])
    assert_same_bytes(scales, case.arrays["scales"])
    _, padded = compat.per_token_quant_padding(case.arrays["x"], 128)
    assert padded.flags.f_contiguous and padded.shape == (len(scales) + -len(scales) % 4, scales.shape[1])
    if "scales_padded" in case.arrays:
        stored = case.arrays["scales_padded"]
        np.testing.assert_array_equal(
            padded if stored.shape == padded.shape else padded.T.reshape(stored.shape), stored
        )
