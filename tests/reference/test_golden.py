import numpy as np
import pytest

from qgen import reference
from tests.golden_cases import ATTENTION, QUANTIZE, assert_same_bytes


@pytest.mark.parametrize("case", QUANTIZE, ids=str)
def test_encoding_matches_the_producer(case):
    ours, theirs = reference.quantize(case.shaped("x"), case.params["format"], case.tensor_scale), case.packed
    if case.tensor_scale is not None:
        # MLX multiplies by the global scale's inverse where qgen divides, which moves a few ties.
        assert np.mean(reference.dequantize(ours) != reference.dequantize(theirs)) < 0.01
        return
    for part in ("codes", "scales", "biases"):
        if getattr(theirs, part) is not None:
            assert_same_bytes(getattr(ours, part), getattr(theirs, part))


@pytest.mark.parametrize("case", QUANTIZE, ids=str)
def test_decoding_matches_the_producer(case):
    assert_same_bytes(reference.dequantize(case.packed, case.decoded.dtype), case.decoded)


@pytest.mark.parametrize("case", ATTENTION, ids=str)
def test_attention_matches_the_producer(case):
    tensors, options = case.arguments("float32")
    out, lse = reference.attention(*tensors, **options, return_lse=True)
    np.testing.assert_allclose(out, case.out, rtol=0, atol=1e-5)
    if "lse" in case.arrays:
        np.testing.assert_allclose(lse, case.arrays["lse"], rtol=0, atol=1e-5)
