import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import qgen
from qgen import QTensor, reference
from tests.support import map_parts, normal

SHAPE = (4, 3, 20, 64)
X = normal(0, SHAPE, "float16")
WHOLE_BLOCKS = [1, np.s_[:, ::2], np.s_[None, -1, :, 16:], [3, 0], np.s_[[0, 1], [2, -3]], np.s_[1, None, [2, 0]],
                np.s_[:, np.array([True, False, True])], np.s_[[[0], [2]], [0, 1], :16], [], np.array(2)]  # fmt: skip
TOKENS = [np.s_[[0, 2], :, [5, 1]], np.s_[0, :, [1, 2]], np.s_[..., 3, 32:], np.s_[:, 1, [[4, 5], [6, 7]]]]


def check_assignment(place, format, key, leading=None):
    old = reference.quantize(X, format)
    expected = reference.dequantize(old)
    shape = place.indexed(expected, key).shape
    new = reference.quantize(normal(1, shape if leading is None else (*leading, shape[-1]), "float16"), format)
    where = place.indexed(np.arange(X.size).reshape(SHAPE), key)
    values = reference.dequantize(new)
    expected.flat[where.ravel()] = np.broadcast_to(values, np.broadcast_shapes(values.shape, shape)).ravel()
    pool = place.put(old)
    pool[key] = place.put(new)
    assert_array_equal(place.values(pool), expected)
    return pool, expected


@pytest.mark.parametrize("place", ["numpy", "torch", "torch-cuda"], indirect=True)
@pytest.mark.parametrize("format", ["affine3_g32", "affine4_t16", "q4_0", "nvfp4", "int8", "fp8_block128", "float32"])
def test_rows_move_under_every_index(place, format):
    keys = TOKENS[:2] if format in ("int8", "fp8_block128") else [] if format == "affine4_t16" else TOKENS
    for key in WHOLE_BLOCKS + keys:
        pool, expected = check_assignment(place, format, key)
        assert_array_equal(place.values(pool[key]), place.indexed(expected, key))


@pytest.mark.parametrize("place", ["numpy", "torch", "torch-cuda"], indirect=True)
def test_values_broadcast_and_the_last_of_a_repeated_index_stays(place):
    for format in ("affine4_g32", "affine4_t16"):
        for key in ([1, 3, -3], np.s_[:, [[0, 2], [0, 0]]], np.s_[1, None, [2, 2]]):
            for leading in (None, (20,), (1, 1, 1, 1, 1, 1)):
                check_assignment(place, format, key, leading)
    for key in (np.s_[[0, 1, 0], :, [5, 5, 5]], np.s_[0, :, [1, 1]], np.s_[:, 1, [2, 2]]):
        check_assignment(place, "q4_0", key)


@pytest.mark.parametrize("place", ["cupy"], indirect=True)
def test_cupy_moves_float8_pages_and_does_not_wrap_an_index(place):
    packed = reference.quantize(X[:, :1, :2], "fp8_e4m3")
    pool = place.put(QTensor("fp8_e4m3", packed.codes.view("float8_e4m3fn"), dtype="float16"))
    pool[place.put(np.array([0, 3, 0]))] = pool[[2, 2, 1]]
    for attempt in (lambda: pool[[4]], lambda: pool.__setitem__(place.put(np.array([0, 4])), pool[2])):
        with pytest.raises(IndexError, match="on an axis of 4"):
            attempt()
    assert_array_equal(place.values(pool), reference.dequantize(packed)[[1, 1, 2, 2]])


def test_overlapping_rows_are_read_before_they_are_written(place):
    packed = reference.quantize(X[:, :1, :2], "affine4_g64")
    pool = place.put(packed)
    pool[1:] = pool[:-1]
    assert_array_equal(place.values(pool), reference.dequantize(packed)[[0, 0, 1, 2]])


def test_a_part_that_is_written_first_may_hold_the_values_scales():
    buffer = np.random.default_rng(0).integers(0, 60, 80, np.uint8)
    source, target = (QTensor.from_buffer("affine4_g64", buffer[start:], (64,)) for start in (0, 32))
    expected = reference.dequantize(source)
    target[...] = source
    assert_array_equal(reference.dequantize(target), expected)


def test_bytes_and_words_of_any_host_library_mix():
    words = reference.quantize(X, "mxfp4")
    as_bytes = QTensor("mxfp4", torch.zeros(*SHAPE[:-1], 32).byte(), torch.zeros(*SHAPE[:-1], 2).byte())
    again = QTensor.zeros("mxfp4", SHAPE)
    as_bytes[:] = words
    again[:] = as_bytes
    assert_array_equal(reference.dequantize(again), reference.dequantize(words))


@pytest.mark.parametrize(
    ("format", "write", "message"),
    [
        ("q4_0", lambda pool, x: (pool, 0, reference.quantize(X[0], "q8_0")), "has the format q8_0"),
        ("q4_0", lambda pool, x: (pool, 0, X[0]), "quantize the value first"),
        ("q4_0", lambda pool, x: (pool, 0, 0), "is a int"),
        ("q4_0", lambda pool, x: (pool, 0, x[:2]), r"the index selects \(3, 20, 64\)"),
        ("q4_0", lambda pool, x: (pool, 0, x[0, ..., :32]), "last axes must be equal"),
        ("q4_0", lambda pool, x: (pool, [0, 4], x[:2]), "on an axis of 4"),
        ("q4_0", lambda pool, x: (pool, [0.5], x[:1]), "not integers"),
        ("q4_0", lambda pool, x: (pool, [True, False], x[:1]), "a mask of shape"),
        ("q4_0", lambda pool, x: (pool, 0, QTensor("q4_0", x.codes[0], tensor_scale=2)), "tensor_scale of 2"),
        ("q4_0", lambda pool, x: (pool[[0, 1]], 0, x[0]), r"is a copy.*pool\[index\] = "),
        ("q4_0", lambda pool, x: (pool[[0, 1]].transpose(0, 1)[0], 0, x[0, 0]), "is a copy"),
        ("int8", lambda pool, x: (pool, 0, reference.quantize(X[0].astype("f4"), "int8")), "scales are float32"),
        ("int8", lambda pool, x: (pool, np.s_[..., :32], x[..., :32]), "channels outside"),
        ("int8", lambda pool, x: (pool[..., :32], 0, x[0, ..., :32]), "channels outside"),
        ("affine4_t16", lambda pool, x: (pool, np.s_[:, :, :18], x[:, :, :18]), "tokens outside"),
        ("affine4_t16", lambda pool, x: (pool[:, :, :9].transpose(0, 1), 0, x[:, 0, :9]), "tokens outside"),
        ("affine4_t16", lambda pool, x: (pool, np.s_[:, :, 4:], x[:, :, :16]), "multiple of 16"),
        ("int8", lambda pool, x: (QTensor("int8", pool.codes, np.broadcast_to(pool.scales, pool.scales.shape)), ..., x),
         "scales is read-only"),
        ("affine4_g64", lambda pool, x: (QTensor(x.format, pool.codes, pool.scales, pool.scales), ..., x),
         "share memory"),
    ],
)  # fmt: skip
def test_a_refused_assignment_writes_nothing(format, write, message):
    pool = QTensor.zeros(format, SHAPE)
    target, key, value = write(pool, reference.quantize(X, format))
    with pytest.raises(qgen.QgenError, match=message):
        target[key] = value
    map_parts(pool, lambda part: assert_array_equal(part, 0) or part)


def test_whole_blocks_of_a_cut_view_and_a_copy_of_a_copy_take_rows():
    pool, packed = QTensor.zeros("affine4_t16", SHAPE), reference.quantize(X, "affine4_t16")
    pool[:, :, :18][:, :, :16] = packed[:, :, :16]
    own = copy.copy(pool[[0, 1]])
    own[0, :, 16:] = packed[0, :, 16:]
    assert_array_equal(reference.dequantize(own[0]), reference.dequantize(packed[0]))


def test_another_device_or_another_library_on_a_gpu_is_refused(standin_torch):
    cupy = pytest.importorskip("cupy")
    pool = QTensor.zeros("q4_0", (2, 32), like=torch.empty(1, device="cuda"))
    for like, message in ((None, "on the host but"), (cupy.empty(1), "of one library")):
        with pytest.raises(qgen.QgenError, match=message):
            pool[0] = QTensor.zeros("q4_0", (32,), like=like)
