"""Hopper's kernel for many rows: see cuda/hopper/prefill.h."""

from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.cuda import terms, tile_map, vectors
from qgen.codegen.cuda.limits import ceil_div
from qgen.codegen.cuda.prefill import adjusts_scores, is_copied, writes_pairs
from qgen.codegen.cuda.scheduler import Kernel, Scheduler, divides_pages, fields
from qgen.codegen.variant import Problem, Variant
from qgen.ir.layout import RowLayout
from qgen.ir.schedule import Schedule
from qgen.ir.target import WGMMA_REGISTERS, Target

_WIDTHS = (64, 128, 192, 256)
_ROWS, _WARPS, _STAGES = 128, 12, 2
_PANEL, _RUN, _PASS_KEYS = 64, 32, 64  # These must agree with cuda/hopper/tile_load.h.
_REGISTERS = 3 * WGMMA_REGISTERS  # One thread of each of the three warpgroups shares these.
_MAX_HELD_REGISTERS = 176  # A consumer's output, scores and weights may take this many.
_PRODUCER_OVERHEAD = 48  # The producer needs this many registers besides those of the packed runs.


class Registers(NamedTuple):
    producer: int
    consumer: int


class Load(NamedTuple):
    """How the producer gets K or V of one source."""

    is_copied: bool
    ahead: int
    is_wide: bool
    rotates_back: bool


def schedules(variant: Variant, problem: Problem, target: Target, rows: int) -> tuple[Schedule, ...]:
    """With fewer rows, one of the two consumers would have none."""
    if not target.has_wgmma or rows <= _ROWS // 2 or not {variant.k.width, variant.v.width} <= set(_WIDTHS):
        return ()
    candidates = (
        Schedule(kernel="wgmma_prefill", rows=_ROWS, keys=keys, warps=_WARPS, stages=_STAGES)
        for keys in (128, 64)
        if divides_pages(variant, keys) and _held_registers(variant, keys) <= _MAX_HELD_REGISTERS
    )
    return tuple(each for each in candidates if _shared_bytes(variant, each) <= target.shared_bytes_per_block)


def _held_registers(variant: Variant, keys: int) -> int:
    return variant.v.width // 2 + keys // 2 + keys // 4


def _shared_bytes(variant: Variant, schedule: Schedule) -> int:
    """The scheduler has a KiB. So has each pipeline for its notes and barriers, or two for a list's keys."""
    stages = schedule.stages * schedule.keys * (variant.k.width + variant.v.width)
    notes = ceil_div(schedule.stages * (4 * schedule.keys * variant.spec.key_blocks + 64), 1024) + 1
    return 2 * (schedule.rows * variant.k.width + stages) + 1024 * (notes + 1)


def _registers(variant: Variant, schedule: Schedule, aligned: bool) -> Registers:
    """A producer that only copies needs few. Any other gets what the consumers can spare."""
    spec = variant.spec
    copies = all(is_copied(variant, each, wide) for pair, wide in vectors.sources(variant, aligned) for each in pair)
    if copies and not spec.key_blocks:
        return Registers(72, 216)
    spare = 40 if adjusts_scores(spec) else 32
    consumer = max(_held_registers(variant, schedule.keys) + spare, 176) // 8 * 8
    return Registers(_REGISTERS - 2 * consumer, consumer)


def has_wide_runs(layout: RowLayout) -> bool:
    return layout.bits in (4, 8) and not layout.record_bytes


def run_registers(layout: RowLayout, aligned: bool) -> int:
    """What a run takes before it is decoded. Its vectors may share a scale and a bias."""
    count, shared = _RUN // vectors.VECTOR, bool(layout.scale_type) + layout.format.bias
    return count * vectors.registers(layout, aligned) - (count - 1) * shared * (layout.channel_block % _RUN == 0)


def _rotation_registers(layout: RowLayout) -> int:
    """For a lane's half of a row that is turned back: as bytes in cuda/hopper/code_hadamard.h, or else as floats."""
    format, width = layout.format, layout.width
    if not format.rotate:
        return 0
    is_bare = layout.channel_block >= width and not format.bias and not format.center and format.element.is_integer
    return width // 8 if is_bare and width.bit_count() == 1 and width // 16 * (2**layout.bits - 1) < 256 else width // 2


def _loads(variant: Variant, schedule: Schedule, aligned: bool) -> list[list[Load]]:
    room = _registers(variant, schedule, aligned).producer - _PRODUCER_OVERHEAD

    def load(layout: RowLayout, is_key: bool, is_aligned: bool, its_room: int) -> Load:
        rotates_back = layout.format.rotate if is_key else layout.is_rotated_table
        # Given two rows to turn back at once, ptxas interleaves them and spills.
        runs = (1 if rotates_back else schedule.keys // _PASS_KEYS) * layout.width // _PANEL
        ahead = min(max(its_room // run_registers(layout, is_aligned), 1), runs)
        is_wide = is_aligned and has_wide_runs(layout)
        return Load(is_copied(variant, layout, is_aligned), ahead, is_wide, rotates_back)

    loads = []
    for (k, v), is_aligned in vectors.sources(variant, aligned):
        each = (room - max(_rotation_registers(k), _rotation_registers(v) if v.is_rotated_table else 0)) // 2
        loads.append([load(k, True, is_aligned, each), load(v, False, is_aligned, each)])
    return loads


@lru_cache(maxsize=1024)
def _kernel(variant: Variant, target: Target, schedule: Schedule, aligned: bool, in_pairs: bool) -> Kernel:
    shared_bytes = _shared_bytes(variant, schedule)
    module = variant.module(
        "wgmma_prefill", "cuda/hopper/prefill.cu", target, *fields(variant, "grid"), schedule=schedule,
        shared_bytes=shared_bytes, writes_pairs=in_pairs, registers=_registers(variant, schedule, aligned),
        loads=_loads(variant, schedule, aligned), widths=vectors.source_widths(variant, aligned),
        mask_stages=terms.print_stages(variant.spec), **tile_map.context(variant),
    )  # fmt: skip
    return Kernel(module, schedule, shared_bytes, resident=1, min_keys=512)


def kernel(variant: Variant, problem: Problem, target: Target, schedule: Schedule, scheduler: Scheduler) -> Kernel:
    assert scheduler == "grid", "the producer exits after one split"
    wide = [name for name, layout in (("k_codes", variant.k), ("v_codes", variant.v)) if has_wide_runs(layout)]
    aligned = vectors.is_aligned(variant, problem) and all(problem.alignment.get(name, 16) == 16 for name in wide)
    return _kernel(variant, target, schedule, aligned, writes_pairs(variant, problem))
