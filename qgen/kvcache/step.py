"""The arguments of a call that attends over a cache, appends to it, or does both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qgen.arrays.attention_arguments import AttentionArguments, split_options
from qgen.arrays.attention_shape import AttentionShape, attention_shape
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.packed import Packed
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.layout import RowLayout
from qgen.ir.options import MAX_LENGTH, OPTIONS
from qgen.kvcache.state import Lengths, State

_OPTIONS = OPTIONS.keys() - {"seq_lens", "page_table"} | {"out"}
_BY_POSITION = frozenset(("mask", "bias", "return_weights"))


def per_request(argument: str, given: Any, batch: int | None, least: int, most: int) -> list[int]:
    """A number or one for each request, on the host. With no `batch`, a list of any length."""
    if type(given) is int and batch is not None:
        values = [given] * batch
    else:
        view = view_of_values(argument, given)
        if "int" not in view.dtype:
            raise ArgumentError(f"{argument} has dtype {view.dtype}; it must hold integers")
        if view.shape not in (((), (batch,)) if batch is not None else (view.shape[:1] or (1,),)):
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be [{'n' if batch is None else batch}]")
        values = view.array.tolist() if view.shape else [int(view.array)] * (batch or 0)
    for value in values:
        if not least <= value <= most:
            raise ArgumentError(f"{argument} has the entry {value}; each must be from {least} to {most}")
    return values


class _Cached(Packed):
    """K or V as attention's checks see it. It has no arrays, since the kernels find those through the header."""

    factor, tensor_scale, head_scales, views, form = 1.0, None, None, (), None

    def __init__(self, layout: RowLayout, leading: tuple[int, int, int], q: View) -> None:
        self.layout, self.shape, self.tokens, self.codes = layout, (*leading, layout.width), leading[2], q
        self.parts = {}


@dataclass(slots=True)
class Step:
    q: View
    new: dict[str, View]  # This has k_new and v_new, if they are given.
    rows: int  # They have this many.
    most: int  # No request has more of those rows.
    counted_by: dict[str, View]  # This has seq_lens or cu_seqlens_q, unless every request gets `most` tokens.
    options: dict[str, Any]
    out: Any

    @property
    def goes_by_position(self) -> bool:
        """Whether it has an array with an entry for each key."""
        return not _BY_POSITION.isdisjoint(self.options)

    @property
    def is_counted_on_host(self) -> bool:
        return all(view.device is None for view in self.counted_by.values())

    def counts(self, batch: int, replacements: Mapping[str, View]) -> Lengths:
        """Each request's number of new tokens. Reading them from a GPU waits for it."""
        if not self.counted_by:
            return np.full(batch, self.most)
        ((field, bound),) = self.counted_by.items()
        view = replacements.get(field, bound)
        if field == "seq_lens":
            return np.array(per_request("lengths", view.array, batch, 0, self.rows), np.int64)
        return np.diff(per_request(field, view.array, batch + 1, 0, self.rows)).clip(0, self.most)

    def split(self, state: State, kv_len: int) -> tuple[AttentionArguments, AttentionShape]:
        """As a call of attention, for requests of up to `kv_len` tokens."""
        geometry, q = state.geometry, self.q
        layout, leading = geometry.layout, (len(state.requests), geometry.heads, kv_len)
        arguments = split_options(q, _Cached(layout.k, leading, q), _Cached(layout.v, leading, q), self.options)
        arguments.cache = layout
        arguments.arrays |= {"cache": state.header, **self.new}
        arguments.scalars.update(new_len=self.rows, keep_first=geometry.keep_first, keep_recent=geometry.keep_recent)
        shape = arguments.shape, geometry, leading[0], self.rows, *map(View.row_alignment, self.new.values())
        return arguments, attention_shape(shape, arguments)


def check_step(state: State, q: View, k: Any, v: Any, lengths: Any, options: Mapping[str, Any]) -> Step:
    """Checks what is particular to a cache. `Step.split` checks the rest."""
    if unknown := options.keys() - _OPTIONS:
        raise ArgumentTypeError(f"attend takes no argument {min(unknown)!r}; it takes {', '.join(sorted(_OPTIONS))}")
    options = {name: value for name, value in options.items() if value is not None}
    batch, out, is_packed = len(state.requests), options.pop("out", None), "cu_seqlens_q" in options
    state.place.check("q", q)
    if is_packed:
        starts = view_of_values("cu_seqlens_q", options["cu_seqlens_q"], q)
        if starts.shape != (batch + 1,) or len(q.shape) != 3 or lengths is not None:
            raise ArgumentError(
                f"cu_seqlens_q has shape {starts.shape} and q {q.shape}; they must be [{batch + 1}] and "
                "[total, heads, head_dim], and come without lengths"
            )
    elif len(q.shape) != 4 or q.shape[0] != batch:
        raise ArgumentError(f"q has shape {q.shape}; it must be [{batch}, heads, queries, head_dim]")
    if "kv_start" in options:
        options["kv_start"], _ = _for_each("kv_start", options["kv_start"], batch, MAX_LENGTH, q)
    if k is None and v is None:
        if lengths is not None:
            raise ArgumentError("lengths counts the rows of k_new and v_new, which are not given")
        return Step(q, {}, 0, 0, {}, options, out)

    new, rows = _check_new(state, k, v, q, is_packed)
    if is_packed:
        most = min(validate.integer("max_query_len", options.get("max_query_len", rows), 0, 2**63), rows)
        return Step(q, new, rows, most, {"cu_seqlens_q": starts}, options, out)
    if lengths is None:
        return Step(q, new, rows, rows, {}, options, out)
    if q.shape[2] not in (0, rows):
        raise ArgumentError(f"q has {q.shape[2]} rows and k_new {rows}; lengths needs them equal")
    options["seq_lens"], counted_by = _for_each("lengths", lengths, batch, rows, q)
    return Step(q, new, rows, rows, {"seq_lens": counted_by}, options, out)


def _for_each(argument: str, given: Any, batch: int, most: int, q: View) -> tuple[Any, View]:
    """An integer for each request, as attention takes it, and its view. One on a GPU is not read."""
    view = view_of_values(argument, given, q)
    if view.device is None or view.shape != (batch,) or "int" not in view.dtype:
        values = per_request(argument, given, batch, 0, most)
        if not view.shape:
            return values, view_of_values(argument, values)
    return given, view


def _check_new(state: State, k: Any, v: Any, q: View, is_packed: bool) -> tuple[dict[str, View], int]:
    layout, heads = state.geometry.layout, state.geometry.heads
    keys, values = view_of("k", k, q), view_of("v", v, q)
    rows = q.shape[0] if is_packed else keys.shape[2] if len(keys.shape) == 4 else -1
    leading = (rows, heads) if is_packed else (len(state.requests), heads, rows)
    for name, view, residual in (("k", keys, layout.residual_k), ("v", values, layout.residual_v)):
        state.place.check(name, view)
        if view.shape != (*leading, residual.width):
            wanted = str([*leading, residual.width]).replace("-1", "n")
            raise ArgumentError(f"{name} has shape {view.shape}; this cache takes {wanted}")
        if view.dtype != residual.code_dtype:
            raise ArgumentTypeError(f"{name} has dtype {view.dtype}; this cache takes {residual.code_dtype}")
    return {"k_new": keys, "v_new": values}, rows
