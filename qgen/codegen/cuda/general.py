"""The float32 kernel on CUDA cores, which takes whatever the tensor-core kernels cannot."""

from functools import lru_cache

from qgen.codegen.cuda import pieces, splits
from qgen.codegen.cuda.splits import WARP_SIZE, ceil_div
from qgen.codegen.plan import Module, Plan
from qgen.codegen.signature import Field
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

_FEW_ROWS = 16
_MOST_ACCUMULATORS = 64  # in a thread's registers
_RESIDENT_WARPS = 16  # nothing else hides the latency of this kernel's loads


def _chunk(variant: Variant) -> int:
    return 32 if max(variant.k.width, variant.v.width) <= 32 else 64


def shared_bytes(variant: Variant, schedule: Schedule) -> int:
    chunk = _chunk(variant)
    q_width = ceil_div(variant.k.width, chunk) * chunk
    return 4 * (schedule.rows * (q_width + schedule.keys) + schedule.keys * (chunk + 4))


def schedules(variant: Variant, problem: Problem, target: Target) -> tuple[Schedule, ...]:
    rows = problem.q_len * variant.spec.gqa
    return _schedules(variant, target, 4 if rows <= 4 else _FEW_ROWS if rows <= _FEW_ROWS else 64)


@lru_cache(maxsize=1024)
def _schedules(variant: Variant, target: Target, most_rows: int) -> tuple[Schedule, ...]:
    lane_channels = ceil_div(variant.v.width, _chunk(variant)) * _chunk(variant) // WARP_SIZE
    candidates = (
        Schedule(kernel="general", rows=rows, keys=keys, warps=warps)
        for rows in (64, 32, 16, 8, 4)
        for warps in ((8, 4) if rows > _FEW_ROWS else (4, 8))
        for keys in (64, 32, 128)
        if warps <= rows <= min(8 * warps, most_rows) and rows // warps * lane_channels <= _MOST_ACCUMULATORS
    )
    return tuple(s for s in candidates if shared_bytes(variant, s) <= target.shared_bytes_per_block)


@lru_cache(maxsize=1024)
def scores_module(
    name: str, variant: Variant, target: Target, schedule: Schedule, aligned: bool, *extra: Field
) -> Module:
    """A kernel built on cuda/scores.h."""
    return variant.module(
        name, f"cuda/{name}.cu", target, *splits.FIELDS, *extra, schedule=schedule, chunk=_chunk(variant),
        shared_bytes=shared_bytes(variant, schedule), **pieces.context(variant, aligned),
    )  # fmt: skip


def resident_blocks(variant: Variant, target: Target, schedule: Schedule) -> int:
    return min(_RESIDENT_WARPS // schedule.warps, target.resident_blocks(shared_bytes(variant, schedule)))


def plan(variant: Variant, problem: Problem, target: Target, schedule: Schedule) -> Plan:
    module = scores_module("general", variant, target, schedule, pieces.is_aligned(variant, problem))
    return splits.split_plan(
        variant, problem, schedule, module, "general", shared_bytes(variant, schedule),
        resident=resident_blocks(variant, target, schedule), least_keys=128,
    )  # fmt: skip
