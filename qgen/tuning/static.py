"""What a CUDA kernel costs, from its cubin and from the simulator. Nothing here needs a GPU, or is a measured time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qgen.codegen.attention import candidates, plan_attention
from qgen.codegen.plan import Launch, Plan
from qgen.codegen.variant import variant_of
from qgen.ir.cards import CARDS
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target
from qgen.runtime import nvrtc
from qgen.runtime.simulated import SimulatedBackend, counting
from qgen.sim import Counters
from qgen.tuning import balance, sass
from qgen.tuning.workload import Workload

_REGISTER_FILE = 65536
_PRODUCER_WARPS = 4
_SIMULATED_ITERATIONS = (3, 7)


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int


def resources(launch: Launch, target: Target) -> Resources:
    log = nvrtc.ptxas_report(launch.module.source, target, launch.module.name)
    found = re.search(
        rf"properties for {launch.entry}\s.*?(\d+) bytes spill stores.*?Used (\d+) registers",
        log,
        re.DOTALL,
    )
    assert found, log
    return Resources(int(found[2]), int(found[1]))


def legal_schedules(workload: Workload) -> tuple[Schedule, ...]:
    """The default comes first."""
    return candidates(variant_of(workload.spec), workload.problem, workload.backend.target)


def plan_of(workload: Workload, schedule: Schedule, lengths: Sequence[int] = ()) -> Plan:
    """`lengths`, if given, are the requests' keys, in place of the workload's batch."""
    problem = replace(workload.problem, batch=len(lengths), kv_len=max(lengths)) if lengths else workload.problem
    return plan_attention(variant_of(workload.spec), problem, workload.backend.target, (schedule,))


def launch_of(workload: Workload, schedule: Schedule) -> Launch:
    return plan_of(workload, schedule).main


@dataclass(frozen=True)
class MachineCode:
    """Instructions are a warp's. A trip is one iteration of the main loop, less the branches it seldom takes.

    In a wgmma kernel the main loop is a consumer's, and a product is an HGMMA.
    """

    schedule: Schedule
    registers: int
    spill_bytes: int
    shared_bytes: int
    launches: int
    imbalance: float | None  # the busiest SM's keys over an equal share; None where the GPU itself deals out the tiles
    blocks: int
    warps: int  # A block has this many.
    blocks_per_sm: int
    occupancy: float
    bytes_in_flight: int | None  # This is for one SM. Only the decode kernel's pipeline keeps it steady.
    instructions_per_trip: int | None  # None for a kernel with inner loops
    mma_per_trip: int
    producer_instructions_per_trip: int | None  # None without a producer, or if it has inner loops
    instructions_per_tile: int | None  # This counts all the warps of a block.
    instructions_per_kv_byte: float | None


def read_machine_code(workload: Workload, schedule: Schedule, lengths: Sequence[int] = ()) -> MachineCode:
    variant, target = variant_of(workload.spec), workload.backend.target
    lengths = lengths or [workload.tokens] * workload.batch
    plan, card = plan_of(workload, schedule, lengths), CARDS[target.arch]
    launch = plan.main
    used = resources(launch, target)
    blocks, warps = launch.grid[0] * launch.grid[1], launch.block // 32
    by_registers = _REGISTER_FILE // (-(-used.registers // 8) * 8 * launch.block)
    resident = min(by_registers, target.resident_blocks(launch.shared_bytes), card.warps_per_sm // warps)

    code = sass.disassemble(nvrtc.compile_cubin(launch.module.source, target, launch.module.name))[launch.entry]
    if schedule.is_wgmma:
        loop, product = sass.consumer_loop(code), "HGMMA"
        length, producers = _length(loop), _length(sass.producer_loop(code))
        per_tile = length and producers and length * (warps - _PRODUCER_WARPS) + producers * _PRODUCER_WARPS
    else:
        loop, product = sass.main_loop(code, "FFMA" if schedule.kernel == "general" else "HMMA"), "HMMA"
        length, producers = _length(loop), None
        per_tile = length and length * warps

    tile_bytes, in_flight = schedule.keys * variant.bytes_per_token, None
    if schedule.kernel == "decode":
        in_flight = int(min(resident, blocks / card.sms) * (schedule.stages - 1) * tile_bytes)
    imbalance = None
    if balance.is_balanced(launch):
        batch = balance.Batch(lengths, workload.queries, workload.kv_heads, workload.problem.window)
        imbalance = balance.imbalance(balance.keys_by_block(variant, schedule, launch, batch), card.sms)
    return MachineCode(
        schedule, used.registers, used.spill_bytes, launch.shared_bytes, len(plan.launches), imbalance, blocks,
        warps, resident, resident * warps / card.warps_per_sm, in_flight, length,
        sass.count_mnemonics(loop.steady)[product], producers, per_tile, per_tile and per_tile / tile_bytes,
    )  # fmt: skip


def _length(loop: sass.Loop) -> int | None:
    return None if loop.has_inner_loops else len(loop.steady)


@dataclass(frozen=True)
class Simulated:
    """The main loop alone: the difference between the counts at two lengths. Instructions here are PTX's."""

    bytes_read_per_kv_byte: float
    ptx_instructions_per_trip: float
    simulated_mma_per_trip: float
    bank_conflict_share: float  # This is a share of shared memory's wavefronts.
    shared_clocks_per_tile: float
    wgmma_clocks_per_tile: float


def count(workload: Workload, schedule: Schedule | None = None) -> Counters:
    """What the simulator counts in the main launch."""
    with counting() as launches:
        workload.call(schedule)()
    return next(each.counters for each in launches if not each.launch.prepares)


class _OneBlock(SimulatedBackend):
    """Room for less than one block means that keys are never split."""

    @property
    def processors(self) -> int:
        return 0


def simulate(workload: Workload, schedule: Schedule) -> Simulated:
    variant, backend = variant_of(workload.spec), _OneBlock(workload.backend.name, workload.backend.target)
    options = {**workload.options, "window": 2**30 if variant.spec.window else None}
    one_head = replace(workload, backend=backend, batch=1, kv_heads=1, options=options)
    # A tile's worth of queries may be so few that they go to another kernel.
    queries = min(workload.queries, max(schedule.rows // variant.spec.gqa, 1))
    while queries < workload.queries and schedule not in legal_schedules(replace(one_head, queries=queries)):
        queries = min(2 * queries, workload.queries)
    short, long = (
        count(replace(one_head, queries=queries, tokens=n * schedule.keys + 256), schedule)
        for n in _SIMULATED_ITERATIONS
    )
    tiles = -(-queries * variant.spec.gqa // schedule.rows) * (_SIMULATED_ITERATIONS[1] - _SIMULATED_ITERATIONS[0])
    warp_iterations = tiles * launch_of(workload, schedule).block // 32
    return Simulated(
        (long.traffic.bytes_read - short.traffic.bytes_read) / (tiles * schedule.keys * variant.bytes_per_token),
        (long.instructions - short.instructions) / warp_iterations,
        (long.by_mnemonic["mma"] - short.by_mnemonic["mma"]) / warp_iterations,
        (long.bank_conflicts - short.bank_conflicts) / (long.shared_wavefronts - short.shared_wavefronts),
        (long.shared_clocks - short.shared_clocks) / tiles,
        (long.wgmma_clocks - short.wgmma_clocks) / tiles,
    )
