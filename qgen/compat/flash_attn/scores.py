"""flash-attn's masks, biases and results in terms of `qgen.attention`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qgen.arrays.attention_arguments import split_attention
from qgen.arrays.attention_shape import attention_shape
from qgen.arrays.libraries import view_of_values
from qgen.compat.flash_attn.tensors import Arrays
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.options import MAX_LENGTH
from qgen.ops.attention import bind_attention
from qgen.runtime.select import select_backend


def window_of(window_size: Any, causal: Any) -> tuple[int, int]:
    """How many keys a query sees to the left and to the right of its own. A negative side has no limit."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ArgumentTypeError(f"window_size is {window_size!r}; it must be a pair, (left, right)")
    left, right = (validate.integer(f"window_size[{at}]", side, -(2**63), 2**63) for at, side in enumerate(window_size))
    return min(left, MAX_LENGTH), 0 if validate.flag("causal", causal) else min(right, MAX_LENGTH)


def _alibi(score: Any, b: Any, h: Any, q_pos: Any, kv_pos: Any, slopes: Any, shift: Any) -> Any:
    return score - slopes[b, h] * np.abs(q_pos - shift - kv_pos)  # An index is clamped, so one row can serve all.


def score_options(
    arrays: Arrays,
    batch: int,
    first_query: Callable[[], Any],
    window: tuple[int, int],
    softmax_scale: Any,
    softcap: Any,
    alibi_slopes: Any,
) -> dict[str, Any]:
    """`first_query` gives the position of each request's first query, which most calls leave to the kernel."""
    (left, right), heads = window, arrays.like.shape[-2]
    options: dict[str, Any] = {"causal": right >= 0, "softcap": max(validate.real("softcap", softcap), 0.0)}
    if softmax_scale is not None:
        options["scale"] = validate.real("softmax_scale", softmax_scale)
    # A right side is the causal mask of queries that stand that much later.
    if shift := max(right, 0):
        options["q_offset"] = first_query() + shift
    if left >= 0:
        options["window"] = left + shift + 1
    if alibi_slopes is None:
        return options
    slopes = view_of_values("alibi_slopes", alibi_slopes, arrays.like)
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ArgumentError(f"alibi_slopes has shape {slopes.shape}; it must be [{heads}] or [{batch}, {heads}]")
    if slopes.shape == (heads,) and not shift:
        options["alibi_slopes"] = slopes.array
    elif batch:
        rows = slopes.array[None] if slopes.shape == (heads,) else slopes.array
        options |= {"score_mod": _alibi, "params": {"slopes": rows, "shift": shift}}
    return options


def attend(
    arrays: Arrays,
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    return_lse: bool,
    backend: str | None,
    append: Callable[[], None] | None = None,
) -> tuple[Any, Any]:
    """The output in q's layout, and the LSE or None. `append` runs once the call is checked and compiled."""
    like = arrays.like
    out = result = like.empty((*like.shape[:-1], v.shape[-1]), like.dtype).array
    if len(like.shape) == 4:
        q, result = (like.library.permute(array, (0, 2, 1, 3)) for array in (q, out))
    arguments = split_attention(q, k, v, options | {"return_lse": return_lse})
    shape = attention_shape(arguments.shape, arguments)
    executable, results = bind_attention(arguments, shape, select_backend(backend, arguments.q), result)
    if append:
        append()
    executable.run()
    if not return_lse:
        return out, None
    lse = arrays.xp.where(results[1] == -np.inf, np.inf, results[1])  # flash-attn marks an empty row with +inf.
    return out, lse if len(like.shape) == 4 else lse.T.reshape(-1).reshape(lse.shape[::-1])
