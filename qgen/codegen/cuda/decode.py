"""The tensor-core kernel for a few rows over many keys."""

from functools import lru_cache

from qgen.codegen.cuda import limits
from qgen.codegen.cuda.scheduler import FIELDS, Kernel, Scheduler
from qgen.codegen.cuda.staging import Staging, VectorBytes, stage, vector_bytes
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

MAX_ROWS = 32  # beyond which the prefill kernel does better
_MAX_HELD_REGISTERS = 150  # for q and the output
_WARP_BYTES = 5000  # in a warp's tile of keys: enough to hide the loop's own instructions
_IN_FLIGHT_BYTES = 32 << 10  # on an SM, to cover the memory's latency


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    if rows > MAX_ROWS:
        return ()
    return _schedules(variant, target, rows > 8, vector_bytes(variant, problem))


@lru_cache(maxsize=1024)
def _schedules(variant: Variant, target: Target, has_many_rows: bool, sizes: VectorBytes) -> tuple[Schedule, ...]:
    token_bytes = variant.k.bytes_per_token + variant.v.bytes_per_token
    legal = []
    for warp_keys in (32, 16) if 32 * token_bytes <= _WARP_BYTES else (16, 32):
        if staging := stage(variant, warp_keys, sizes):
            registers = 2 * staging.k.steps + 4 * staging.v.steps
            rows = 16 if has_many_rows and 2 * registers <= _MAX_HELD_REGISTERS else 8
            candidates = (
                Schedule(kernel="decode", rows=rows, keys=warp_keys * warps, warps=warps, stages=stages)
                for warps in (4, 8, 2)
                for stages in (3, 4, 2, 5)
                if registers <= _MAX_HELD_REGISTERS
            )
            legal += [s for s in candidates if _shared_bytes(staging, s) <= target.shared_bytes_per_block]

    def falls_short(schedule: Schedule) -> bool:
        resident = _resident(target, _staging(variant, schedule, sizes), schedule)
        return resident * (schedule.stages - 1) * schedule.keys * token_bytes < _IN_FLIGHT_BYTES

    return tuple(sorted(legal, key=falls_short))


def _staging(variant: Variant, schedule: Schedule, sizes: VectorBytes) -> Staging:
    staging = stage(variant, schedule.keys // schedule.warps, sizes)
    assert staging is not None
    return staging


def _shared_bytes(staging: Staging, schedule: Schedule) -> int:
    each_warps = max(schedule.stages * staging.bytes, schedule.rows * (64 * staging.v.steps + 16))
    return limits.SCHEDULER_BYTES + schedule.warps * each_warps + schedule.rows * (32 * staging.k.steps + 16)


def _resident(target: Target, staging: Staging, schedule: Schedule) -> int:
    """Blocks on an SM. Eight warps leave each thread all the registers that it can have."""
    return min(target.resident_blocks(_shared_bytes(staging, schedule)), max(8 // schedule.warps, 1))


@lru_cache(maxsize=1024)
def _kernel(variant: Variant, target: Target, schedule: Schedule, sizes: VectorBytes) -> Kernel:
    staging = _staging(variant, schedule, sizes)
    shared_bytes, resident = _shared_bytes(staging, schedule), _resident(target, staging, schedule)
    module = variant.module(
        "decode", "cuda/decode.cu", target, *FIELDS["balanced"], limits=limits, schedule=schedule, staging=staging,
        shared_bytes=shared_bytes, resident=resident,
    )  # fmt: skip
    return Kernel(module, schedule, shared_bytes, resident, min_keys=max(256, 2 * schedule.keys))


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    assert scheduler == "balanced"
    return _kernel(variant, target, schedule, vector_bytes(variant, problem))
