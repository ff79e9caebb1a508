"""Attention over a cache whose tokens lie in several places: one call for each, and a merge."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qgen.arrays.attention_shape import check_broadcast
from qgen.arrays.libraries import view_of_values
from qgen.arrays.outputs import check_out
from qgen.arrays.view import View
from qgen.ir import validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.options import MAX_POSITION, WEIGHT_FORMS
from qgen.kvcache.parts import Part
from qgen.kvcache.place import Place, per_request, raw
from qgen.ops.attention import attention
from qgen.ops.merge import merge


def attend(
    q: View,
    parts: list[Part],
    ends: list[int],
    real_rows: list[int] | None,
    v_head_dim: int,
    place: Place,
    options: dict[str, Any],
) -> Any:
    """What `qgen.attention` returns for requests of `ends` tokens, of whose queries only `real_rows` exist."""
    batch, queries = len(ends), q.shape[2]
    kv_offsets = per_request("kv_offset", options.pop("kv_offset", 0), batch, -MAX_POSITION // 2, MAX_POSITION // 2)
    if "q_offset" not in options:
        newest = zip(kv_offsets, ends, real_rows or [queries] * batch, strict=True)
        options["q_offset"] = np.array([offset + end - count for offset, end, count in newest], np.int64)
    form, wants_lse = options.get("return_weights"), validate.flag("return_lse", options.get("return_lse", False))
    validate.one_of("return_weights", form, WEIGHT_FORMS)
    if form == "sum" or (form and (real_rows or not queries)):
        options["return_weights"] = "all"
    into = options.pop("out", None)
    if into is not None:
        dtype = float_dtype("out_dtype", options.get("out_dtype", q.dtype))
        into = check_out(into, (*q.shape[:3], v_head_dim), dtype, q)
    out, lse, weights = _by_parts(place.adopt(q), parts, max(ends, default=0), kv_offsets, place, options)

    for b, count in enumerate(real_rows or ()):
        raw(out)[b, :, count:], lse[b, :, count:] = 0, -np.inf
        if form:
            weights[b, :, count:] = 0
        if form == "last":
            weights[b, :, : max(count - 1, 0)] = 0
    extras = [lse] * wants_lse + ([weights if form == "all" else weights.sum(axis=2)] if form else [])
    result = place.hand_over(out, q, into)
    return (result, *(place.hand_over(extra, q) for extra in extras)) if extras else result


def _by_parts(
    q: Any, parts: list[Part], keys: int, kv_offsets: Sequence[int], place: Place, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """The output, the LSE, and each query's weights over `keys` positions if `options` ask for any."""
    form, out_dtype = options.pop("return_weights", None), options.pop("out_dtype", None) or q.dtype
    dense = {name: _dense(name, options.pop(name), q, keys, place) for name in ("mask", "bias") if name in options}
    options |= {"return_lse": True, "return_weights": form, "backend": place.backend}
    results = []
    for part in parts:
        by_slot = {name: part.by_slot(array, place) for name, array in dense.items()}
        k, v = part.kv
        results.append(attention(q, k, v, out_dtype="float32", **part.locate(kv_offsets), **by_slot, **options))
        options.pop("sinks", None)
    outs, lses, *its_weights = zip(*results, strict=True)
    out, lse = merge(outs, lses, out_dtype=out_dtype, backend=place.backend)
    if not form:
        return out, lse, None

    xp, queries = place.module, slice(None) if form == "all" else slice(-1, None)
    weights = xp.zeros((*lse[:, :, queries].shape, keys), np.float32)
    for part, part_lse, by_slot in zip(parts, lses, its_weights[0], strict=True):
        share = xp.exp(part_lse - xp.where(lse == -np.inf, np.float32(0), lse))[:, :, queries, None]
        by_slot = by_slot if form == "all" else by_slot[:, :, None]
        for b, (begin, end, shift) in enumerate(part.runs):
            if begin < end:
                weights[b, :, :, begin:end] = by_slot[b, :, :, begin + shift : end + shift] * share[b]
    return out, lse, weights


def _dense(argument: str, given: Any, q: Any, keys: int, place: Place) -> Any:
    view, full = view_of_values(argument, given), (*q.shape[:3], keys)
    check_broadcast(argument, view.shape, full)
    shape = (1,) * (4 - len(view.shape)) + view.shape
    return place.adopt(view if view.device is None else place.check(argument, view)).reshape(shape)
