"""A plan that a back end has loaded, and the Executable that comes of binding it to arguments."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qgen.arrays.view import View, dense_strides
from qgen.codegen.plan import Plan
from qgen.codegen.signature import ArrayDescriptor, Packer, Value
from qgen.errors import ArgumentError
from qgen.ir.dtypes import ITEMSIZE
from qgen.runtime.backend import CAPTURED, REFUSED, Outcome
from qgen.runtime.operands import Operands, Staging

# A CuPy graph holds no memory, and does not say when it is destroyed. So what a captured call allocated stays here.
_captured: list[View] = []


class Copy(NamedTuple):
    """A copy between the call's array number `at`, as it was given, and the temporary that stands for it."""

    at: int
    given: View
    temporary: View
    is_output: bool


class LoadedPlan:
    """It serves every call of one shape, from any thread.

    `scalars` name the numbers that each call gives. `check` raises if an index array on the host holds what it may not.
    """

    def __init__(
        self,
        plan: Plan,
        operands: Operands,
        scalars: Sequence[str],
        constants: Mapping[str, Value],
        check: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        self.plan, self.operands, self.scalars, self.constants, self.check = plan, operands, scalars, constants, check
        self.backend, self._stagings = operands.backend, operands.stagings
        self._workspace = plan.workspace_bytes
        arrays = operands.arrays | ({"workspace": ArrayDescriptor(1, "uint8", (1,))} if plan.workspace_bytes else {})
        self.fields = tuple(arrays)
        self.launch = self.backend.launcher(plan, self.fields, operands.processors)
        self.offsets: Mapping[str, int] = {}
        self._pack: Packer = lambda views, numbers: b""
        if plan.launches:
            self.offsets = plan.main.module.signature.offsets
            self._pack = plan.main.module.signature.call_packer(arrays, scalars, constants)
        # CPU kernels check their indices at a fraction of the cost, but only if they run and see them unconverted.
        self.checks_first = bool(check and (self.backend.target.is_cuda or self._stagings or not plan.launches))

    def bind(self, views: list[View], numbers: Collection[Value], like: View) -> "Executable":
        """`like` is the array whose allocator and stream the call follows. The executable takes `views` over."""
        copies = [self._stage(staging, views, like) for staging in self._stagings] if self._stagings else ()
        if self._workspace:
            views.append(like.library.scratch(self._workspace, like))
        return Executable(self, self._pack(views, numbers), views, numbers, like, copies, self.checks_first)

    def _stage(self, staging: Staging, views: list[View], like: View) -> Copy:
        given = views[staging.at]
        shape = given.shape
        if staging.may_broadcast and 0 in given.strides:
            shape = tuple([size if step else min(size, 1) for size, step in zip(shape, given.strides, strict=True)])
        temporary = views[staging.at] = like.library.scratch(math.prod(shape) * ITEMSIZE[staging.dtype], like)
        temporary.shape, temporary.strides, temporary.dtype = shape, dense_strides(shape, staging.dtype), staging.dtype
        if shape != given.shape:
            strides = [step if size > 1 else 0 for size, step in zip(shape, temporary.strides, strict=True)]
            views[staging.at] = temporary.reshaped(given.shape, tuple(strides))
        return Copy(staging.at, given, temporary, staging.is_output)


@dataclass(slots=True)
class Executable:
    """Packed arguments, and references to all that they point at. It serves one thread and one stream at a time."""

    loaded: LoadedPlan
    args: bytes
    views: list[View]  # These are as the kernel sees them, in the order of the loaded plan's fields.
    numbers: Collection[Value]
    like: View
    copies: Sequence[Copy]
    checks_first: bool
    sent: Mapping[str, View] | None = None  # These lists are on the GPU by now, and are kept here for the check.

    def run(self, is_kept: bool = False) -> Outcome:
        """Unless it `is_kept`, the caller drops it afterwards.

        Pools reuse memory in stream order, so that is safe but for a captured call, whose memory is held here.
        """
        if self.checks_first:
            self.check_indices()
        if self.copies:
            self._copy(outputs=False)
        outcome = self.loaded.launch(self.args, self.views, self.like)
        if outcome is REFUSED:
            self.check_indices()
            raise ArgumentError("lengths, offsets or the page table changed while the call was reading them")
        if outcome is CAPTURED and not is_kept and not self.like.library.owns_captured_memory:
            allocated = {*self.loaded.operands.results, "workspace"}
            _captured.extend(
                view for field, view in zip(self.loaded.fields, self.views, strict=True) if field in allocated
            )
            _captured.extend(copy.temporary for copy in self.copies)
        if self.copies:
            self._copy(outputs=True)
        return outcome

    def _copy(self, outputs: bool) -> None:
        for _, given, temporary, is_output in self.copies:
            if is_output and outputs:
                self.loaded.backend.copy(given, temporary, self.like)
            elif not is_output and not outputs:
                source = given if given.shape == temporary.shape else given.reshaped(temporary.shape, given.strides)
                self.loaded.backend.copy(temporary, source, self.like)

    def given(self) -> dict[str, View]:
        """The call's arrays as they were given, by their fields."""
        fields = self.loaded.fields
        return dict(zip(fields, self.views, strict=True)) | {fields[copy.at]: copy.given for copy in self.copies[::-1]}

    def check_indices(self) -> None:
        if (loaded := self.loaded).check:
            loaded.check(
                {
                    **dict(zip(loaded.scalars, self.numbers, strict=True)),
                    **loaded.constants,
                    **self.given(),
                    **(self.sent or {}),
                }
            )
