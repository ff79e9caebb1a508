"""The tensor-core kernel for many rows."""

from functools import lru_cache

from qgen.codegen.cuda import limits, terms, tile_map, vectors
from qgen.codegen.cuda.limits import ceil_div
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, divides_pages, fields
from qgen.codegen.variant import Problem, Variant
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.layout import RowLayout
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import Target

_WARP_CHANNELS = 256  # A warp sums this many of V's channels, for 16 rows.
# For the output, the scores and the tile on its way. Schedules with more go last: ptxas fills what is left with early
# loads, and often spills a few bytes.
_MAX_HELD_REGISTERS = 152


def _v_parts(variant: Variant) -> int:
    return 1 << (ceil_div(variant.v.width, _WARP_CHANNELS) - 1).bit_length()


def _v_channels(variant: Variant) -> int:
    return ceil_div(variant.v.width, 16 * _v_parts(variant)) * 16 * _v_parts(variant)


def _shared_bytes(variant: Variant, schedule: Schedule) -> int:
    k_pitch, v_pitch = 2 * ceil_div(variant.k.width, 16) * 16 + 16, 2 * _v_channels(variant) + 16
    if variant.spec.v_in_k:  # Each of the two tiles then serves both products.
        k_pitch = v_pitch = max(k_pitch, v_pitch)
    return limits.SCHEDULER_BYTES + (schedule.rows + schedule.keys) * k_pitch + schedule.keys * v_pitch


def is_copied(variant: Variant, layout: RowLayout, aligned: bool) -> bool:
    return aligned and layout.code_dtype == variant.spec.dtype and layout.width % vectors.VECTOR == 0


def adjusts_scores(spec: AttentionSpec) -> bool:
    """Whether the main loop adds to its scores, or tests them against a mask of the caller's."""
    return bool(spec.bias or spec.alibi or spec.score_program or spec.mask or spec.mask_program)


def writes_pairs(variant: Variant, problem: Problem) -> bool:
    return variant.v.width % 2 == 0 and problem.alignment.get("out", 16) > ITEMSIZE[variant.spec.out_dtype]


def _held_registers(variant: Variant, schedule: Schedule) -> int:
    row_tiles = schedule.rows * _v_parts(variant) // (16 * schedule.warps)
    waiting = max(
        ceil_div(schedule.keys, 4 * schedule.warps) * ceil_div(layout.width, 64) * vectors.registers(layout)
        for layouts, _ in vectors.sources(variant, aligned=True)
        for layout in layouts
    )
    spare = 0 if _is_lean(variant) else waiting + 16
    if (variant.k.mean_block or variant.v.mean_block) and schedule.keys < 4 * schedule.warps:
        spare += 8  # Where only some threads load a key, the means make ptxas spill.
    return row_tiles * (_v_channels(variant) // _v_parts(variant) + schedule.keys) // 2 + spare


def _is_lean(variant: Variant) -> bool:
    """Whether the main loop does nothing but copy, multiply and take exponentials."""
    spec = variant.spec
    copies = is_copied(variant, variant.k, True) and is_copied(variant, variant.v, True)
    return copies and not (adjusts_scores(spec) or spec.paged or spec.key_blocks or variant.cache)


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    return _schedules(variant, target, rows > 64)


@lru_cache(maxsize=1024)
def _schedules(variant: Variant, target: Target, has_many_rows: bool) -> tuple[Schedule, ...]:
    candidates = (
        Schedule(kernel="prefill", rows=rows, keys=keys, warps=warps)
        for rows in ((128, 64, 256) if has_many_rows else (64,)) + (32, 16)
        for keys in (64, 32, 128, 16)
        if divides_pages(variant, keys)
        for row_tiles in ((2, 1) if _is_lean(variant) else (1, 2))  # Two halve the reads of shared memory.
        if (warps := rows * _v_parts(variant) // (16 * row_tiles)) in (4, 8) and rows >= 16 * row_tiles
    )
    fitting = [each for each in candidates if _shared_bytes(variant, each) <= target.shared_bytes_per_block]
    return tuple(sorted(fitting, key=lambda each: max(_held_registers(variant, each), _MAX_HELD_REGISTERS)))


@lru_cache(maxsize=1024)
def _kernel(
    variant: Variant, target: Target, schedule: Schedule, scheduler: Scheduler, aligned: bool, in_pairs: bool
) -> Kernel:
    shared_bytes, sources = _shared_bytes(variant, schedule), vectors.sources(variant, aligned)
    copied = [[is_copied(variant, layout, is_wide) for layout in layouts] for layouts, is_wide in sources]
    module = variant.module(
        "prefill", "cuda/prefill.cu", target, *fields(variant, scheduler), scheduler=scheduler,
        schedule=schedule, v_parts=_v_parts(variant), shared_bytes=shared_bytes, writes_pairs=in_pairs,
        copied=copied, only_copies=all(map(all, copied)),
        widths=vectors.source_widths(variant, aligned), mask_stages=terms.print_stages(variant.spec),
        **tile_map.context(variant),
    )  # fmt: skip
    resident = min(target.resident_blocks(shared_bytes), 8 // schedule.warps)
    return Kernel(module, schedule, shared_bytes, resident, min_keys=256)


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    aligned = vectors.is_aligned(variant, problem)
    return _kernel(variant, target, schedule, scheduler, aligned, writes_pairs(variant, problem))
