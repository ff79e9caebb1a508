"""Causal attention over a prompt on the CPU: qgen, its peers, and the float32 FMA limit."""

from benchmarking import Attention, Race, Report, add_peak_fma, argument_parser, peers

if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        for dtype, formats in (("float32", ["float32"]), ("bfloat16", ["bfloat16", "affine4_g64"])):
            work = Attention(32, 8, 128, arguments.tokens, arguments.tokens, (dtype,))
            race = Race(f"prefill in {dtype}, {arguments.tokens:,} tokens")
            for format in formats:
                work.enter_qgen(race, format, dtype)
            add_peak_fma(race, work.flops)
            peers.enter(race, arguments.peers, "attention", work)
            report.add(race.run(report.rounds))
