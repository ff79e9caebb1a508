"""The arrays that users' functions are called on: NumPy's own, with the few rules that kernels add."""

from typing import Any

import numpy as np

from qgen.ir.expr import COMPARISONS

Array = np.ndarray[Any, Any]


class KernelArray(np.ndarray[Any, Any]):
    """Computes in float32 wherever NumPy would choose another float, and defines what NumPy leaves undefined.

    A KernelArray that is already float64 stays so, which keeps the reference's scores precise.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        name, plain = ufunc.__name__, [_plain(x) for x in inputs]
        if method != "__call__":
            return getattr(ufunc, method)(*plain, **options)
        types = (type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in plain)
        dtype = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout))[0]
        if name in COMPARISONS and all(x.dtype.kind in "iu" for x in inputs if isinstance(x, KernelArray)):
            result = ufunc(*plain, **options)
        elif name == "power" and dtype.kind == "i":
            base, exponent = (np.asarray(x, dtype) for x in plain)
            reciprocal = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
            result = np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))
        else:
            result = ufunc(*_narrowed(inputs, dtype), **options)
        return tuple(map(self._like, result)) if ufunc.nout > 1 else self._like(result)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.where:
            return super().__array_function__(function, types, args, options)
        condition, *values = args
        return self._like(np.where(_plain(condition), *_narrowed(values, np.result_type(*map(_plain, values)))))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        x, dtype = np.asarray(self), np.dtype(dtype)
        if dtype == np.float64 and x.dtype != dtype:
            dtype = np.dtype(np.float32)
        elif x.dtype.kind == "f" and dtype.kind in "iu":
            magnitude = np.where(np.abs(x) < 2.0**64, np.abs(x), 0).astype(np.uint64)
            x = np.where(x < 0, -magnitude, magnitude)
        return self._like(x.astype(dtype, *args, **options))

    def _like(self, result: Any) -> Any:
        return np.asarray(result).view(type(self))


def _plain(x: Any) -> Any:
    if isinstance(x, np.generic) and x.dtype.kind not in "biuf":  # NumPy cannot promote the floats of ml_dtypes.
        return x.astype(np.float32)
    return np.asarray(x) if isinstance(x, KernelArray) else x


def _narrowed(operands: Any, dtype: np.dtype[Any]) -> list[Any]:
    """The operands of an operation that NumPy would do in `dtype`."""
    if dtype.kind != "f" or any(isinstance(x, KernelArray) and x.dtype == np.float64 for x in operands):
        return [_plain(x) for x in operands]
    return [np.asarray(x, np.float32) for x in operands]


def _operand(values: Any) -> KernelArray:
    """It has an axis, since some of NumPy's functions turn an array with none into a plain scalar."""
    return np.atleast_1d(values).view(KernelArray)


def param(array: Array) -> Any:
    """What a function sees of an entry of `params`."""
    array = array.astype(np.float32) if "float" in array.dtype.name else array
    return _Clamped(array) if array.ndim else _operand(array)


class _Clamped:
    """An array whose indices are clamped to its bounds."""

    def __init__(self, array: Array, indices: tuple[Any, ...] = ()) -> None:
        self._array, self._indices = array, indices

    def __getitem__(self, key: Any) -> Any:
        indices = self._indices + (key if isinstance(key, tuple) else (key,))
        if len(indices) < self._array.ndim:
            return _Clamped(self._array, indices)
        # Every integer type fits a float64's range, and every index within an axis is exact in it.
        sized = zip(indices, self._array.shape, strict=True)
        at = tuple(np.clip(np.asarray(index, np.float64), 0, size - 1).astype(np.int64) for index, size in sized)
        return _operand(self._array[at])
