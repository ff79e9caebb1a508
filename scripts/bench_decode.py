"""One query over a long cache on the CPU: qgen in each format, its peers, and a plain read of the same bytes."""

from functools import partial

import numpy as np
from benchmarking import Attention, Race, Report, add_plain_read, argument_parser, copied, peers

import qgen

MAIN_FORMATS = ("affine4_g64", "affine8_g64", "float16", "bfloat16")
OTHER_FORMATS = (
    "affine2_g64", "affine3_g64", "affine5_g64", "affine6_g64", "affine4_t64", "mxfp4", "mxfp8", "nvfp4", "kvfp4",
    "int8", "fp8_e4m3", "fp8_e5m2", "fp8_block128", "q8_0", "q4_0", "q4_1", "rot2", "rot3", "rot4", "rot3_m64",
)  # fmt: skip


def against_peers(work: Attention, formats: list[str], peer_names: list[str]) -> Race:
    race = Race(f"decode, {work.tokens:,} tokens")
    for format in formats:
        nbytes = work.enter_qgen(race, format, "bfloat16" if format == "bfloat16" else "float16")
        if format in MAIN_FORMATS[:3]:
            add_plain_read(race, nbytes, f"plain read, {format}")
    peers.enter(race, peer_names, "attention", work)
    return race


def in_pages(attend: partial, k: qgen.QTensor, v: qgen.QTensor, table: np.ndarray) -> partial:
    def shuffled(part: np.ndarray) -> np.ndarray:
        return part[0].reshape(len(part[0]), len(table), -1, part.shape[-1]).swapaxes(0, 1).take(table.argsort(), 0)

    return partial(attend, copied(k, shuffled), copied(v, shuffled))


def options(work: Attention) -> Race:
    race, format = Race(f"decode in affine4_g64, {work.tokens:,} tokens: what options cost"), "affine4_g64"
    nbytes = work.enter_qgen(race, format, "float16", "fused")
    work.enter_qgen(race, format, "float16", "window of 1,024", window=1024)
    q, (k, v) = work.q.astype("f2"), work.packed(format, "float16")
    check = {"expected": work.true(k, v), "tolerance": 2e-3, "output": work.sample, "nbytes": nbytes}

    buffers = [qgen.dequantize(tensor) for tensor in (k, v)]
    race.add("unfused", lambda: qgen.attention(q, *map(qgen.dequantize, (k, v), [None] * 2, buffers)), **check)

    for page_size in (16, 64):
        table = np.random.default_rng(0).permutation(work.tokens // page_size).astype(np.int32)
        attend = partial(qgen.attention, q, page_table=table[None], seq_lens=np.array([work.tokens]))
        calls = work.copies(partial(in_pages, attend, k, v, table), nbytes)
        race.add(f"pages of {page_size}, shuffled", calls, **check)
    return race


def scaling() -> Race:
    race = Race("decode in affine4_g64 on one KV head")
    for tokens in (32768, 262144, 327680):
        Attention(4, 1, 128, 1, tokens, ()).enter_qgen(race, "affine4_g64", "float16", f"{tokens:,} tokens")
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 2048])
    parser.add_argument("--formats", nargs="+", help="by default every family at the first length, then the main four")
    parser.add_argument("--peers-only", action="store_true", help="leave out the costs of options and of length")
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        for index, tokens in enumerate(arguments.tokens):
            work = Attention(32, 8, 128, 1, tokens, ("bfloat16", "float32"))
            formats = arguments.formats or MAIN_FORMATS + OTHER_FORMATS * (index == 0)
            report.add(against_peers(work, formats, arguments.peers).run(report.rounds))
            if index == 0 and not arguments.peers_only:
                report.add(options(work).run(report.rounds))
                report.add(scaling().run(report.rounds))
