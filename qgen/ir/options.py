"""Attention's options, a row each. Their checks, their fields of Args and their spec flags follow from the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.dtypes import FLOATS, INTEGERS, float_dtype

MAX_LENGTH = 2**30  # Kernels count tokens, and query rows, in 32 bits.
MAX_POSITION = 2**60
WEIGHT_FORMS = (None, "last", "all", "sum")


class Contents(NamedTuple):
    """What an array may hold."""

    description: str
    native: tuple[str, ...]  # Kernels read these dtypes as they lie.
    converted: tuple[str, ...] = ()  # These are first converted to the first native one.


INDICES = Contents("an integer", ("int64", "int32"), INTEGERS)
NUMBERS = Contents("a number", ("float32", *FLOATS, "float64"), INTEGERS)
KEPT = Contents("bool (true keeps a key; pass an additive mask as bias)", ("bool",))
ADDED = Contents("a float (pass a bool array as mask)", (*FLOATS, "float64"))
SCORES = ("batch", "heads", "queries", "keys")
LISTS = ("batch", "kv_heads", "query blocks", "entries")


class BlockLists(NamedTuple):
    """The sizes of `key_blocks`, by their fields of Args."""

    block_queries: int  # This is at most the longest request's queries, and just that if they all share one list.
    block_keys: int
    listed_blocks: int


@dataclass(frozen=True, slots=True)
class Option:
    """A setting, a scalar, an array, or either of the last two.

    check     turns a setting or a scalar into what kernels take, or into None if it amounts to leaving the option out
    c_type    a scalar's type in Args. A setting has none: its value picks the kernel
    axes      an array's. An array over SCORES or LISTS broadcasts to them
    field     an array's name in Args, where the scalar has the option's own
    flag      the field of AttentionSpec that a setting fills, or that says whether a scalar or an array is present
    """

    default: Any = None
    check: Callable[[str, Any], Any] | None = None
    c_type: str = ""
    axes: tuple[str, ...] = ()
    contents: Contents = INDICES
    field: str = ""
    flag: str = ""


def _window(name: str, value: Any) -> int:
    return min(validate.integer(name, value, 1, 2**64), 4 * MAX_POSITION)


def _softcap(name: str, value: Any) -> float | None:
    cap = validate.real(name, value)
    if cap < 0 or 0 < cap < 2.0**-100:
        raise ArgumentError(f"{name} is {cap}; it must be positive (at least 2**-100), or None or 0 for no cap")
    return cap or None


def _position(name: str, value: Any) -> int:
    return validate.integer(name, value, -MAX_POSITION, MAX_POSITION)


def _count(name: str, value: Any) -> int:
    return validate.integer(name, value, 0, 2**63)


def _block_size(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a pair, (queries, keys)")
    queries, keys = (validate.integer(f"{name}[{at}]", size, 1, MAX_LENGTH) for at, size in enumerate(value))
    return queries, keys


def _weight_form(name: str, value: Any) -> Any:
    validate.one_of(name, value, WEIGHT_FORMS)
    return value


OPTIONS = {
    "scale": Option(check=validate.real, c_type="float"),
    "causal": Option(False, validate.flag, flag="causal"),
    "window": Option(check=_window, c_type="int64", flag="window"),
    "softcap": Option(check=_softcap, c_type="float", flag="softcap"),
    "seq_lens": Option(axes=("batch",)),
    "kv_start": Option(axes=("batch",)),
    "q_offset": Option(check=_position, c_type="int64", axes=("batch",), field="q_offsets"),
    "kv_offset": Option(0, _position, c_type="int64", axes=("batch",), field="kv_offsets"),
    "mask": Option(axes=SCORES, contents=KEPT, flag="mask"),
    "bias": Option(axes=SCORES, contents=ADDED, flag="bias"),
    "alibi_slopes": Option(axes=("heads",), contents=NUMBERS, flag="alibi"),
    "sinks": Option(axes=("heads",), contents=NUMBERS),
    "score_mod": Option(flag="score_mod"),
    "mask_mod": Option(flag="mask_mod"),
    "params": Option(flag="params"),
    "key_blocks": Option(axes=LISTS, flag="key_blocks"),
    "block_size": Option(check=_block_size),
    "page_table": Option(axes=("batch", "max_pages"), flag="paged"),
    "cu_seqlens_q": Option(axes=("batch + 1",)),
    "max_query_len": Option(check=_count, c_type="int"),
    "return_lse": Option(False, validate.flag),
    "return_weights": Option(check=_weight_form),
    "batch_invariant": Option(False, validate.flag, flag="batch_invariant"),
    "out_dtype": Option(check=float_dtype, flag="out_dtype"),
}
# The bools of AttentionSpec that options fill.
FLAGS = tuple(row.flag for row in OPTIONS.values() if row.flag and (row.c_type or row.axes or row.default is False))
# The options that can be arrays, by their fields of Args.
ARRAYS = {option.field or name: (name, option) for name, option in OPTIONS.items() if option.axes}
