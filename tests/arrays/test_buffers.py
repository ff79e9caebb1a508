import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import qgen
from qgen import QTensor, reference
from qgen.arrays.libraries import view_of
from qgen.formats import nbytes
from tests.support import normal

X = normal(0, (3, 2, 5, 128), "float16")


def parts_of(tensor):
    return [part for part in (tensor.codes, tensor.scales, tensor.biases) if part is not None]


def test_zeros_are_zero_bytes_that_decode_to_zero_in_every_format():
    for format in qgen.formats.names():
        zeros = QTensor.zeros(format, (2, 5, 128), "bfloat16")
        assert (zeros.shape, zeros.dtype.name) == ((2, 5, 128), "bfloat16")
        assert not any(part.view("u1").any() for part in parts_of(zeros)) and not reference.dequantize(zeros).any()


def test_zeros_follow_like(place):
    like = place.put(np.ones(1, "f4"))
    zeros = QTensor.zeros("affine4_g64", X.shape, like=like, tensor_scale=[2, 3])
    for part in (*parts_of(zeros), zeros.tensor_scale):
        assert type(part) is type(like) and part.device == like.device
    assert not any(part.view("u1").any() for part in parts_of(place.get(zeros)))


def test_every_format_lies_in_a_buffer_without_a_copy(place):
    for format in qgen.formats.names():
        packed = reference.quantize(X, format, 2)
        size = nbytes(format, X.shape[2:])
        rows = np.zeros((3, 2, 0), "u1")
        for part in parts_of(packed):
            padding = np.zeros((3, 2, -rows.shape[-1] % part.itemsize), "u1")
            rows = np.concatenate([rows, padding, part.view("u1").reshape(3, 2, -1)], axis=-1)
        assert 0 <= size - rows.shape[-1] < 4
        # Heads come first in memory, and each row is padded at both ends.
        buffer = place.put(np.pad(rows, ((0, 0), (0, 0), (4, size - rows.shape[-1] + 8))).swapaxes(0, 1).copy())
        pool = QTensor.from_buffer(format, buffer.swapaxes(0, 1)[..., 4:], X.shape[2:], tensor_scale=2)
        assert type(pool.codes) is type(buffer) and pool.shape == X.shape
        assert all(part.overlaps([view_of("buffer", buffer)]) for part in pool.packed("").views)
        for ours, theirs in zip(parts_of(pool), parts_of(packed), strict=True):
            if place.name == "cupy":  # CuPy would compile a kernel to gather each kind of part.
                view = view_of("part", ours)
                ours = np.ndarray(view.shape, ours.dtype, buffer.get(), view.address - buffer.data.ptr, view.strides)
            assert_array_equal(place.get(ours), theirs, strict=True)


def test_int8_bytes_no_pages_and_odd_strides_of_single_pages():
    for buffer in (np.zeros((1, 37), "i1"), torch.zeros(1, 37, dtype=torch.int8), torch.zeros(0, 37).byte()):
        assert QTensor.from_buffer("affine4_g64", buffer, (64,)).shape == (len(buffer), 64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda bytes_: (bytes_[:, :35], (64,)), "needs 36 bytes"),
        (lambda bytes_: (bytes_[:, 2:], (64,)), "misaligned.*multiple of 4 bytes, not 2"),
        (lambda bytes_: (bytes_.reshape(-1)[:76].reshape(2, 38), (64,)), "misaligned.*strides"),
        (lambda bytes_: (bytes_[:, ::2], (64,)), "must be contiguous"),
        (lambda bytes_: (bytes_[0, 0, ...], (64,)), "needs 36 bytes"),
        (lambda bytes_: (np.zeros(40, "f2"), (64,)), "must be uint8 or int8"),
        (lambda bytes_: (bytes_, (48,)), "multiple of the block"),
        (lambda bytes_: (bytes_, (-1, 64)), r"shape\[0\]"),
        (lambda bytes_: (bytes_, ()), "too few axes"),
        (lambda bytes_: (bytes_, 64), "tuple of integers"),
    ],
)
@pytest.mark.parametrize("library", [np, torch])
def test_unfit_buffers_are_refused(library, make, message):
    with pytest.raises(qgen.QgenError, match=message):
        QTensor.from_buffer("affine4_g64", *make(library.zeros((2, 80), dtype=library.uint8)))
