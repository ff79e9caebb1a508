"""Arrays of other libraries. `np.from_dlpack` refuses bfloat16 and float8, so host tensors are read here."""

import ctypes
from typing import Any

from qgen.arrays.view import wrap_memory
from qgen.errors import ArgumentTypeError, BackendUnavailableError
from qgen.ir.dtypes import ITEMSIZE, NUMPY

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_FIXED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class _DLTensor(ctypes.Structure):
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


_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(argument: str, array: Any) -> Any:
    """`array`'s memory as a read-only NumPy array, or as a CuPy array."""
    device_type = int(array.__dlpack_device__()[0])
    if device_type in _CUDA_DEVICES:
        try:
            import cupy
        except ImportError:
            raise BackendUnavailableError(
                f'{argument} is on a GPU, which needs CuPy: pip install "cupy-cuda13x" (or cupy-cuda12x)'
            ) from None
        return cupy.from_dlpack(array)
    if device_type not in _HOST_DEVICES:
        raise ArgumentTypeError(f"{argument} is on DLPack device type {device_type}; it must be on the CPU or CUDA")
    capsule = array.__dlpack__()  # left unconsumed, it frees the tensor when it is collected
    tensor = _DLTensor.from_address(_open_capsule(capsule, b"dltensor"))
    dtype = _FIXED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if dtype not in NUMPY or tensor.lanes != 1:
        raise ArgumentTypeError(f"{argument} has dtype {getattr(array, 'dtype', dtype)}, which qgen cannot read")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(step * ITEMSIZE[dtype] for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    host = wrap_memory(tensor.data + tensor.byte_offset, shape, strides, dtype, capsule)
    host.flags.writeable = False  # JAX's and MLX's arrays are immutable
    return host
