"""Splits attention's arguments into a shape and values. Every call does this, so it does as little as it can."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.packed import Packed
from qgen.arrays.qtensor import packed_of
from qgen.arrays.shapes import bound
from qgen.arrays.view import View
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.cache_layout import CacheLayout
from qgen.ir.mods import describe_params, trace_mod
from qgen.ir.options import ARRAYS, OPTIONS, SCORES

_NUMBERS = (int, float, np.generic)
_OVER_KEYS = frozenset(field for field, (_, option) in ARRAYS.items() if option.axes is SCORES)


@dataclass(slots=True)
class AttentionArguments:
    """Two calls of one `shape` pass the same checks and take the same plan.

    They may differ in addresses, in strides, in what scalars and arrays hold, and in the number of keys.
    """

    shape: Hashable
    q: View
    k: Packed
    v: Packed
    arrays: dict[str, View]  # These and the scalars go by their fields of Args.
    scalars: dict[str, Any]
    settings: dict[str, Any]  # These go by the options' names.
    cache: CacheLayout | None = None  # With one, k and v have no arrays of their own.
    v_in_k: bool = False


def split_attention(
    q: Any, k: Any, v: Any, options: Mapping[str, Any], v_in_k: bool | None = None
) -> AttentionArguments:
    """`v_in_k` says whether to look for V in K. By default that is done if V is narrower.

    One array for both is more often a stand-in for two, as when kernels are warmed up or a call is prepared.
    """
    query = view_of("q", q)
    keys, values = packed_of("k", k, query), packed_of("v", v, query)
    if keys.codes.address != values.codes.address:
        return split_options(query, keys, values, options)
    is_sought = values.shape[3:] < keys.shape[3:] if v_in_k is None else v_in_k
    return split_options(query, keys, values, options, is_sought and keys.begins_with(values))


def split_options(
    query: View, keys: Packed, values: Packed, options: Mapping[str, Any], v_in_k: bool = False
) -> AttentionArguments:
    """Checks only what the shape leaves out, which is the scalars' values."""
    kv_len = keys.tokens
    scalars: dict[str, Any] = {"kv_len": kv_len, "k_tensor_scale": keys.factor, "v_tensor_scale": values.factor}
    arrays: dict[str, View] = {}
    if keys.head_scales is not None:
        arrays["k_head_scales"] = keys.head_scales
    if values.head_scales is not None:
        arrays["v_head_scales"] = values.head_scales
    settings: dict[str, Any] = {}
    for name, value in options.items():
        if (option := OPTIONS.get(name)) is None:
            raise ArgumentTypeError(f"there is no argument {name!r}; the nearest are {validate.nearest(name, OPTIONS)}")
        if value is option.default:
            continue
        if option.axes and not (option.check and isinstance(value, _NUMBERS)):
            view = view_of_values(name, value, query)
            if view.shape or view.device is not None or not option.check:
                arrays[option.field or name] = view
                continue
            value = view.numpy()[()]
        if option.check is None or (value := option.check(name, value)) is not None:
            (scalars if option.c_type else settings)[name] = value

    functions = None
    if "score_mod" in settings or "mask_mod" in settings or "params" in settings:
        functions = _trace(query, settings, arrays, scalars)
    # With pages, the table's shape settles the number of keys.
    is_paged = "page_table" in arrays
    shape = [
        query.shape, query.dtype, query.device, query.row_alignment(), keys.form, values.form, v_in_k,
        kv_len if is_paged else bound(kv_len), kv_len == values.tokens, functions or tuple(settings.items()),
        scalars.get("max_query_len"), "window" in scalars and bound(scalars["window"]), *scalars,
    ]  # fmt: skip
    if is_paged:
        kv_len = scalars["kv_len"] = kv_len * (arrays["page_table"].shape or (0,))[-1]
    for field, view in arrays.items():
        sizes: tuple[Any, ...] = view.shape
        if field in _OVER_KEYS and kv_len > 1 and sizes[-1:] == (kv_len,):
            sizes = (*sizes[:-1], "keys")
        shape += field, sizes, view.dtype, view.device, view.is_aligned()
    return AttentionArguments(tuple(shape), query, keys, values, arrays, scalars, settings, None, v_in_k)


def _trace(q: View, settings: dict[str, Any], arrays: dict[str, View], scalars: dict[str, Any]) -> Hashable:
    """Adds the params to the arrays and scalars. Returns the settings, with the functions' traces in their place.

    The functions are traced at every call, since what they close over may have changed.
    """
    given: Any = settings.get("params")
    if isinstance(given, list) and not given:
        given = {}
    params = settings["params"] = describe_params(given)
    for slot, param in enumerate(params):
        argument = f"params[{param.name!r}]"
        view = view_of_values(argument, given[param.name], q)
        if param.ndim:
            arrays[f"param{slot}"] = view
        elif view.device is None:
            scalars[f"param{slot}"] = view.numpy().astype("float32" if param.dtype == "float32" else "int64").item()
        else:
            raise ArgumentError(f"{argument} is a scalar on a GPU; pass a number, or shape [1] and index it with 0")
    traces = {role: trace_mod(role, settings[role], params) for role in ("score_mod", "mask_mod") if role in settings}
    return tuple((settings | traces).items())
