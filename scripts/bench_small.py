"""Short causal attention in float32 on the CPU, where the cost of a call counts as much as its arithmetic."""

import tracemalloc
from functools import partial

from benchmarking import Attention, Race, Report, add_peak_fma, argument_parser, peers
from benchmarking.first_call import first_calls

import qgen


def race_of(length: int, dim: int, peer_names: list[str]) -> Race:
    work, race = Attention(10, 2, dim, length, length, ("float32",)), Race(f"small, L={length}, D={dim}")
    q, k, v = work.q, work.k, work.v
    check = {"expected": work.expected, "tolerance": 2e-5, "output": work.sample, "flops": work.flops}
    kernel = qgen.compile(qgen.AttentionSpec(head_dim=dim, gqa=5, dtype="float32", causal=True))
    race.add("qgen, prepared", kernel.prepare(q, k, v), **check)
    race.add("qgen, compiled", partial(kernel, q, k, v), **check)
    work.enter_qgen(race, "float32", "float32", "qgen.attention")
    work.enter_qgen(race, "float32", "float32", "  with softcap=50", softcap=50.0)
    work.enter_qgen(race, "float32", "float32", "  with the last weights", return_weights="last")
    work.enter_qgen(race, "float32", "float32", "  with all weights", return_weights="all")
    add_peak_fma(race, work.flops)
    peers.enter(race, peer_names, "attention", work)

    peaks = []
    for form in (None, "all"):
        tracemalloc.start()
        qgen.attention(q, k, v, causal=True, return_weights=form)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e3)
        tracemalloc.stop()
    race.notes.append("a call allocates {:,.0f} kB fused, and {:,.0f} kB with its scores materialised".format(*peaks))
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--first-call", action="store_true", help="time the first call of a variant instead")
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        if arguments.first_call:
            report.add(first_calls("decode", "affine4_g64", 1, report.rounds))
            report.add(first_calls("prefill", "float16", 256, report.rounds))
        else:
            for length, dim in ((6, 32), (48, 32), (192, 32), (192, 128), (192, 256)):
                report.add(race_of(length, dim, arguments.peers).run(report.rounds))
