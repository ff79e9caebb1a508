"""qgen on a GPU: decode, prefill and quantize beside PyTorch's kernels, FlashInfer and a plain copy; eager, prepared
and captured calls and a KVCache's step; pages, bfloat16 and ragged batches. The races of Hopper's wgmma kernels,
which could hang, run only when they are named.

Each contender's first time goes to stderr as soon as it is checked, and a table follows each race. A contender that
fails becomes a note, and unless it is a peer it also sets the exit status.
"""

import sys
from collections.abc import Callable

from benchmarking import Attention, Report, argument_parser
from benchmarking.gpu import attention, calls, mla, pages, quantize
from benchmarking.gpu.method import GpuRace

from qgen.runtime.cuda import WGMMA_BACKEND, cuda_backend

FORMATS = ("float16", "affine8_g64", "fp8_e4m3", "affine4_g64", "affine4_t64", "nvfp4", "q4_0", "affine2_g64")
TWO_FORMATS = ("float16", "affine4_g64")
MLA_FORMATS = ("bfloat16", "fp8_e4m3", "affine4_g64")
CALLS_IN_A_GRAPH = 8


def races(rehearses: bool) -> dict[str, Callable[[], GpuRace]]:
    if rehearses:
        heads, tokens, queries, batch, count, lengths, rows = (4, 1), 256, 32, 2, 1, [288, 16, 32], (4, 2)
        prompt, mla_heads = 64, 16
    else:
        heads, tokens, queries, batch, count = (32, 8), 32768, 2048, 8, CALLS_IN_A_GRAPH
        lengths, rows = [131072] + [1024] * 63, (2868672 // 446, 446)
        prompt, mla_heads = 16384, 128

    def decode() -> Attention:
        return Attention(*heads, 128, 1, tokens, ())

    return {
        "calls": lambda: calls.race(decode(), count),
        "ragged": lambda: pages.ragged_race(decode(), lengths, TWO_FORMATS, count),
        "layouts": lambda: pages.layouts_race(decode(), batch, "affine4_g64", count),
        "decode": lambda: attention.race(decode(), batch, FORMATS, count),
        "quantize": lambda: quantize.race(*rows),
        "prefill": lambda: attention.race(Attention(*heads, 128, queries, queries, ()), batch, TWO_FORMATS, 1),
        "wgmma-prefill": lambda: attention.wgmma_race(Attention(*heads, 128, prompt, prompt, ()), batch, TWO_FORMATS),
        "wgmma-mla": lambda: mla.race(mla_heads, tokens, batch, MLA_FORMATS, (WGMMA_BACKEND, "cuda"), count),
    }


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--races", nargs="+", choices=list(races(False)), help="by default, all but wgmma's")
    parser.add_argument("--rehearse", action="store_true", help="at sizes that the simulator can run")
    arguments = parser.parse_args()
    failures = []
    with Report.from_arguments(arguments, cuda_backend(None).device_name) as report:
        for name, make in races(arguments.rehearse).items():
            if name in arguments.races if arguments.races else not name.startswith("wgmma"):
                race = make()
                report.add(race.run(1 if arguments.rehearse else report.rounds))
                failures += race.failures
    if failures:
        print(f"These failed: {'; '.join(failures)}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
