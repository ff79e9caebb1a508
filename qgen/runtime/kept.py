"""An executable that runs many times, on its own arrays or on others that lie alike."""

import struct
from collections.abc import Mapping

from qgen.arrays.outputs import check_writable
from qgen.arrays.view import View
from qgen.errors import ArgumentError
from qgen.ir.dtypes import ITEMSIZE
from qgen.runtime.backend import Outcome
from qgen.runtime.executable import Executable

_set_address = struct.Struct("<Q").pack_into


class KeptExecutable:
    """`names` has the fields that can be replaced, with what the user calls each."""

    def __init__(self, executable: Executable, names: Mapping[str, str]) -> None:
        self.executable, self.like, self._names = executable, executable.like, names
        loaded = executable.loaded
        self._places = {field: at for at, field in enumerate(loaded.fields)}
        self._alignments = dict(loaded.operands.alignments)
        for field, view in executable.given().items():
            if view.is_snapshot and view.library.moves_memory:
                raise ArgumentError(f"{names[field]} is a negated view, which must be copied; pass its resolve_neg()")
        executable.check_indices()
        self._send_lists()
        # A pool's memory is free only in the order of this stream, and the call may be made on another.
        loaded.backend.synchronize(self.like)
        self._given = executable.given()
        self._movable = [
            (field, view.array.data_ptr, view.address)
            for field, view in self._given.items()
            if view.library.moves_memory and field != "workspace"
        ]
        # An output that goes by way of a copy is written last, so it may lie anywhere.
        copied = {loaded.fields[copy.at] for copy in executable.copies}
        self._outputs = [field for field in loaded.operands.outputs if field not in copied]

    def _send_lists(self) -> None:
        """Nobody can change a list's copy, so it goes to a GPU once, and from then on counts as an array there."""
        executable, backend = self.executable, self.executable.loaded.backend
        lists = [copy for copy in executable.copies if copy.given.is_snapshot and copy.temporary.device is not None]
        for copy in lists:
            backend.copy(copy.temporary, copy.given, self.like)
            self._alignments[executable.loaded.fields[copy.at]] = ITEMSIZE[copy.temporary.dtype]
        if lists:
            executable.sent = {executable.loaded.fields[copy.at]: copy.given for copy in lists}
            executable.copies = [copy for copy in executable.copies if copy not in lists]
            executable.checks_first &= any(copy.given.device is None for copy in executable.copies)

    def run(self, replacements: Mapping[str, View]) -> Outcome:
        for field, address_now, address in self._movable:
            if address_now() != address and field not in replacements:
                name = self._names.get(field, field)
                raise ArgumentError(f"{name} has been resized or given new storage since the call was prepared")
        return (self._replacing(replacements) if replacements else self.executable).run(is_kept=True)

    def _replacing(self, replacements: Mapping[str, View]) -> Executable:
        self._check(replacements)
        old, waiting = self.executable, {self._places[field]: view for field, view in replacements.items()}
        copies = [copy._replace(given=waiting.pop(copy.at, copy.given)) for copy in old.copies] if old.copies else ()
        args, views, loaded = bytearray(old.args), old.views.copy(), old.loaded
        for at, view in waiting.items():
            views[at] = view
            if args:
                _set_address(args, loaded.offsets[loaded.fields[at]], view.address)
        like = replacements.get(loaded.fields[0], old.like)
        sent = old.sent and {field: view for field, view in old.sent.items() if field not in replacements}
        return Executable(loaded, bytes(args), views, old.numbers, like, copies, old.checks_first, sent)

    def _check(self, replacements: Mapping[str, View]) -> None:
        for field, view in replacements.items():
            name, bound = self._names[field], self._given[field]
            if (view.shape, view.dtype, view.device) != (bound.shape, bound.dtype, bound.device) or (
                view.strides != bound.strides and _strides_in_use(view) != _strides_in_use(bound)
            ):
                hint = ", where its list was sent" if field in (self.executable.sent or ()) else ""
                raise ArgumentError(f"{name} is {_describe(view)}; the call was prepared for {_describe(bound)}{hint}")
            if view.address % (alignment := self._alignments[field]):
                raise ArgumentError(
                    f"{name} lies at {view.address:#x}; the call was prepared for a multiple of {alignment}"
                )
            if field in self.executable.loaded.operands.outputs:
                check_writable(name, view)
        for field in self._outputs:
            if field in replacements:
                others = [view for other, view in (self._given | dict(replacements)).items() if other != field]
                is_shared = replacements[field].overlaps(others)
            else:
                is_shared = self._given[field].overlaps(replacements.values())
            if is_shared:
                name = self._names.get(field, field)
                raise ArgumentError(f"{name} shares memory with an input, which the call was not prepared for")


def _strides_in_use(view: View) -> list[int]:
    """Libraries differ in what they give an axis of one entry, or an empty array."""
    return [] if 0 in view.shape else [step for size, step in zip(view.shape, view.strides, strict=True) if size > 1]


def _describe(view: View) -> str:
    return f"{view.dtype} {view.shape} with strides {view.strides} on {view.place}"
