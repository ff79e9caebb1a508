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

from .attention import Attention, copied
from .limits import add_peak_fma, add_plain_read, rotated
from .race import Race, to_numpy
from .report import Report, argument_parser

__all__ = [
    "Attention", "Race", "Report", "add_peak_fma", "add_plain_read", "argument_parser", "copied", "rotated", "to_numpy",
]  # fmt: skip
