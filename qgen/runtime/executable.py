"""A Program is a plan that a back end has loaded, and an Executable is a Program bound to arguments."""

import struct
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from qgen.arrays.view import View
from qgen.codegen.plan import Plan
from qgen.errors import ArgumentError
from qgen.runtime.backend import Backend
from qgen.runtime.operands import Copy, Operands

Check = Callable[[Mapping[str, Any]], None]
_Planner = TypeVar("_Planner", bound=Callable[..., Any])

_set_address = struct.Struct("<Q").pack_into
_planners: list[Any] = []
# A CuPy graph holds no memory, and does not say when it is destroyed. So what a captured call allocated stays here.
_captured: list[list[View]] = []


def by_shape(planner: _Planner) -> _Planner:
    """Remembers what a function of a call's shape has planned."""
    remembering: Any = lru_cache(maxsize=1024)(planner)
    _planners.append(remembering)
    return remembering  # type: ignore[no-any-return]


def forget_plans() -> None:
    for planner in _planners:
        planner.cache_clear()


class Program:
    """It serves every call of one shape, from any thread: those whose values have just the names `fields`."""

    def __init__(self, plan: Plan, backend: Backend, processors: int, fields: Collection[str]) -> None:
        self.plan, self.launch = plan, backend.launcher(plan, processors)
        self.workspace_shape = (plan.workspace_bytes,) if plan.workspace_bytes else None
        self.offsets: Mapping[str, int] = {}
        self.pack: Callable[[Mapping[str, Any]], bytes] = lambda values: b""
        if plan.launches:
            signature = plan.main.module.signature
            self.offsets = signature.offsets
            self.pack = signature.call_packer([*fields, "workspace"] if plan.workspace_bytes else fields)

    def bind(self, operands: Operands, check: Check | None = None) -> "Executable":
        if self.workspace_shape:
            operands.temporary("workspace", self.workspace_shape, "uint8")
        return Executable(self, operands, self.pack(operands.values), check)


@dataclass(slots=True)
class Executable:
    """Packed arguments, and references to all that they point at. It serves one thread and one stream at a time."""

    program: Program
    operands: Operands
    args: bytes  # These are empty if there is nothing to launch.
    check: Check | None  # It raises if an index array on the host holds what it may not.

    def run(self) -> None:
        operands = self.operands
        # CPU kernels check their own indices, at a fraction of the cost, but they must see them as they were given.
        if self.check and (operands.is_cuda or operands.copies_in or not self.args):
            self.check_indices()
        for _, given, temporary in operands.copies_in:
            operands.backend.copy(temporary, given.reshaped(temporary.shape, given.strides), operands.like)
        if not self.program.launch(self.args, operands.values, operands.like):
            self.check_indices()
            raise ArgumentError("lengths, offsets or the page table changed while the call was reading them")
        for _, given, temporary in operands.copies_out:
            operands.backend.copy(given, temporary, operands.like)

    def run_once(self) -> None:
        """For an executable that is dropped afterwards. Pools reuse memory in stream order, so only a graph minds."""
        operands = self.operands
        self.run()
        if not operands.like.library.owns_captured_memory and operands.backend.is_capturing(operands.like):
            _captured.append(operands.owned)

    def check_indices(self) -> None:
        if self.check:
            self.check(self.operands.values | {field: given for field, given, _ in self.operands.copies_in[::-1]})

    def replacing(self, views: Mapping[str, View]) -> "Executable":
        """Another executable, with `views` where the caller's arrays were. They may differ in their addresses alone."""
        old, args = self.operands, bytearray(self.args)
        new = Operands(old.backend, views.get("q", old.like), old.values.copy())
        waiting = dict(views)
        for ours, theirs in ((new.copies_in, old.copies_in), (new.copies_out, old.copies_out)):
            for field, given, temporary in theirs:
                ours.append(Copy(field, waiting.pop(field, given), temporary))
        for field, view in waiting.items():
            seen = old.values[field]
            new.values[field] = view.reshaped(seen.shape, seen.strides)
            if args:
                _set_address(args, self.program.offsets[field], view.address)
        return Executable(self.program, new, bytes(args), self.check)
