"""A spec as generators see it: with its formats resolved, and its parameter list."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from qgen.codegen import printer
from qgen.codegen.bounds import print_bounds
from qgen.codegen.lanes import print_vectors
from qgen.codegen.plan import Module
from qgen.codegen.render import render
from qgen.codegen.signature import Field, Signature, array, scalar
from qgen.errors import ArgumentError
from qgen.formats.catalogue import row_layout
from qgen.ir.cache_layout import CacheLayout
from qgen.ir.dtypes import NUMPY
from qgen.ir.layout import RowLayout
from qgen.ir.options import ARRAYS, OPTIONS, BlockLists
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import Target
from qgen.ir.trace import traced_dtype

_OPTION_FIELDS = (
    *(array(field, len(option.axes), ", ".join(option.axes), optional=True) for field, (_, option) in ARRAYS.items()),
    *(scalar(name, option.c_type, optional=True) for name, option in OPTIONS.items() if option.c_type),
)
_FIELDS = (
    array("q", 3, "request, head, query; with cu_seqlens_q the first stride is 0, and so for out and lse"),
    array("out", 3, written=True),
    array("lse", 3, written=True, optional=True),
    array("weights", 3, "request, head, query", written=True, optional=True),
    array("workspace", 1, written=True, optional=True),
    array("k_codes", 3, "request or page, KV head, token", optional=True),
    array("k_scales", 3, "request or page, KV head, token / TOKEN_BLOCK", optional=True),
    array("k_biases", 3, "request or page, KV head, token / TOKEN_UNIT", optional=True),
    array("v_codes", 3, optional=True),
    array("v_scales", 3, optional=True),
    array("v_biases", 3, optional=True),
    array("k_head_scales", 1, "float32, in place of k_tensor_scale", optional=True),
    array("v_head_scales", 1, optional=True),
    *_OPTION_FIELDS,
    scalar("has_q_offset", "int", "Without one, the queries are the newest tokens."),
    scalar("batch", "int"),
    scalar("kv_heads", "int"),
    scalar("q_len", "int", "With cu_seqlens_q, this counts the rows of q."),
    scalar("kv_len", "int"),
    scalar("pages", "int", optional=True),
    scalar("page_size", "int", optional=True),
    scalar("block_queries", "int", "This many queries share each list of key_blocks.", optional=True),
    scalar("block_keys", "int", optional=True),
    scalar("listed_blocks", "int", "Each list has this many entries.", optional=True),
    scalar("k_tensor_scale", "float"),
    scalar("v_tensor_scale", "float"),
)
_CACHE_FIELDS = (
    array("cache", 1, "a CacheHeader, in place of the arrays of k and v", written=True),
    array("k_new", 3, "request, KV head, token, as q is", optional=True),
    array("v_new", 3, optional=True),
    scalar("new_len", "int", "This counts the rows of k_new, of which seq_lens or cu_seqlens_q says which are real."),
    scalar("keep_first", "int"),
    scalar("keep_recent", "int"),
)
# With these, a planner gives the short and the long requests of one batch to different kernels.
SERVED_QUERIES = (
    scalar("min_queries", "int", "A launch serves only the requests that have at least this many queries."),
    scalar("max_queries", "int", "It serves none that has more than this many."),
)


@dataclass(frozen=True, eq=False)
class Variant:
    """Made once for each spec by `variant_of`, so that it hashes by identity and is a cheap cache key."""

    spec: AttentionSpec
    k: RowLayout
    v: RowLayout
    cache: CacheLayout | None = None  # With one, the keys lie in a KVCache, and k and v are those of its pages.

    @property
    def bytes_per_token(self) -> float:
        """Of K and V together."""
        return self.k.bytes_per_token + (0 if self.spec.v_in_k else self.v.bytes_per_token)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The call's part of Args."""
        fields = [*_FIELDS, *(_CACHE_FIELDS if self.cache else ())]
        # Params go by position: their names are the user's text.
        for slot, param in enumerate(self.spec.params):
            if param.ndim == 0:
                fields.append(scalar(f"param{slot}", "float" if param.dtype == "float32" else "int64"))
            else:
                fields.append(array(f"param{slot}", param.ndim))
                fields += [scalar(f"param{slot}_size{axis}", "int64") for axis in range(param.ndim)]
        return tuple(fields)

    def module(self, name: str, template: str, target: Target, *extra: Field, **context: Any) -> Module:
        """Renders an attention template. `extra` are the fields of Args that its planner fills."""
        spec, signature = self.spec, Signature(self.fields, extra)
        programs = {"score_mod": spec.score_program, "mask_mod": spec.mask_program}
        if not target.is_cuda:
            context["vector_mods"] = {role: each and print_vectors(each, spec.gqa) for role, each in programs.items()}
        source = render(
            template,
            spec=spec,
            k=self.k,
            v=self.v,
            cache=self.cache,
            target=target,
            signature=signature,
            mods={
                role: program and printer.print_program(program, printer.SCALAR) for role, program in programs.items()
            },
            mask_bounds=spec.mask_program and print_bounds(spec.mask_program, spec.gqa),
            param_types=[printer.c_type(traced_dtype(NUMPY[param.dtype])) for param in spec.params],
            **context,
        )
        return Module(name, source, signature, has_wgmma=target.has_wgmma)


@lru_cache(maxsize=1024)
def variant_of(spec: AttentionSpec) -> Variant:
    """Specs that differ only in how they are written, such as a format or its name, give the same Variant."""
    k, v = (
        row_layout(spec.k_format, spec.head_dim, spec.k_dtype),
        row_layout(spec.v_format, spec.v_head_dim, spec.v_dtype),
    )
    if spec.v_in_k and not k.begins_with(v):
        raise ArgumentError(
            f"v_in_k needs K and V in one format that does not rotate, from one dtype; K is {k.format.name} from "
            f"{spec.k_dtype} and V is {v.format.name} from {spec.v_dtype}"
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


@lru_cache(maxsize=1024)
def over_cache(variant: Variant, cache: CacheLayout) -> Variant:
    return replace(variant, cache=cache)


@dataclass(slots=True)
class Problem:
    """The run-time facts that a plan may depend on. Only a small, fixed set of sources may come of them.

    `kv_len` and `window` are upper bounds, so that one plan serves a cache while it grows. Args has the true values.
    """

    batch: int
    kv_heads: int
    q_len: int  # With `ragged`, this counts the queries of all requests.
    kv_len: int
    processors: int  # These are SMs, or CPU threads.
    ragged: bool = False
    page_size: int = 0
    window: int = 0
    weights: str | None = None
    # On CUDA, this is the power of two (at most 16) that divides every row's address, for q, out and each part of k
    # and v. An array that is not named lies as an allocator would leave it.
    alignment: Mapping[str, int] = field(default_factory=dict)
    max_query_len: int | None = None  # With `ragged`, the caller may promise that no request has more queries.
    new_len: int = 0  # A KVCache appends this many rows of k_new and v_new, which `alignment` also names.
    padded: bool = False  # With a KVCache, seq_lens may say that only some of a request's rows of q are real.
    lists: BlockLists | None = None
    mask_has_heads: bool = False  # `mask` is not broadcast over heads.

    @property
    def most_queries(self) -> int:
        """The most that one request can have."""
        return self.q_len if self.max_query_len is None else min(self.q_len, self.max_query_len)

    def list_queries(self, queries: int) -> int:
        """Of a request's `queries`, the most that can share a tile: with key_blocks, those that share a list."""
        return min(queries, self.lists.block_queries) if self.lists else queries
