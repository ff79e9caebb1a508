"""Hopper's kernel for latent attention: see cuda/hopper/mla.h."""

from functools import lru_cache

from qgen.codegen.cuda import terms, tile_map, vectors
from qgen.codegen.cuda.hopper_prefill import Load, has_wide_runs, run_registers
from qgen.codegen.cuda.prefill import adjusts_scores, is_copied, writes_pairs
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, fields
from qgen.codegen.variant import Problem, Variant
from qgen.ir.schedule import Schedule
from qgen.ir.target import WGMMA_REGISTERS, Target

_WIDTHS = (576, 512)
_RUNS = 9  # A producer's thread loads one run for each 64 channels of a tile.
_SCHEDULE = Schedule(kernel="wgmma_mla", rows=64, keys=64, warps=12, stages=2)
# Besides q and the stages, the scheduler has a KiB and the notes five.
_SHARED_BYTES = 2 * _WIDTHS[0] * (_SCHEDULE.rows + _SCHEDULE.stages * _SCHEDULE.keys) + 6 * 1024
_REGISTERS = 3 * WGMMA_REGISTERS - 176  # The producer and the scorer share what the follower leaves.


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    is_latent = variant.spec.v_in_k and (variant.k.width, variant.v.width) == _WIDTHS
    return (_SCHEDULE,) if target.has_wgmma and is_latent else ()


def _producer_registers(variant: Variant) -> int:
    """The scorer needs more of them to test and adjust scores."""
    return 104 if adjusts_scores(variant.spec) else 120


def _load(variant: Variant, aligned: bool) -> Load:
    """The packed runs get the registers that addresses and the iterator leave."""
    overhead = 88 if variant.spec.key_blocks else 76 if tile_map.has_maps(variant.spec) else 48
    overhead += 24 if variant.k.record_bytes else 0
    layout, room = variant.k, _producer_registers(variant) - overhead
    ahead = min(max(room // run_registers(layout, aligned), 1), _RUNS)
    return Load(is_copied(variant, layout, aligned), ahead, aligned and has_wide_runs(layout), rotates_back=False)


@lru_cache(maxsize=1024)
def _kernel(variant: Variant, target: Target, scheduler: Scheduler, aligned: bool, in_pairs: bool) -> Kernel:
    module = variant.module(
        "wgmma_mla", "cuda/hopper/mla.cu", target, *fields(variant, scheduler), scheduler=scheduler,
        schedule=_SCHEDULE, shared_bytes=_SHARED_BYTES, writes_pairs=in_pairs, load=_load(variant, aligned),
        producer_registers=_producer_registers(variant), scorer_registers=_REGISTERS - _producer_registers(variant),
        widths=vectors.widths(variant.k, aligned), mask_stages=terms.print_stages(variant.spec),
        **tile_map.context(variant),
    )  # fmt: skip
    return Kernel(module, _SCHEDULE, _SHARED_BYTES, resident=1, min_keys=256)


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    has_whole_runs = not has_wide_runs(variant.k) or problem.alignment.get("k_codes", 16) == 16
    aligned = vectors.is_aligned(variant, problem) and has_whole_runs
    return _kernel(variant, target, scheduler, aligned, writes_pairs(variant, problem))
