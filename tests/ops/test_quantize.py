import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import qgen
from qgen import reference
from qgen.ir.dtypes import LARGEST, NUMPY
from qgen.reference.elements import values_by_code
from tests import strategies
from tests.golden_cases import assert_same_bytes
from tests.support import BACKENDS, normal, run_on

FAMILIES = ["affine4_g32", "affine3_t16", "mxfp4", "mxfp8", "nvfp4", "kvfp4", "int8", "fp8_e4m3", "fp8_block128"]
FAMILIES += ["q8_0", "q4_0", "q4_1"]


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=30)
@given(case=strategies.quantize_cases())
def test_kernels_give_the_references_bytes(backend, case):
    case.check(backend)


def steps_of(packed):
    """Each value's |scale * gain|, read through a format of one bit that shares the scales."""
    format, (rows, width) = packed.format, packed.shape
    if format.layout == "records":
        scales = packed.codes.reshape(rows, width // 32, -1)[..., :2].copy().view("f2")[..., 0]
    else:
        scales = packed.scales
    ones = qgen.Format(
        element="uint1", block=format.block, axis=format.axis, scale=format.scale, encode=lambda x: (x, 1)
    )
    return (
        np.abs(reference.dequantize(qgen.QTensor(ones, np.full((rows, width // 8), 255, "u1"), scales))) * format.gain
    )


@settings(max_examples=150)
@given(format=strategies.any_formats().filter(lambda format: format.block and not format.rotate), seed=strategies.seeds)
def test_a_round_trip_stays_within_a_step(format, seed):
    x = normal(seed, (32, 256)) * 8
    packed = reference.quantize(x, format)
    levels = np.unique(values_by_code(format.element))
    levels = levels[np.abs(levels) <= 448] - format.zero
    # A rule without a bias reaches only as far to each side as its levels do.
    lopsided = 0 if format.bias else abs(levels[0] + levels[-1])
    scales_rounding = np.abs(x).max() * {"bfloat16": 2**-6, "float16": 2**-9, "e4m3": 2**-3}.get(format.scale, 2**-20)
    bound = steps_of(packed).astype("f4") * (np.diff(levels).max() + lopsided) + scales_rounding
    assert (np.abs(reference.dequantize(packed, "float32") - x) <= bound).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", FAMILIES)
def test_flat_tiny_huge_and_broken_blocks(format, backend):
    x = np.zeros((7, 16, 128), "f4")
    x[1], x[2], x[3] = 3, 1e-9, 1e-42
    x[4], x[5:] = LARGEST["float32"] * np.sign(normal(0, (16, 128))), normal(1, (16, 128))
    x[6, 0, 0], x[6, 1, 1] = np.nan, np.inf
    packed = run_on(backend, qgen.quantize, x, format)
    zeros, threes, tiny, subnormal, huge, normal_data, broken = run_on(backend, qgen.dequantize, packed, "float32")
    assert not zeros.any()
    np.testing.assert_allclose(threes, 3, rtol=0.04)
    assert np.abs(tiny).max() < 1e-6 and np.abs(subnormal).max() < 1e-6 and np.isfinite(huge).all()
    others = np.s_[:, 2:] if "_t" in format else np.s_[2:]
    np.testing.assert_array_equal(broken[others], normal_data[others])
    assert np.isfinite(reference.dequantize(packed[:6], "float16")).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp8_out_of_range(backend):
    x = np.array([448, 480, 1e4, -1e4, 57344, 61440], "f4")
    e4m3, e5m2 = (reference.dequantize(run_on(backend, qgen.quantize, x, name)) for name in ("fp8_e4m3", "fp8_e5m2"))
    assert e4m3.tolist() == [448, 448, 448, -448, 448, 448]
    assert e5m2[4:].tolist() == [57344, np.inf]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_codebook_takes_the_nearest_level(backend):
    format = qgen.formats.codebook([-1, -0.25, 0.5, 1], block=16, name='"; #error /../x')
    x = np.resize(np.array([2, -2, 0.2, 0.3, 1.4, 1.6, -1.2, -1.3], "f4"), (3, 16))
    decoded = run_on(backend, qgen.dequantize, run_on(backend, qgen.quantize, x, format))
    assert decoded[2, 8:].tolist() == [2, -2, -0.5, 1, 1, 2, -0.5, -2]


@pytest.mark.parametrize("format", ["fp8_e4m3", "kvfp4"])
def test_out_needs_no_temporary(format):
    x = np.ones((8192, 1, 576), NUMPY["bfloat16"])
    packed, decoded = qgen.quantize(x, format), np.empty_like(x)
    qgen.dequantize(packed, out=decoded)
    tracemalloc.start()
    assert qgen.quantize(x, format, out=packed) is packed and qgen.dequantize(packed, out=decoded) is decoded
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000 and (decoded == 1).all()


@pytest.mark.slow
def test_more_than_three_gigabytes():
    x = np.empty((2868672, 1, 576), NUMPY["bfloat16"])
    x[:], x[-1] = normal(0, 576), normal(1, 576)
    expected = reference.dequantize(reference.quantize(x[-2:], "kvfp4"))
    assert_same_bytes(qgen.dequantize(qgen.quantize(x, "kvfp4"), out=x)[-2:], expected)


def test_tensors_stay_tensors():
    packed = qgen.quantize(torch.ones(4, 64, dtype=torch.bfloat16), "affine4_g64")
    assert isinstance(packed.codes, torch.Tensor) and packed.dtype is torch.bfloat16
    assert torch.equal(qgen.dequantize(packed), torch.ones(4, 64, dtype=torch.bfloat16))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["nvfp4", pytest.param("affine4_t32", marks=pytest.mark.slow)])
def test_each_head_has_its_own_tensor_scale(format, backend):
    """Dense rows must not join across heads, even where a head has only one."""
    scales = np.array([0.37, 0, 1, 0, 5], np.float32)[::2]
    for x in (normal(0, (2, 3, 40, 32)), normal(1, (3, 1, 32)), normal(2, (2, 5, 3, 2, 32)).transpose(3, 0, 2, 1, 4)):
        theirs, ours = reference.quantize(x, format, scales), run_on(backend, qgen.quantize, x, format, scales)
        assert_same_bytes(ours.codes, theirs.codes)
        assert_same_bytes(run_on(backend, qgen.dequantize, ours), reference.dequantize(theirs))


def test_out_keeps_the_scales_of_its_heads():
    x, scales = normal(0, (2, 3, 4, 32)), [0.5, 2.0, 3.0]
    expected = reference.quantize(x, "fp8_e4m3", scales)
    for tensor_scale in (None, scales):
        out = qgen.QTensor.zeros("fp8_e4m3", x.shape, tensor_scale=scales)
        assert_same_bytes(qgen.quantize(x, "fp8_e4m3", tensor_scale, out).codes, expected.codes)
    for other in (0.5, [0.5, 2.0, 4.0]):
        with pytest.raises(qgen.QgenError, match="but out's is"):
            qgen.quantize(x, "fp8_e4m3", other, out)


def test_out_must_not_be_a_copy():
    pool = qgen.QTensor.zeros("fp8_e4m3", (4, 32))
    with pytest.raises(qgen.QgenError, match=r"pool\[index\] = qgen.quantize"):
        qgen.quantize(normal(0, (2, 32)), "fp8_e4m3", out=pool[np.array([0, 2])])
