"""Arrays of other libraries. NumPy's and CuPy's own `from_dlpack` refuse float8, so the tensors are read here."""

import ctypes
from typing import Any, NamedTuple

from qgen.arrays import gpu
from qgen.arrays.view import View, dense_strides, wrap_memory
from qgen.errors import ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE, NUMPY

_HOST_DEVICES = (1, 3)  # These are kDLCPU and kDLCUDAHost.
_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1  # The protocol has this in place of CUDA's 0.
_READ_ONLY = 1
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_FIXED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export(NamedTuple):
    capsule: Any  # Left unconsumed, it frees the tensor when it is collected.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    is_read_only: bool


def from_dlpack(argument: str, array: Any, like: View | None) -> Any:
    """`array`'s memory as a read-only NumPy array, or as a CuPy array that is ready on `like`'s stream."""
    kind, device = map(int, array.__dlpack_device__())
    if kind in _HOST_DEVICES:
        tensor = _export(argument, array)
        host = wrap_memory(tensor.address, tensor.shape, tensor.strides, tensor.dtype, tensor.capsule)
        host.flags.writeable = False  # JAX's and MLX's arrays are immutable, and do not say so.
        return host
    if kind not in (_CUDA, _CUDA_MANAGED):
        raise ArgumentTypeError(f"{argument} is on DLPack device type {kind}; it must be on the CPU or CUDA")
    cuda = gpu.import_cupy().cuda
    with gpu.on_device(device if kind == _CUDA else cuda.runtime.getDevice()):
        stream = like.library.stream(like.device) if like and like.device is not None else None
        stream = cuda.get_current_stream().ptr if stream is None else stream
        tensor = _export(argument, array, stream=stream or _LEGACY_STREAM)
    if kind == _CUDA_MANAGED:  # The protocol gives all managed memory the number 0.
        device = cuda.runtime.pointerGetAttributes(tensor.address).device
    return gpu.wrap_memory(
        tensor.address, tensor.shape, tensor.strides, tensor.dtype, tensor.capsule, device, tensor.is_read_only
    )


def _export(argument: str, array: Any, **stream: int) -> _Export:
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # This is how the protocol tells a producer from before version 1.
        capsule = array.__dlpack__(**stream)
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_open_capsule(capsule, name))
        tensor, is_read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor, is_read_only = _Tensor.from_address(_open_capsule(capsule, b"dltensor")), False
    dtype = _FIXED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if dtype not in NUMPY or tensor.lanes != 1:
        raise ArgumentTypeError(f"{argument} has dtype {getattr(array, 'dtype', dtype)}, which qgen cannot read")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(step * ITEMSIZE[dtype] for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    return _Export(capsule, address, shape, strides or dense_strides(shape, dtype), dtype, is_read_only)
