"""The method that every benchmark shares.

with Report.from_arguments(argument_parser(__doc__).parse_args()) as report:
    race = Race("decode, 32,768 tokens")
    calls = [partial(qgen.attention, q, k, v) for k, v in rotated(copy_kv, nbytes)]
    race.add("qgen", calls, expected, 1e-2, nbytes=nbytes)
    with race.optional("PyTorch"):
        import torch
        race.add("PyTorch", ..., expected, 1e-2, role="peer")
    add_plain_read(race, nbytes)
    report.add(race.run(report.rounds))
"""

from .limits import add_peak_fma, add_plain_read, cache_bytes, rotated
from .race import Outcome, Race, Timing, to_numpy
from .report import Report, argument_parser

__all__ = [
    "Outcome", "Race", "Report", "Timing", "add_peak_fma", "add_plain_read", "argument_parser", "cache_bytes",
    "rotated", "to_numpy",
]  # fmt: skip
