"""A CUDA kernel's counts over a card's published rates. These are estimates, and none is a measurement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qgen.codegen.variant import variant_of
from qgen.ir.cards import CARDS
from qgen.ir.schedule import Schedule
from qgen.tuning import static
from qgen.tuning.workload import Workload

_ISSUED_PER_CLOCK = 4  # One SM issues this many warp instructions.
_LATENCY_SECONDS = 600e-9  # Memory under load takes this long.


@dataclass(frozen=True)
class TileClocks:
    """How long one tile of rows by keys keeps each part of an SM busy. The parts work side by side."""

    issue: float
    tensor: float
    shared: float  # Shared memory makes one pass of 128 bytes in a clock.
    ceiling_tflops: float  # The whole card reaches this if the busiest of the three never waits.


@dataclass(frozen=True)
class Estimate:
    code: static.MachineCode
    counted: static.Simulated
    tile: TileClocks
    seconds: Mapping[str, float]  # The call would take this long under each limit alone.
    flops: float  # Only the products that the mask leaves count.

    @property
    def bound(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def tflops(self) -> float:
        """Unlike the tile's ceiling, this heeds memory and idle SMs too."""
        return self.flops / self.seconds[self.bound] / 1e12


def _tile_clocks(
    workload: Workload, schedule: Schedule, code: static.MachineCode, counted: static.Simulated
) -> TileClocks:
    spec, card = workload.spec, CARDS[workload.backend.target.arch]
    # SASS does not say how often an inner loop runs, so the PTX that the simulator ran stands in for it there.
    issue = (code.instructions_per_tile or counted.ptx_instructions_per_trip * code.warps) / _ISSUED_PER_CLOCK
    mma_sync = counted.simulated_mma_per_trip * code.warps / (card.mma_per_clock * card.mma_sync_share)
    tensor, shared = mma_sync + counted.wgmma_clocks_per_tile, counted.shared_clocks_per_tile
    flops = 2 * min(schedule.rows, workload.queries * spec.gqa) * schedule.keys * (spec.head_dim + spec.v_head_dim)
    return TileClocks(issue, tensor, shared, flops / max(issue, tensor, shared) * card.sms * card.ghz / 1e3)


def estimate(workload: Workload, schedule: Schedule, lengths: Sequence[int] = ()) -> Estimate:
    """For a workload on the simulator. `lengths`, if given, are the requests' keys, in place of its batch."""
    spec, card = workload.spec, CARDS[workload.backend.target.arch]
    lengths = lengths or [workload.tokens] * workload.batch
    code, counted = static.read_machine_code(workload, schedule, lengths), static.simulate(workload, schedule)
    tile = _tile_clocks(workload, schedule, code, counted)

    rows, window = workload.queries * spec.gqa, workload.problem.window or max(lengths)
    seen = [min(max(length - (workload.queries - 1) / 2 * spec.causal, 0), window) for length in lengths]
    keys = workload.kv_heads * sum(seen)  # An average row sees these, summed over requests and heads.
    tiles = -(-rows // schedule.rows) * keys / schedule.keys
    clocks_per_second = min(card.sms, code.blocks) * card.ghz * 1e9
    cached = sum(min(length, each + workload.queries) for length, each in zip(lengths, seen, strict=True))
    cache_bytes = workload.kv_heads * cached * variant_of(spec).bytes_per_token
    seconds = {
        "memory": cache_bytes / (card.gb_per_s * 1e9),
        "issue": tiles * tile.issue / clocks_per_second,
        "tensor cores": tiles * tile.tensor / clocks_per_second,
        "shared memory": tiles * tile.shared / clocks_per_second,
    }
    if code.bytes_in_flight:
        seconds["latency"] = cache_bytes / (code.bytes_in_flight * card.sms) * _LATENCY_SECONDS
    return Estimate(code, counted, tile, seconds, 2 * rows * keys * (spec.head_dim + spec.v_head_dim))
