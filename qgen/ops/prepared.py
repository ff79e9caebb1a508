"""`qgen.prepare`, and the calls that it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from qgen.arrays.attention_call import AttentionCall, check_attention
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.outputs import check_writable
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import packed_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.options import ARRAYS
from qgen.ir.schedule import Schedule
from qgen.ops.attention import K_FIELDS, V_FIELDS, bind_attention
from qgen.runtime.backend import Backend
from qgen.runtime.executable import Executable
from qgen.runtime.operands import overlaps
from qgen.runtime.select import select_backend


def prepare(q: Any, k: Any, v: Any, *, out: Any = None, backend: str | None = None, **options: Any) -> "PreparedCall":
    """Does all of `qgen.attention`'s work on these arguments but the launch, and returns a call that does the rest.

    The call reads what the arrays hold at that time. Lists, numbers and the user's functions are fixed now.
    """
    call = check_attention(q, k, v, options)
    return PreparedCall(call, select_backend(backend, call.q), out)


class _Bound(NamedTuple):
    """One of the caller's arrays, and what the kernel assumes of its address."""

    argument: str
    view: View
    alignment: int


class PreparedCall:
    """Call it to get attention's results, in the same arrays each time. It serves one thread and stream at a time.

    Arrays that are given by name, `out` among them, stand for the bound ones in that call alone. Each must have the
    shape, strides, dtype and device of the array that it replaces. Keep the call for as long as a graph replays it.
    """

    def __init__(self, call: AttentionCall, backend: Backend, out: Any, preferred: Sequence[Schedule] = ()) -> None:
        self._executable, self._results = bind_attention(call, backend, out, preferred)
        self._tensors = {"k": (call.k, K_FIELDS), "v": (call.v, V_FIELDS)}
        self._fields = {"q": "q", "out": "out"} | {ARRAYS[field][0]: field for field in call.arrays}
        self._params = {name: f"param{slot}" for slot, (name, view) in enumerate(call.params.items()) if view.shape}
        self._bound = self._find_bound(call)
        self._executable.check_indices()
        self._send_lists()
        self._movable = {
            field: (bound.view.array.data_ptr, bound.view.address)
            for field, bound in self._bound.items()
            if bound.view.library.moves_memory
        }

    def _find_bound(self, call: AttentionCall) -> dict[str, _Bound]:
        operands = self._executable.operands
        out = view_of("out", self._results[0] if isinstance(self._results, tuple) else self._results)
        rows = {"q": ("q", call.q), "out": ("out", out)}
        for name, (packed, fields) in self._tensors.items():
            for field, (part, view) in zip(fields, packed.parts.items(), strict=False):
                rows[field] = f"{name}.{part}" if not packed.layout.format.is_plain else name, view
        others = {field: (ARRAYS[field][0], view) for field, view in call.arrays.items()}
        others |= {field: (f"params[{name!r}]", call.params[name]) for name, field in self._params.items()}

        copied, bound = {copy.field for copy in operands.copies_in + operands.copies_out}, {}
        for field, (argument, view) in (rows | others).items():
            if view.is_snapshot and view.library.moves_memory:
                raise ArgumentError(f"{argument} is a negated view, which must be copied; pass its resolve_neg()")
            alignment = view.row_alignment() if field in rows else ITEMSIZE[view.dtype]
            bound[field] = _Bound(argument, view, alignment if operands.is_cuda and field not in copied else 1)
        return bound

    def _send_lists(self) -> None:
        """Nobody can change a list's copy, so it goes to a GPU once, and from then on counts as an array there."""
        operands = self._executable.operands
        lists = [copy for copy in operands.copies_in if copy.given.is_snapshot and copy.temporary.device is not None]
        for copy in lists:
            operands.backend.copy(copy.temporary, copy.given, operands.like)
            operands.copies_in.remove(copy)
            self._bound[copy.field] = _Bound(
                self._bound[copy.field].argument, copy.temporary, ITEMSIZE[copy.temporary.dtype]
            )
        if lists:
            operands.backend.synchronize(operands.like)  # The call may be made on another stream.
            if all(bound.view.device is not None for bound in self._bound.values()):
                self._executable.check = None

    def __call__(self, **replacements: Any) -> Any:
        executable, results, views = self._executable, self._results, {}
        if replacements:
            views = self._views_of(replacements)
            executable = self._replacing(views)
            if "out" in views:
                results = (views["out"].array, *results[1:]) if isinstance(results, tuple) else views["out"].array
        for field, (address_now, address) in self._movable.items():
            if address_now() != address and field not in views:
                argument = self._bound[field].argument
                raise ArgumentError(f"{argument} has been resized or given new storage since the call was prepared")
        executable.run()
        return results

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a prepared call holds addresses, so it cannot be copied or pickled; prepare another")

    def _views_of(self, replacements: Mapping[str, Any]) -> dict[str, View]:
        """By their fields of Args."""
        like, views = self._executable.operands.like, {}
        for name, given in replacements.items():
            if name in self._fields:
                if given is not None or name != "out":
                    view = view_of if name in ("q", "out") else view_of_values
                    views[self._fields[name]] = view(name, given, like)
            elif name in self._tensors:
                bound, fields = self._tensors[name]
                packed = _same_format(name, packed_of(name, given, like), bound)
                views.update(zip(fields, packed.parts.values(), strict=False))
            elif name == "params" and self._params and isinstance(given, Mapping):
                for key, value in given.items():
                    if key not in self._params:
                        raise ArgumentError(f"params[{key!r}] is not among the call's arrays: {sorted(self._params)}")
                    views[self._params[key]] = view_of_values(f"params[{key!r}]", value, like)
            else:
                names = ", ".join([*self._fields, *self._tensors, *["params (a dict)"] * bool(self._params)])
                raise ArgumentTypeError(
                    f"this call can replace only its arrays, {names}; to change {name}, prepare another"
                )
        return views

    def _replacing(self, views: dict[str, View]) -> Executable:
        for field, view in views.items():
            argument, bound, alignment = self._bound[field]
            if (view.shape, view.dtype, view.device) != (bound.shape, bound.dtype, bound.device) or (
                view.strides != bound.strides and _strides_in_use(view) != _strides_in_use(bound)
            ):
                raise ArgumentError(f"{argument} is {_describe(view)}; the call was prepared for {_describe(bound)}")
            if view.address % alignment:
                raise ArgumentError(
                    f"{argument} lies at {view.address:#x}; the call was prepared for a multiple of {alignment}"
                )
        if "out" in views:
            check_writable("out", views["out"])

        # An `out` that goes by way of a copy is written last, so it may lie anywhere.
        if not self._executable.operands.copies_out:
            out = views.get("out") or self._bound["out"].view
            fields = (self._bound if "out" in views else views).keys() - {"out"}
            if overlaps(out, [views.get(field) or self._bound[field].view for field in fields]):
                raise ArgumentError("out shares memory with an input, which the call was not prepared for")
        return self._executable.replacing(views)


def _same_format(argument: str, given: Packed, bound: Packed) -> Packed:
    ours, theirs = ((each.layout.format, each.tensor_scale or 1.0) for each in (given, bound))
    if ours != theirs:
        raise ArgumentError(
            f"{argument} is {ours[0].name} under a tensor_scale of {ours[1]}; the call was prepared for "
            f"{theirs[0].name} under {theirs[1]}"
        )
    return given


def _strides_in_use(view: View) -> list[int]:
    """Libraries differ in what they give an axis of one entry, or an empty array."""
    return [] if 0 in view.shape else [step for size, step in zip(view.shape, view.strides, strict=True) if size > 1]


def _describe(view: View) -> str:
    return f"{view.dtype} {view.shape} with strides {view.strides} on {view.place}"
