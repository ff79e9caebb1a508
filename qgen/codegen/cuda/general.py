"""The float32 kernel on CUDA cores, which takes whatever the tensor-core kernels cannot."""

from functools import lru_cache

from qgen.codegen.cuda import limits, tile_map, vectors
from qgen.codegen.cuda.limits import WARP_SIZE, ceil_div
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, divides_pages, fields
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

MIN_KEYS = 128  # Fewer keys are not worth a split.
_FEW_ROWS = 16
_MAX_ACCUMULATORS = 64  # A thread keeps this many in its registers.
_RESIDENT_WARPS = 16  # Nothing else hides the latency of this kernel's loads.


def _channels(variant: Variant) -> int:
    """The channels in a tile of K or V."""
    return 32 if max(variant.k.width, variant.v.width) <= 32 else 64


def shared_bytes(variant: Variant, schedule: Schedule) -> int:
    channels = _channels(variant)
    q_width = ceil_div(variant.k.width, channels) * channels
    kv_width = q_width if schedule.method == "kept" else channels
    return limits.SCHEDULER_BYTES + 4 * (schedule.rows * (q_width + schedule.keys) + schedule.keys * (kv_width + 4))


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    return _schedules(variant, target, 4 if rows <= 4 else _FEW_ROWS if rows <= _FEW_ROWS else 64)


@lru_cache(maxsize=1024)
def _schedules(variant: Variant, target: Target, most_rows: int) -> tuple[Schedule, ...]:
    """Under the method "kept", a tile's rows of K stay in shared memory, and serve as V."""
    lane_channels = ceil_div(variant.v.width, _channels(variant)) * _channels(variant) // WARP_SIZE
    candidates = (
        Schedule(kernel="general", rows=rows, keys=keys, warps=warps, method=method)
        for method in (("kept", "") if variant.spec.v_in_k else ("",))
        for rows in (64, 32, 16, 8, 4)
        for warps in ((8, 4) if rows > _FEW_ROWS else (4, 8))
        for keys in ((32, 64) if method else (64, 32, 128))
        if warps <= rows <= min(8 * warps, most_rows) and rows // warps * lane_channels <= _MAX_ACCUMULATORS
        if keys * _channels(variant) >= warps * WARP_SIZE * vectors.VECTOR  # Each thread has a vector to load.
    )
    fitting = (each for each in candidates if shared_bytes(variant, each) <= target.shared_bytes_per_block)
    return tuple(each for each in fitting if divides_pages(variant, each.keys))


def context(variant: Variant, schedule: Schedule, aligned: bool) -> dict[str, object]:
    """What a kernel that is built on cuda/scores.h is rendered with."""
    return {
        **tile_map.context(variant),
        "schedule": schedule,
        "channels": _channels(variant),
        "shared_bytes": shared_bytes(variant, schedule),
        "widths": vectors.source_widths(variant, aligned),
    }


def resident_blocks(variant: Variant, target: Target, schedule: Schedule) -> int:
    return min(_RESIDENT_WARPS // schedule.warps, target.resident_blocks(shared_bytes(variant, schedule)))


@lru_cache(maxsize=1024)
def _kernel(variant: Variant, target: Target, schedule: Schedule, scheduler: Scheduler, aligned: bool) -> Kernel:
    resident = resident_blocks(variant, target, schedule)
    module = variant.module(
        "general", "cuda/general.cu", target, *fields(variant, scheduler), scheduler=scheduler,
        resident=resident if scheduler == "balanced" else 1, **context(variant, schedule, aligned),
    )  # fmt: skip
    return Kernel(module, schedule, shared_bytes(variant, schedule), resident, MIN_KEYS)


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    return _kernel(variant, target, schedule, scheduler, vectors.is_aligned(variant, problem))
