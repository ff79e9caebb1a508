"""What a CUDA kernel costs, from its cubin and from the simulator. Nothing here needs a GPU, or is a measured time."""

import re
from collections.abc import Mapping, Sequence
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
_ISSUED_PER_CLOCK = 4  # warp instructions, on one SM
_LATENCY_SECONDS = 600e-9  # of memory under load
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
    """Instructions are a warp's. A trip is one iteration of the main loop, less the branches it seldom takes."""

    schedule: Schedule
    registers: int
    spill_bytes: int
    shared_bytes: int
    launches: int
    imbalance: float | None  # the busiest SM's keys over an equal share; None where the GPU itself deals out the tiles
    blocks: int
    blocks_per_sm: int
    occupancy: float
    bytes_in_flight: int | None  # on one SM; only the decode kernel has a pipeline that keeps it steady
    instructions_per_trip: int | None  # None for a kernel with inner loops
    mma_per_trip: int
    instructions_per_kv_byte: float | None
    estimated_seconds: Mapping[str, float]  # under each limit alone

    @property
    def bound(self) -> str:
        return max(self.estimated_seconds, key=self.estimated_seconds.__getitem__)


def read_machine_code(workload: Workload, schedule: Schedule, lengths: Sequence[int] = ()) -> MachineCode:
    variant, target = variant_of(workload.spec), workload.backend.target
    lengths = lengths or [workload.tokens] * workload.batch
    plan, card = plan_of(workload, schedule, lengths), CARDS[target.arch]
    launch = plan.main
    used = resources(launch, target)
    blocks = launch.grid[0] * launch.grid[1]
    by_registers = _REGISTER_FILE // (-(-used.registers // 8) * 8 * launch.block)
    resident = min(by_registers, target.resident_blocks(launch.shared_bytes), card.warps_per_sm // schedule.warps)

    code = sass.disassemble(nvrtc.compile_cubin(launch.module.source, target, launch.module.name))[launch.entry]
    loop = sass.main_loop(code, "FFMA" if schedule.kernel == "general" else "HMMA")
    instructions = None if loop.has_inner_loops else len(loop.steady)
    mma = sass.count_mnemonics(loop.steady)["HMMA"]
    token_bytes = variant.k.bytes_per_token + variant.v.bytes_per_token

    rows, window = workload.queries * variant.spec.gqa, workload.problem.window or max(lengths)
    seen = [min(max(length - (workload.queries - 1) / 2 * variant.spec.causal, 0), window) for length in lengths]
    keys = workload.kv_heads * sum(seen)  # that an average row sees, summed over requests and heads
    warp_iterations = -(-rows // schedule.rows) * keys / schedule.keys * schedule.warps
    clocks = min(card.sms, blocks) * card.ghz * 1e9
    cached = sum(min(length, each + workload.queries) for length, each in zip(lengths, seen, strict=True))
    cache_bytes = workload.kv_heads * cached * token_bytes
    least_instructions = rows * keys * (variant.k.width + variant.v.width) / 32  # a general kernel's FMAs
    seconds = {
        "memory": cache_bytes / (card.gb_per_s * 1e9),
        "issue": (warp_iterations * instructions if instructions else least_instructions) / _ISSUED_PER_CLOCK / clocks,
        "tensor cores": warp_iterations * mma / card.mma_per_clock / clocks,
    }
    in_flight = None
    if schedule.kernel == "decode":
        block_bytes = (schedule.stages - 1) * schedule.keys * token_bytes
        in_flight = int(min(resident, blocks / card.sms) * block_bytes)
        seconds["latency"] = cache_bytes / (in_flight * card.sms) * _LATENCY_SECONDS
    imbalance = None
    if balance.is_balanced(launch):
        batch = balance.Batch(lengths, workload.queries, workload.kv_heads, workload.problem.window)
        imbalance = balance.imbalance(balance.keys_by_block(variant, schedule, launch, batch), card.sms)
    return MachineCode(
        schedule, used.registers, used.spill_bytes, launch.shared_bytes, len(plan.launches), imbalance, blocks,
        resident, resident * schedule.warps / card.warps_per_sm, in_flight, instructions, mma,
        instructions and instructions * schedule.warps / (schedule.keys * token_bytes), seconds,
    )  # fmt: skip


@dataclass(frozen=True)
class Simulated:
    """The main loop alone: the difference between the counts at two lengths. Instructions here are PTX's."""

    bytes_read_per_kv_byte: float
    ptx_instructions_per_trip: float
    simulated_mma_per_trip: float
    bank_conflict_share: float  # of shared memory's wavefronts


def count(workload: Workload, schedule: Schedule | None = None) -> Counters:
    """The main launch's."""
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
    queries = min(workload.queries, max(schedule.rows // variant.spec.gqa, 1))
    blocks = -(-queries * variant.spec.gqa // schedule.rows)
    options = {**workload.options, "window": 2**30 if variant.spec.window else None}
    one_tile = replace(workload, backend=backend, queries=queries, batch=1, kv_heads=1, options=options)
    short, long = (count(replace(one_tile, tokens=n * schedule.keys + 256), schedule) for n in _SIMULATED_ITERATIONS)
    iterations = blocks * (_SIMULATED_ITERATIONS[1] - _SIMULATED_ITERATIONS[0])
    kv_bytes = iterations * schedule.keys * (variant.k.bytes_per_token + variant.v.bytes_per_token)
    return Simulated(
        (long.traffic.bytes_read - short.traffic.bytes_read) / kv_bytes,
        (long.instructions - short.instructions) / iterations / schedule.warps,
        (long.mma - short.mma) / iterations / schedule.warps,
        (long.bank_conflicts - short.bank_conflicts) / (long.shared_wavefronts - short.shared_wavefronts),
    )
