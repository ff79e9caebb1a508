"""Between decode and prefill on the CPU: a draft's few queries over a long cache, and latent attention."""

from copy import copy

from benchmarking import Attention, Race, Report, add_peak_fma, argument_parser, peers

FORMATS = (("affine4_g64", "float16"), ("float16", "float16"), ("bfloat16", "bfloat16"))
PEER_DTYPES = ("bfloat16", "float32")
DRAFT_TOKENS = 16384


def against_peers(title: str, work: Attention, peer_names: list[str]) -> Race:
    race = Race(title)
    for format, dtype in FORMATS:
        work.enter_qgen(race, format, dtype)
    add_peak_fma(race, work.flops)
    peers.enter(race, peer_names, "attention", work)
    return race


def by_queries(format: str, counts: list[int]) -> Race:
    race, longest = Race(f"drafts of each length in {format}"), Attention(32, 8, 128, max(counts), DRAFT_TOKENS, ())
    for count in counts:
        work = copy(longest)
        work.queries, work.q = count, longest.q[:, :, :count].copy()
        work.enter_qgen(race, format, "float16", f"{count} queries")
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--queries", type=int, nargs="+", help="time these lengths of draft against each other instead")
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        if arguments.queries:
            for format in ("affine4_g64", "float16"):
                report.add(by_queries(format, arguments.queries).run(report.rounds))
        else:
            for title, sizes, latent_dim in (
                ("a draft of 4 queries", (32, 8, 128, 4, DRAFT_TOKENS), None),
                ("a draft of 8 queries", (32, 8, 128, 8, DRAFT_TOKENS), None),
                ("latent attention", (128, 1, 576, 1, 8192), 512),
            ):
                work = Attention(*sizes, PEER_DTYPES, latent_dim)
                report.add(against_peers(title, work, arguments.peers).run(report.rounds))
