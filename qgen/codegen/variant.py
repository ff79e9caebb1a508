"""A spec as generators see it: with its formats resolved, and its parameter list."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from qgen.codegen import printer
from qgen.codegen.plan import Module
from qgen.codegen.render import render
from qgen.codegen.signature import Field, Signature, array, scalar
from qgen.formats.catalogue import row_layout
from qgen.ir.dtypes import NUMPY
from qgen.ir.layout import RowLayout
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import Target
from qgen.ir.trace import traced_dtype

_FIELDS = (
    array("q", 3, "[request, head, query]; with cu_seqlens_q the first stride is 0, and so for out and lse"),
    array("out", 3, written=True),
    array("lse", 3, "may be absent", written=True),
    array("weights", 3, "[request, head, query] of dense rows; absent unless asked for", written=True),
    array("k_codes", 3, "[request or page, KV head, token]"),
    array("k_scales", 3, "[request or page, KV head, token / TOKEN_BLOCK]"),
    array("k_biases", 3),
    array("v_codes", 3),
    array("v_scales", 3),
    array("v_biases", 3),
    array("page_table", 2, "this and all arrays below may be absent, and are read by their type code"),
    array("seq_lens", 1),
    array("kv_start", 1),
    array("cu_seqlens_q", 1),
    array("q_offsets", 1, "where present, replaces q_offset"),
    array("kv_offsets", 1, "where present, replaces kv_offset"),
    array("sinks", 1),
    array("alibi_slopes", 1),
    array("mask", 4, "[request, head, query, key]"),
    array("bias", 4),
    array("workspace", 1, written=True),
    scalar("q_offset", "int64"),
    scalar("kv_offset", "int64"),
    scalar("window", "int64"),
    scalar("has_q_offset", "int", "if not, the queries are the newest tokens"),
    scalar("batch", "int"),
    scalar("kv_heads", "int"),
    scalar("q_len", "int", "with cu_seqlens_q, of all requests together"),
    scalar("max_query_len", "int", "a request with more queries is invalid"),
    scalar("kv_len", "int"),
    scalar("pages", "int"),
    scalar("page_size", "int"),
    scalar("scale", "float"),
    scalar("softcap", "float"),
    scalar("k_tensor_scale", "float"),
    scalar("v_tensor_scale", "float"),
)
# For planners that give the short and the long requests of one batch to different kernels.
SERVED_QUERIES = (
    scalar("min_queries", "int", "a launch serves the requests that have from this many queries"),
    scalar("max_queries", "int", "up to this many"),
)


@dataclass(frozen=True, eq=False)
class Variant:
    """Made once for each spec by `variant_of`, so that it hashes by identity and is a cheap cache key."""

    spec: AttentionSpec
    k: RowLayout
    v: RowLayout

    @cached_property
    def _param_fields(self) -> list[Field]:
        # Params go by position: their names are the user's text.
        fields = []
        for slot, param in enumerate(self.spec.params):
            if param.ndim == 0:
                fields.append(scalar(f"param{slot}", "float" if param.dtype == "float32" else "int64"))
            else:
                fields.append(array(f"param{slot}", param.ndim))
                fields += [scalar(f"param{slot}_size{axis}", "int64") for axis in range(param.ndim)]
        return fields

    def module(self, name: str, template: str, target: Target, *extra: Field, **context: Any) -> Module:
        """Renders an attention template. `extra` are the fields of Args that its planner fills."""
        spec, signature = self.spec, Signature(*_FIELDS, *self._param_fields, *extra)
        programs = {"score_mod": spec.score_program, "mask_mod": spec.mask_program}
        source = render(
            template,
            spec=spec,
            k=self.k,
            v=self.v,
            target=target,
            signature=signature,
            mods={
                role: program and printer.print_program(program, printer.SCALAR) for role, program in programs.items()
            },
            param_types=[printer.c_type(traced_dtype(NUMPY[param.dtype])) for param in spec.params],
            **context,
        )
        return Module(name, source, signature)


@lru_cache(maxsize=1024)
def variant_of(spec: AttentionSpec) -> Variant:
    """Specs that differ only in how they are written, such as a format or its name, give the same Variant."""
    k, v = (
        row_layout(spec.k_format, spec.head_dim, spec.k_dtype),
        row_layout(spec.v_format, spec.v_head_dim, spec.v_dtype),
    )
    canonical = {
        "k_format": k.format,
        "v_format": v.format,
        "k_dtype": spec.k_dtype if k.format.scale == "input" else spec.dtype,
        "v_dtype": spec.v_dtype if v.format.scale == "input" else spec.dtype,
    }
    if all(getattr(spec, name) == value for name, value in canonical.items()):
        return Variant(spec, k, v)
    return variant_of(replace(spec, **canonical))


@dataclass(slots=True)
class Problem:
    """The run-time facts that a plan may depend on. Only a small, fixed set of sources may come of them.

    `kv_len` and `window` are upper bounds, so that one plan serves a cache while it grows. Args has the true values.
    """

    batch: int
    kv_heads: int
    q_len: int  # with `ragged`, of all requests together
    kv_len: int
    processors: int  # SMs, or CPU threads
    ragged: bool = False
    page_size: int = 0
    window: int = 0
    weights: str | None = None
    # On CUDA, the power of two (at most 16) that divides every row's address, for q, out and each part of k and v.
    # An array that is not named lies as an allocator would leave it.
    alignment: Mapping[str, int] = field(default_factory=dict)
    max_query_len: int | None = None  # With `ragged`, the caller may promise that no request has more queries.

    @property
    def most_queries(self) -> int:
        """In one request."""
        return self.q_len if self.max_query_len is None else min(self.q_len, self.max_query_len)
