"""The tensor-core kernel for a few rows over many keys."""

from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.cuda import limits, tile_map
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, fields
from qgen.codegen.cuda.staging import Staging, VectorBytes, stage, vector_bytes
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

MAX_ROWS = 32  # With more rows, the prefill kernel does better.
_MAX_HELD_REGISTERS = 150  # q and the output may take this many.
_WARP_BYTES = 5000  # A warp's tile of keys this large hides the loop's own instructions.
_IN_FLIGHT_BYTES = 32 << 10  # An SM needs this much in flight to cover the memory's latency.
_UNQUANTIZED_KEYS = 16  # A warp's tile of a cache's unquantized tokens is short, since their rows are long.


class Pipeline(NamedTuple):
    """How a warp copies one source of keys."""

    staging: Staging
    keys: int
    stages: int

    @property
    def bytes(self) -> int:
        return self.stages * self.staging.bytes


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    if rows > MAX_ROWS:
        return ()
    return _schedules(variant, target, rows > 8, vector_bytes(variant, problem))


@lru_cache(maxsize=1024)
def _schedules(variant: Variant, target: Target, has_many_rows: bool, sizes: VectorBytes) -> tuple[Schedule, ...]:
    token_bytes = variant.bytes_per_token
    legal = []
    # Listed keys share a tile only if they share the scales that span tokens, and blocks of 16 are usual.
    is_grouped = variant.spec.key_blocks and max(variant.k.token_unit, variant.v.token_unit) > 1
    for warp_keys in (32, 16) if 32 * token_bytes <= _WARP_BYTES and not is_grouped else (16, 32):
        if stagings := _stagings(variant, warp_keys, sizes):
            registers = (4 if variant.k.format.rotate else 2) * stagings[0].k.steps + 4 * stagings[0].v.steps
            rows = 16 if has_many_rows and 2 * registers <= _MAX_HELD_REGISTERS else 8
            candidates = (
                Schedule(kernel="decode", rows=rows, keys=warp_keys * warps, warps=warps, stages=stages)
                for warps in (4, 8, 2)
                for stages in (3, 4, 2, 5)
                if registers <= _MAX_HELD_REGISTERS
            )
            room = target.shared_bytes_per_block
            legal += [each for each in candidates if _shared_bytes(_pipelines(variant, each, sizes), each) <= room]

    def falls_short(schedule: Schedule) -> bool:
        resident = _resident(target, _pipelines(variant, schedule, sizes), schedule)
        return resident * (schedule.stages - 1) * schedule.keys * token_bytes < _IN_FLIGHT_BYTES

    return tuple(sorted(legal, key=falls_short))


def _stagings(variant: Variant, warp_keys: int, sizes: VectorBytes) -> list[Staging]:
    """One for each source of keys, or none if the kernel cannot read them all."""
    stagings = [stage((variant.k, variant.v), variant.spec.dtype, warp_keys, sizes[:2], variant.spec.v_in_k)]
    if cache := variant.cache:
        stagings.append(stage((cache.residual_k, cache.residual_v), variant.spec.dtype, _UNQUANTIZED_KEYS, sizes[2:]))
    return [each for each in stagings if each] if all(stagings) else []


def _pipelines(variant: Variant, schedule: Schedule, sizes: VectorBytes) -> list[Pipeline]:
    """A cache's unquantized tokens get the stages that fit where its pages' lay, and at least two."""
    warp_keys = schedule.keys // schedule.warps
    first, *others = _stagings(variant, warp_keys, sizes)
    main = Pipeline(first, warp_keys, schedule.stages)
    return [main, *(Pipeline(each, _UNQUANTIZED_KEYS, max(main.bytes // each.bytes, 2)) for each in others)]


def _shared_bytes(pipelines: list[Pipeline], schedule: Schedule) -> int:
    staging = pipelines[0].staging  # No format has fewer steps than an unquantized one.
    each_warps = max(*(each.bytes for each in pipelines), schedule.rows * (64 * staging.v.steps + 16))
    q_row = (64 if staging.k.route == "rotated" else 32) * staging.k.steps + 16
    return limits.SCHEDULER_BYTES + schedule.warps * each_warps + schedule.rows * q_row


def _resident(target: Target, pipelines: list[Pipeline], schedule: Schedule) -> int:
    """The blocks that an SM holds. Eight warps leave each thread all the registers that it can have."""
    return min(target.resident_blocks(_shared_bytes(pipelines, schedule)), max(8 // schedule.warps, 1))


@lru_cache(maxsize=1024)
def _kernel(variant: Variant, target: Target, schedule: Schedule, scheduler: Scheduler, sizes: VectorBytes) -> Kernel:
    pipelines = _pipelines(variant, schedule, sizes)
    shared_bytes, resident = _shared_bytes(pipelines, schedule), _resident(target, pipelines, schedule)
    module = variant.module(
        "decode", "cuda/decode.cu", target, *fields(variant, scheduler), scheduler=scheduler, schedule=schedule,
        pipelines=pipelines, shared_bytes=shared_bytes, resident=resident, **tile_map.context(variant),
    )  # fmt: skip
    return Kernel(module, schedule, shared_bytes, resident, min_keys=max(256, 2 * schedule.keys))


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    return _kernel(variant, target, schedule, scheduler, vector_bytes(variant, problem))
