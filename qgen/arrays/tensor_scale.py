"""A tensor's `tensor_scale`: one factor on every value, or one for each head, which is axis -3."""

import math
from typing import Any

import numpy as np

from qgen.arrays.libraries import host_copy, view_of, view_of_values
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import rounding, validate

_LEAST_NORMAL = 2.0**-126


def check_tensor_scale(tensor_scale: Any) -> float | None:
    """One factor for the whole tensor, rounded to float32."""
    if tensor_scale is None:
        return None
    with rounding.to_nearest():
        value = float(np.float32(validate.real("tensor_scale", tensor_scale)))
    if value < _LEAST_NORMAL:
        raise ArgumentError(f"tensor_scale is {tensor_scale}; it must be a positive, normal float32")
    return value


def head_scales_for(tensor_scale: Any, shape: tuple[int, ...], like: View) -> tuple[float | None, View | None]:
    """`tensor_scale` for values of `shape`, as a number or else as float32 [heads] on `like`'s device.

    A float32 array on that device is wrapped, so its owner can change it. Other values are copied there.
    """
    if tensor_scale is None:
        return None, None
    is_list = isinstance(tensor_scale, list | tuple | range)
    if not is_list and not getattr(tensor_scale, "ndim", 0):
        return check_tensor_scale(tensor_scale), None
    given = view_of_values("tensor_scale", tensor_scale, like)
    is_wrappable = given.dtype == "float32" and given.device == like.device and not given.is_snapshot
    # An array of one element is a number, unless it can stand as it is for a tensor's only head.
    if not is_list and math.prod(given.shape) == 1 and not (is_wrappable and given.shape == shape[-3:-2]):
        return check_tensor_scale(tensor_scale), None
    if len(shape) < 3:
        raise ArgumentError(f"tensor_scale has shape {given.shape}, but a tensor of shape {shape} has no axis of heads")
    if given.shape != (shape[-3],):
        raise ArgumentError(
            f"tensor_scale has shape {given.shape}; it must be a number, or have one for each of the {shape[-3]} heads "
            f"on axis -3 of {shape}"
        )
    if given.device is None:
        values = _checked(given)
        if not (is_wrappable and given.is_aligned()):
            return None, view_of("tensor_scale", like.library.upload(values, like))
    elif given.device != like.device:
        raise ArgumentError(f"tensor_scale is on {given.place} but the tensor is on {like.place}")
    elif given.dtype != "float32":
        raise ArgumentTypeError(f"tensor_scale has dtype {given.dtype}; on a GPU it must be float32")
    elif not given.is_aligned():
        raise ArgumentError("tensor_scale is misaligned: on a GPU, each element must lie at a multiple of 4 bytes")
    return None, given


def _checked(given: View) -> np.ndarray[Any, Any]:
    if given.dtype == "bool":
        raise ArgumentTypeError("tensor_scale has dtype bool; it must hold numbers")
    with np.errstate(over="ignore"):
        values = given.numpy().astype(np.float32)
    if not (is_valid := np.isfinite(values) & (values >= _LEAST_NORMAL)).all():
        at = int(np.argmin(is_valid))
        raise ArgumentError(f"tensor_scale[{at}] is {given.numpy()[at]}; it must be a positive, normal float32")
    return values


def factors_on_host(factor: float | None, head_scales: View | None) -> np.ndarray[Any, Any]:
    """Float32 factors that broadcast against a tensor's values. Those on a GPU are read back."""
    return np.array(factor or 1, np.float32) if head_scales is None else host_copy(head_scales)[:, None, None]
