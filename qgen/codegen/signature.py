"""A kernel's parameter list. The C struct and the bytes that Python fills it with both come from here."""

import operator
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qgen.arrays.view import View
from qgen.ir.dtypes import NUMPY

Value = int | float
Packer = Callable[[Sequence[View], Iterable[Value]], bytes]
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

    @property
    def size(self) -> int:
        return struct.calcsize(f"<{self.layout}")


class Axis(int):
    """In place of a stride, it stands for that of this axis of the call's array."""


class ArrayDescriptor(NamedTuple):
    """How a field of Args sees one of a call's arrays, which has `rank` axes."""

    rank: int
    dtype: str
    strides: tuple[int, ...]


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
            self.offsets[field.name] = end + -end % min(field.size, 8)
            end = self.offsets[field.name] + field.size
        self.size = end + -end % 8
        last = self._of_call[-1]
        self._call_size = self.offsets[last.name] + last.size

    def call_packer(
        self, arrays: Mapping[str, ArrayDescriptor], scalars: Sequence[str], constants: Mapping[str, Value]
    ) -> Packer:
        """A function to the call's part of the struct, from views and numbers in the order of `arrays` and `scalars`.

        A constant overrules a scalar of the same name.
        """
        # Each call lists the constants, the numbers, and each view's address and strides. One gather then orders them.
        fixed = [*constants.values()]
        for operand in arrays.values():
            fixed += TYPE_CODES[operand.dtype], *operand.strides
        places = {name: [len(fixed) + at] for at, name in enumerate(scalars)}
        places |= {name: [at] for at, name in enumerate(constants)}
        code, address = len(constants), len(fixed) + len(scalars)
        for name, operand in arrays.items():
            strides = enumerate(operand.strides, code + 1)
            places[name] = [
                address,
                *(address + 1 + each if isinstance(each, Axis) else at for at, each in strides),
                code,
            ]
            code, address = code + 1 + len(operand.strides), address + 1 + operand.rank
        fields, pack = self._layout(self._of_call, places, 0, self._call_size)
        gather = operator.itemgetter(*(place for field in fields for place in places[field.name]))

        def packed(views: Sequence[View], numbers: Iterable[Value]) -> bytes:
            words = [*fixed, *numbers]
            for view in views:
                words.append(view.address)
                words += view.strides
            return pack(*gather(words))

        return packed

    def pack_launch(self, scalars: Mapping[str, Value]) -> bytes:
        fields, pack = self._layout(self._of_launch, scalars, self._call_size, self.size)
        return pack(*(scalars[field.name] for field in fields))

    def _layout(
        self, fields: Sequence[Field], names: Collection[str], begin: int, end: int
    ) -> tuple[list[Field], Callable[..., bytes]]:
        """The named fields in their order, and a function from their words to the struct's bytes in that range."""
        given = [field for field in fields if field.name in names or not field.optional]
        if odd := {field.name for field in given} ^ set(names):
            raise AssertionError(f"Args and its values differ in {', '.join(sorted(odd))}")
        layout, at = "<", begin
        for field in given:
            layout += f"{self.offsets[field.name] - at}x{field.layout}"
            at = self.offsets[field.name] + field.size
        return given, struct.Struct(f"{layout}{end - at}x").pack
