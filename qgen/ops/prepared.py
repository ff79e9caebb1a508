"""`qgen.prepare`, and the calls that it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from qgen.arrays.attention_arguments import AttentionArguments, split_attention
from qgen.arrays.attention_shape import AttentionShape, attention_shape
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import packed_of
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.options import ARRAYS
from qgen.ir.schedule import Schedule
from qgen.ops.attention import bind_attention, spell_out_options
from qgen.runtime.backend import Backend
from qgen.runtime.kept import KeptExecutable
from qgen.runtime.select import select_backend


def prepare(q: Any, k: Any, v: Any, *, out: Any = None, backend: str | None = None, **options: Any) -> "PreparedCall":
    """Does all of `qgen.attention`'s work on these arguments but the launch, and returns a call that does the rest.

    The call reads what the arrays hold at that time. Lists, numbers and the user's functions are fixed now.
    """
    arguments = split_attention(q, k, v, options)
    return PreparedCall(
        arguments, attention_shape(arguments.shape, arguments), select_backend(backend, arguments.q), out
    )


spell_out_options(prepare)


class PreparedCall:
    """Call it to get attention's results, in the same arrays each time. It serves one thread and stream at a time.

    Arrays that are given by name, `out` among them, stand for the bound ones in that call alone. Each must have the
    shape, strides, dtype and device of the array that it replaces. Keep the call for as long as a graph replays it.
    """

    def __init__(
        self,
        arguments: AttentionArguments,
        shape: AttentionShape,
        backend: Backend,
        out: Any,
        preferred: Sequence[Schedule] = (),
        own_names: Mapping[str, str] | None = None,
    ) -> None:
        """`own_names` are what the caller calls some arrays, by their fields of Args."""
        executable, self._results = bind_attention(arguments, shape, backend, out, preferred)
        self._tensors = {name: each for name, each in (("k", arguments.k), ("v", arguments.v)) if each.parts}
        self._v_in_k = arguments.v_in_k
        names = {"q": "q", "out": "out"} | {field: ARRAYS[field][0] for field in arguments.arrays if field in ARRAYS}
        names |= own_names or {}
        self._arrays = {name: field for field, name in names.items()}
        self._params = {param.name: f"param{slot}" for slot, param in enumerate(shape.spec.params) if param.ndim}
        names |= {field: f"params[{name!r}]" for name, field in self._params.items()}
        for name, packed in self._tensors.items():
            names |= {
                f"{name}_{part}": name if packed.layout.format.is_plain else f"{name}.{part}" for part in packed.parts
            }
            if packed.head_scales is not None:
                names[f"{name}_head_scales"] = f"{name}.tensor_scale"
        self._call = KeptExecutable(executable, names)

    def __call__(self, **replacements: Any) -> Any:
        if not replacements:
            self._call.run({})
            return self._results
        self._call.run(views := self._views_of(replacements))
        return self._results_with(views)

    def _results_with(self, views: Mapping[str, View]) -> Any:
        if "out" not in views:
            return self._results
        return (views["out"].array, *self._results[1:]) if isinstance(self._results, tuple) else views["out"].array

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a prepared call holds addresses, so it cannot be copied or pickled; prepare another")

    def _views_of(self, replacements: Mapping[str, Any]) -> dict[str, View]:
        """The replacements' arrays, by their fields of Args."""
        like, views, tensors = self._call.like, {}, self._tensors
        for name, given in replacements.items():
            if name in self._arrays:
                if given is not None or name != "out":
                    view = view_of if name in ("q", "out", "k_new", "v_new") else view_of_values
                    views[self._arrays[name]] = view(name, given, like)
            elif name in self._tensors:
                packed = _same_format(name, packed_of(name, given, like), self._tensors[name])
                tensors = tensors | {name: packed}
                views |= {f"{name}_{part}": view for part, view in packed.parts.items()}
                if packed.head_scales is not None:
                    views[f"{name}_head_scales"] = packed.head_scales
            elif name == "params" and self._params and isinstance(given, Mapping):
                for key, value in given.items():
                    if key not in self._params:
                        raise ArgumentError(f"params[{key!r}] is not among the call's arrays: {sorted(self._params)}")
                    views[self._params[key]] = view_of_values(f"params[{key!r}]", value, like)
            else:
                names = ", ".join([*self._arrays, *self._tensors, *["params (a dict)"] * bool(self._params)])
                raise ArgumentTypeError(
                    f"this call can replace only its arrays, {names}; to change {name}, prepare another"
                )
        if self._v_in_k and tensors is not self._tensors and not tensors["k"].begins_with(tensors["v"]):
            raise ArgumentError(
                "v is not a view of k's first channels, as it was when the call was prepared; replace both, or "
                "prepare another"
            )
        return views


def _same_format(argument: str, given: Packed, bound: Packed) -> Packed:
    ours, theirs = (
        (each.layout.format, each.factor if each.head_scales is None else "a factor for each head")
        for each in (given, bound)
    )
    if ours != theirs:
        raise ArgumentError(
            f"{argument} is {ours[0].name} under a tensor_scale of {ours[1]}; the call was prepared for "
            f"{theirs[0].name} under {theirs[1]}"
        )
    return given
