import copy
import pickle

import numpy as np
import pytest
import torch

import qgen
from qgen import QTensor, reference
from tests.support import normal

X = normal(0, (2, 3, 70, 128), "float16")
AFFINE = reference.quantize(X, "affine4_g64")


@pytest.mark.parametrize("format", ["affine3_g32", "affine4_t16", "q4_0", "nvfp4", "fp8_e4m3", "int8", "float16"])
@pytest.mark.parametrize(
    "key", [1, np.s_[:, ::2], np.s_[..., 16:50, :], np.s_[..., 64:], np.s_[None, 0, :, :, :32]], ids=str
)
def test_indexing_gives_views(format, key):
    packed = reference.quantize(X, format)
    np.testing.assert_array_equal(reference.dequantize(packed[key]), reference.dequantize(packed)[key])
    assert np.shares_memory(packed[key].codes, packed.codes)


def test_attributes_and_transposes():
    assert (AFFINE.shape, AFFINE.dtype, AFFINE.nbytes) == (X.shape, np.float16, X.size * 4.5 / 8)
    for axes in ((0, 2, 1, 3), (1, 2)):
        np.testing.assert_array_equal(qgen.dequantize(AFFINE.transpose(*axes)), qgen.dequantize(AFFINE).swapaxes(1, 2))


def test_a_pickle_keeps_a_users_format():
    packed = reference.quantize(X, qgen.formats.codebook([-1, -0.2, 0.3, 1]), tensor_scale=2)
    copy = pickle.loads(pickle.dumps(packed))
    assert copy.format == packed.format
    np.testing.assert_array_equal(reference.dequantize(copy), reference.dequantize(packed))


def test_pytorchs_uint32_and_float8_parts_survive_a_pickle():
    packed = reference.quantize(X, "nvfp4")
    scales = torch.from_numpy(packed.scales).view(torch.float8_e4m3fn)
    tensor = QTensor("nvfp4", torch.from_numpy(packed.codes), scales, tensor_scale=[1, 2, 3])
    np.testing.assert_array_equal(
        reference.dequantize(pickle.loads(pickle.dumps(tensor))), reference.dequantize(tensor)
    )


def test_other_dlpack_producers_are_answered_in_numpy():
    class Foreign:
        tensor = torch.full((2, 64), 3, dtype=torch.bfloat16)
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    decoded = qgen.dequantize(qgen.quantize(Foreign(), "affine4_g64"))
    assert isinstance(decoded, np.ndarray) and decoded.dtype.name == "bfloat16" and (decoded == 3).all()


def test_parts_of_two_libraries_that_index_differently_are_noticed():
    packed = reference.quantize(np.ones((1, 3, 5, 64), "f2"), "affine4_g64")
    mixed = QTensor(packed.format, torch.from_numpy(packed.codes.view("i4")), packed.scales, packed.biases)
    with pytest.raises(qgen.QgenError, match="scales has shape"):
        mixed[0, :, [1, 2]]


def test_a_part_that_shrinks_after_wrapping_is_noticed():
    packed = qgen.quantize(torch.from_numpy(X), "affine4_g64")
    for _ in range(2):
        qgen.attention(torch.from_numpy(X), packed, packed)
    packed.scales.resize_(2, 3, 1, 2)
    with pytest.raises(qgen.QgenError, match="scales has shape"):
        qgen.attention(torch.from_numpy(X), packed, packed)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QTensor("affine4_g64", AFFINE.codes), "needs scales"),
        (lambda: QTensor("affine4_g64", AFFINE.codes, AFFINE.scales[:, :, :9], AFFINE.biases), "scales has shape"),
        (lambda: QTensor("affine4_g64", AFFINE.codes, AFFINE.scales, AFFINE.biases.astype("f4")), "biases has dtype"),
        (lambda: QTensor("affine4_g64", AFFINE.codes[..., :9], AFFINE.scales, AFFINE.biases), "multiple of the block"),
        (lambda: QTensor("q4_0", np.zeros((2, 17), "u1")), "18-byte records"),
        (lambda: QTensor("fp8_e4m3", np.zeros(4, "u1"), np.ones(1)), "no separate scales"),
        (lambda: AFFINE[..., 8:], "multiple of 64"),
        (lambda: reference.quantize(X, "affine4_t16")[:, :, 3:], "multiple of 16"),
        (lambda: AFFINE.transpose(2, 3), "leave the last 1 in place"),
    ],
)
def test_malformed_parts_are_refused(make, message):
    with pytest.raises(qgen.QgenError, match=message):
        make()


def test_a_shallow_copy_of_a_cut_block_still_guards_its_scales():
    cut = qgen.reference.quantize(np.ones((2, 64, 64), "f2"), "affine4_t32")[:, :10]
    with pytest.raises(qgen.QgenError, match="share its scales"):
        copy.copy(cut)[:] = cut
