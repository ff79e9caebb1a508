"""Arrays that come by DLPack alone, from producers of either version of the protocol."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.reference.accuracy import relative_error
from tests.support import download, make_qkv, upload

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
FLAGS_AT, TYPE_CODE_AT, E4M3 = 24, 52, 10  # These are of DLManagedTensorVersioned.


class Producer:
    def __init__(self, array, read_only=False, type_code=None):
        self.array, self.read_only, self.type_code, self.streams = array, read_only, type_code, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream=None, max_version=None):
        if max_version is None:
            raise BufferError("only version 1 can say that an array is read-only")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        tensor = _open_capsule(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(tensor + FLAGS_AT).value = self.read_only
        if self.type_code:
            ctypes.c_uint8.from_address(tensor + TYPE_CODE_AT).value = self.type_code
        return capsule


class OldProducer:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture(params=["cpu", "cuda"])
def moves(request):
    """To where the arrays lie, and back."""
    if request.param == "cpu":
        return np.copy, np.asarray
    request.getfixturevalue("standin")
    return upload, download


def test_read_only_float8_and_old_producers_are_served(moves):
    (place, fetch), (q, k, v) = moves, make_qkv(k="fp8_e4m3", v="float16")
    keys = qgen.QTensor("fp8_e4m3", Producer(place(k.codes), True, E4M3))
    assert keys.codes.dtype == ml_dtypes.float8_e4m3fn
    out = qgen.attention(Producer(place(q), read_only=True), keys, OldProducer(place(v)))
    assert relative_error(fetch(out), reference.attention(q, k, v)) < 2e-3


def test_a_read_only_producer_is_not_written(moves):
    (place, fetch), (q, k, v) = moves, map(np.ones_like, make_qkv(k="float16"))
    q, k, v, out, codes = map(place, (q, k, v, 7 * q, np.full(q.shape, 7, "u1")))
    with pytest.raises(qgen.QgenError, match="out is read-only"):
        qgen.attention(q, k, v, out=Producer(out, read_only=True))
    with pytest.raises(qgen.QgenError, match=r"out\.codes is read-only"):
        qgen.quantize(q[:, :2], "fp8_e4m3", out=qgen.QTensor("fp8_e4m3", Producer(codes, read_only=True))[:, :2])
    assert (fetch(out) == 7).all() and (fetch(codes) == 7).all()


def test_a_gpus_producer_is_written_and_is_told_the_stream_of_q(standin_torch):
    torch, (q, k, v) = standin_torch, make_qkv(k="float16")
    given = [Producer(upload(array)) for array in (k, v, np.empty_like(q))]
    with torch.cuda.stream(side := torch.cuda.Stream()):
        qgen.attention(torch.from_numpy(q).cuda(), *given[:2], out=given[2])
    assert [each.streams for each in given] == [[side.cuda_stream]] * 3
    assert relative_error(download(given[2].array), reference.attention(q, k, v)) < 2e-3
