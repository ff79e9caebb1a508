"""A common card of each CUDA architecture, by its published figures."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    sms: int
    ghz: float
    gb_per_s: float
    mma_per_clock: float  # One SM runs this many m16n8k16 with float32 sums.
    warps_per_sm: int
    mma_sync_share: float = 1  # mma.sync reaches this much of that rate; on Hopper the rest needs wgmma.


CARDS = {
    "sm_75": Card("T4", 40, 1.59, 320, 0.25, 32),
    "sm_80": Card("A100", 108, 1.41, 2039, 0.5, 64),
    "sm_86": Card("RTX 3090", 82, 1.70, 936, 0.125, 48),
    "sm_89": Card("RTX 4090", 128, 2.52, 1008, 0.125, 48),
    "sm_90": Card("H100", 132, 1.75, 3000, 1, 64, 0.63),
    "sm_90a": Card("H100", 132, 1.75, 3000, 1, 64, 0.63),
    "sm_100": Card("B200", 148, 1.85, 8000, 1, 64),
    "sm_120": Card("RTX 5090", 170, 2.41, 1792, 0.125, 48),
}
