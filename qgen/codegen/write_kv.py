"""The kernel that quantizes tokens' K and V into slots of the caller's pools."""

from collections.abc import Sequence
from functools import lru_cache

from qgen.codegen.conversion import CUDA_THREADS, Conversion, conversion_of
from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.render import render
from qgen.codegen.signature import Field, Signature, array, scalar
from qgen.ir.layout import RowLayout
from qgen.ir.target import Target


def _fields_of(name: str) -> tuple[Field, ...]:
    return (
        array(name, 2, "token, head"),
        array(f"{name}_codes", 3, "page, head, slot", written=True),
        array(f"{name}_scales", 3, written=True, optional=True),
        array(f"{name}_biases", 3, written=True, optional=True),
        array(f"{name}_head_scales", 1, "float32, in place of the tensor's scale", optional=True),
        scalar(f"{name}_tensor_scale", "float"),
    )


_SIGNATURE = Signature(
    (
        *_fields_of("k"),
        *_fields_of("v"),
        array("slots", 1),
        scalar("page_size", "int64"),
        scalar("pool_slots", "int64", "This counts the slots of all pages."),
    ),
    (
        *(scalar(name, "int64") for name in ("tokens", "heads", "k_width", "v_width")),
        scalar("k_blocks", "int", "On CUDA these blocks serve K, and the others V.", optional=True),
    ),
)


@lru_cache(maxsize=1024)
def _module(k: Conversion, v: Conversion, target: Target) -> Module:
    template = "cuda/write_kv.cu" if target.is_cuda else "cpu/write_kv.cpp"
    source = render(
        template, target=target, signature=_SIGNATURE, k=k, v=v, conversions=[k, v], block_threads=CUDA_THREADS
    )
    return Module("write_kv", source, _SIGNATURE, exact=True)


def plan_write_kv(layouts: Sequence[RowLayout], dtypes: Sequence[str], target: Target, tokens: int, heads: int) -> Plan:
    """`layouts` are the pools', and `dtypes` those of the values: K's, then V's."""
    k, v = (conversion_of(*each, target, encodes=True) for each in zip(layouts, dtypes, strict=True))
    module, (k_width, v_width) = _module(k, v, target), (layout.width for layout in layouts)
    scalars = {"tokens": tokens, "heads": heads, "k_width": k_width, "v_width": v_width}
    if not target.is_cuda:
        return Plan((Launch(module, module.name, scalars=scalars),))
    scalars["k_blocks"] = k.cuda_blocks(tokens * heads, k_width)
    grid = scalars["k_blocks"] + v.cuda_blocks(tokens * heads, v_width), 1, 1
    return Plan((Launch(module, module.name, grid, CUDA_THREADS, scalars=scalars),))
