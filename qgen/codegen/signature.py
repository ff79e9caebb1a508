"""A kernel's parameter list. The C struct and the bytes that Python fills it with both come from here."""

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qgen.arrays.view import View
from qgen.ir.dtypes import NUMPY

Value = View | int | float
Packer = Callable[[Mapping[str, Any]], bytes]
TYPE_CODES = {dtype: code for code, dtype in enumerate(NUMPY)}  # These are `enum class Type` in common/prelude.h.

_SCALARS = {"int": "i", "int64": "q", "float": "f"}


@dataclass(frozen=True)
class Field:
    name: str
    c_type: str
    note: str = ""
    rank: int = 0  # These are an array's strided axes; a last, dense axis needs no stride.
    written: bool = False
    optional: bool = False  # Left out, it is zero, which for an array means that it is absent.

    @property
    def layout(self) -> str:
        return f"Q{self.rank + 1}q" if self.rank else _SCALARS[self.c_type]


def scalar(name: str, c_type: str, note: str = "", *, optional: bool = False) -> Field:
    return Field(name, c_type, note, optional=optional)


def array(name: str, rank: int, note: str = "", *, written: bool = False, optional: bool = False) -> Field:
    """An `Array<rank>`: an address, byte strides and a type code."""
    return Field(name, f"Array<{rank}>", note, rank, written, optional)


class Signature:
    """The struct `Args`, which every kernel takes as its one argument.

    The call's fields come first, and are packed once for all launches of a plan. Each launch's own scalars follow.
    """

    def __init__(self, of_call: Sequence[Field], of_launch: Sequence[Field] = ()) -> None:
        self._of_call, self._of_launch = sorted(of_call, key=lambda field: not field.rank), of_launch
        self.fields = (*self._of_call, *of_launch)
        self.written = frozenset(field.name for field in self.fields if field.written)
        self.offsets: dict[str, int] = {}
        end = 0
        for field in self.fields:
            size = struct.calcsize(f"<{field.layout}")
            self.offsets[field.name] = end + -end % min(size, 8)
            end = self.offsets[field.name] + size
        self.size = end + -end % 8
        last = self._of_call[-1]
        self._call_size = self.offsets[last.name] + struct.calcsize(f"<{last.layout}")

    def call_packer(self, names: Collection[str]) -> Packer:
        """A function from values with just those names to the call's part of the struct."""
        return self._packer(self._of_call, names, 0, self._call_size)

    def pack_launch(self, scalars: Mapping[str, Value]) -> bytes:
        return self._packer(self._of_launch, scalars, self._call_size, self.size)(scalars)

    def _packer(self, fields: Sequence[Field], names: Collection[str], begin: int, end: int) -> Packer:
        given = [field for field in fields if field.name in names or not field.optional]
        if odd := {field.name for field in given} ^ set(names):
            raise AssertionError(f"Args and its values differ in {', '.join(sorted(odd))}")
        layout = "<"
        for field in given:
            layout += f"{self.offsets[field.name] - begin - struct.calcsize(layout)}x{field.layout}"
        pack = struct.Struct(f"{layout}{end - begin - struct.calcsize(layout)}x").pack
        arrays = [(field.name, slice(field.rank)) for field in given if field.rank]
        scalars = [field.name for field in given if not field.rank]

        def packed(values: Mapping[str, Any]) -> bytes:
            words: list[Any] = []
            for name, axes in arrays:
                view = values[name]
                words.append(view.address)
                words += view.strides[axes]
                words.append(TYPE_CODES[view.dtype])
            return pack(*words, *map(values.__getitem__, scalars))

        return packed
