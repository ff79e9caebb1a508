"""The check of an array's rank that every call begins with."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError


def shaped(argument: str, array: Any, *axes: str) -> View:
    view = view_of(argument, array)
    if len(view.shape) != len(axes):
        raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{', '.join(axes)}]")
    return view
