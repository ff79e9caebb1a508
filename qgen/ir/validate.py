"""Checks of single values, shared by every constructor and call so that their errors read alike."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import LARGEST, NAMES


def integer(argument: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"{argument} is {value!r}; it must be an integer")
        value = int(value)
    if not least <= value <= most:
        raise ArgumentError(f"{argument} is {value}; it must be from {least} to {most}")
    return int(value)


def real(argument: str, value: Any) -> float:
    """`value` as a Python float. It may be any number or one-element array, and must be finite in float32."""
    if type(value) is not float:
        if isinstance(value, np.generic) and NAMES.get(value.dtype) == "bfloat16":
            value = float(value)
        elif hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ArgumentTypeError(f"{argument} is {value!r}; it must be a number")
    if not abs(value) <= LARGEST["float32"]:
        raise ArgumentError(f"{argument} is {value}; it must be finite in float32")
    return float(value)


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{argument} is {value!r}; it must be True or False")
    return bool(value)


def one_of(argument: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        raise ArgumentError(f"{argument} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def nearest(word: str, known: Collection[str]) -> str:
    """The few entries of `known` that are spelt most like `word`, for an error message."""
    word = word.lower()
    ranked = sorted(known, key=lambda name: (word not in name, -difflib.SequenceMatcher(None, word, name).ratio()))
    return ", ".join(ranked[:4])
