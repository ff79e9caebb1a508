"""The kernel that joins results over disjoint keys."""

from functools import cache

from qgen.codegen.plan import Launch, Module, Plan
from qgen.codegen.render import render
from qgen.codegen.signature import Signature, array, scalar
from qgen.ir.target import Target

PARTS = 8  # One launch merges at most this many.
_CUDA_WARPS = 4

_SIGNATURE = Signature(
    (
        array("out", 1, "Every array is dense.", written=True),
        array("lse", 1, written=True),
        *(array(f"{name}{part}", 1, optional=True) for part in range(PARTS) for name in ("out", "lse")),
        scalar("rows", "int64"),
        scalar("width", "int64"),
        scalar("parts", "int"),
    )
)


@cache
def _module(dtype: str, target: Target) -> Module:
    template = "cuda/merge.cu" if target.is_cuda else "cpu/merge.cpp"
    source = render(template, target=target, signature=_SIGNATURE, dtype=dtype, parts=PARTS, warps=_CUDA_WARPS)
    return Module("merge", source, _SIGNATURE)


def plan_merge(dtype: str, target: Target, rows: int) -> Plan:
    return Plan((Launch(_module(dtype, target), "merge", (-(-rows // _CUDA_WARPS), 1, 1), 32 * _CUDA_WARPS),))
