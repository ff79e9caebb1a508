"""The members of a standalone function's C struct, and the fields of Args that they fill."""

import math
from typing import NamedTuple

from qgen.codegen.variant import Variant
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.options import INDICES, OPTIONS, Option

_C_TYPES = {"int": "int64_t", "int64": "int64_t", "int32": "int32_t", "float": "float", "float32": "float"}
_NOTES = {
    "scale": "Required, and not 0. The usual one is 1 / sqrt(head size).",
    "window": "Required: a query sees no key that is this far before it, or farther.",
    "softcap": "Required: a score becomes softcap * tanh(score / softcap).",
    "seq_lens": "Each request's keys end here.",
    "kv_start": "Each request's keys begin here.",
    "q_offset": "The position of query 0, if has_q_offset is set.",
    "q_offsets": "It takes the place of q_offset.",
    "kv_offset": "The position of key 0.",
    "kv_offsets": "It takes the place of kv_offset.",
    "alibi_slopes": "A score loses this much for each position between query and key.",
    "sinks": "A logit that joins each row's denominator.",
    "page_table": "Each request's pages, in order.",
    "cu_seqlens_q": "It packs the requests' queries into q_len rows, from 0 on.",
    "max_query_len": "No request has more queries; 0 stands for q_len.",
}


class Rows(NamedTuple):
    """An array with three strided axes, and dense rows of `width` elements."""

    field: str
    dtype: str
    width: int
    tokens: int = 0  # For a part of K or V, this many share a row.
    source: str = ""  # This member fills the field.

    @property
    def bytes(self) -> int:
        return self.width * ITEMSIZE[self.dtype]

    @property
    def alignment(self) -> int:
        """A GPU kernel is planned for rows that lie as in a dense array."""
        return math.gcd(16, self.bytes)


class Member(NamedTuple):
    """An option's scalar, or with `axes` its dense array."""

    field: str
    dtype: str
    axes: tuple[str, ...] = ()
    is_required: bool = False

    @property
    def c_type(self) -> str:
        return f"const {_C_TYPES[self.dtype]}*" if self.axes else _C_TYPES[self.dtype]

    @property
    def note(self) -> str:
        shape = f"[{', '.join(self.axes)}]{'' if self.is_required else ' or NULL'}. " if self.axes else ""
        return shape + _NOTES[self.field]


def rows_of(variant: Variant) -> list[Rows]:
    """With v_in_k, V's fields are K's arrays again."""
    spec = variant.spec
    rows = [
        Rows("q", spec.dtype, spec.head_dim, source="q"),
        Rows("out", spec.out_dtype, spec.v_head_dim, source="out"),
        Rows("lse", "float32", 1, source="lse"),
    ]
    for name, source in (("k", "k"), ("v", "k" if spec.v_in_k else "v")):
        layout = variant.k if source == "k" else variant.v
        for part, (shape, dtype) in layout.parts(()).items():
            rows.append(Rows(f"{name}_{part}", dtype, shape[-1], layout.part_tokens(part), f"{source}_{part}"))
    return rows


def options_of(variant: Variant, packs_queries: bool) -> list[Member]:
    """Those that the variant's kernel reads. A member that would be ignored is left out, so setting it is an error."""
    members = []
    for name, option in OPTIONS.items():
        is_absent = name in ("cu_seqlens_q", "max_query_len") and not packs_queries
        if is_absent or not (option.c_type or option.axes) or (option.flag and not getattr(variant.spec, option.flag)):
            continue
        if option.c_type:
            members.append(Member(name, option.c_type))
        if option.axes:
            is_required = bool(option.flag) or (name == "seq_lens" and variant.spec.paged)
            members.append(Member(option.field or name, _element(option), option.axes, is_required))
    return members


def _element(option: Option) -> str:
    """Positions need 64 bits, as their scalars do."""
    return option.c_type or ("int32" if option.contents is INDICES else "float32")
