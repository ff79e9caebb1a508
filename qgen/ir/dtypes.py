"""Element types. Inside qgen a dtype is its NumPy name, whichever library it came from."""

from typing import Any

import ml_dtypes
import numpy as np

from qgen.errors import ArgumentTypeError

FLOATS = ("float16", "bfloat16", "float32")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name)) for name in ("bool", *INTEGERS, *FLOATS, "float64", *FLOAT8.values())
}
NAMES = {dtype: name for name, dtype in NUMPY.items()}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}

# The types that a scale can be stored in, with their largest finite values.
LARGEST = {
    name: float(ml_dtypes.finfo(NUMPY[FLOAT8.get(name, name)]).max)  # type: ignore[no-untyped-call]
    for name in (*FLOATS, "e4m3", "e8m0")
}


def float_dtype(argument: str, dtype: Any) -> str:
    """The name of `dtype`, given as a string or a NumPy or PyTorch type, which must be one of FLOATS."""
    name = str(dtype).removeprefix("torch.")
    if name not in NUMPY and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError, SyntaxError):
            name = repr(dtype)
    if name not in FLOATS:
        raise ArgumentTypeError(f"{argument} is {name}; it must be float16, bfloat16 or float32")
    return name
