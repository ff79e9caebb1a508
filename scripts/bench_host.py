"""The host's time for a decode call on a GPU, as a multiple of a bare CuPy launch. It needs no GPU.

Run it as `python -m tests.standin --torch scripts/bench_host.py`: the real CuPy over a stand-in for the CUDA runtime.
Each contender is checked once in the simulator, and is then timed with its launches dropped.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from benchmarking import Race, Report, argument_parser

import qgen
from qgen.integrations.torch import attention as operator
from tests.standin.torch_tensors import cuda_tensors
from tests.support import make_qkv, map_parts, to_pages, upload

BARE = 'struct Args { float* out; long rest[99]; }; extern "C" __global__ void mark(Args args) { *args.out = 1; }'
KEYS, FIRST = 2048, 40  # Only the first call of a series is simulated, so that one has few keys.


class HostRace(Race):
    def __init__(self, gpu: Any) -> None:
        super().__init__("host time of decode: 32 heads over 8, D = 128")
        self.gpu = gpu

    def enter(self, name: str, calls: Sequence[Callable[[], Any]], expected: Any, role: str = "qgen") -> None:
        def simulated(_: Any) -> Any:
            self.gpu.simulates = True
            out = calls[0]()
            self.gpu.simulates = False
            return out.cpu() if hasattr(out, "cpu") else out.get()

        self.add(name, calls, expected, 2e-3, role=role, output=simulated)


def bare_launch() -> Callable[[], Any]:
    kernel, out = cupy.RawModule(code=BARE).get_function("mark"), cupy.empty(1, "f4")
    args = np.frombuffer(np.array([out.data.ptr] * 100).tobytes(), "V800")
    return lambda: kernel((1, 1, 1), (1,), (args,), shared_mem=0) or out


def enter_all(race: HostRace, library: str, place: Callable[[Any], Any], attend: Callable[..., Any]) -> None:
    def enter(name: str, host: dict[str, Any], changes: Callable[[dict[str, Any], int], dict[str, Any]]) -> None:
        race.gpu.simulates = True
        given = map_parts(host, place)
        calls = [partial(attend, **given | changes(given, keys)) for keys in range(FIRST, KEYS)]
        race.gpu.simulates = False
        race.enter(f"{library}: {name}", calls, qgen.reference.attention(**map_parts(calls[0].keywords, fetch)))

    def fetch(array: Any) -> Any:
        race.gpu.simulates = True
        host = array.cpu() if hasattr(array, "cpu") else array.get()
        race.gpu.simulates = False
        return host

    def arguments(format: str, keys: int) -> dict[str, Any]:
        return dict(zip("qkv", make_qkv(k=format, heads=(32, 8), lengths=(1, keys), dims=(128, 128)), strict=True))

    def shorter(given: dict[str, Any], keys: int) -> dict[str, Any]:
        return {name: given[name][:, :, :keys] for name in "kv"}

    short, long = arguments("affine4_g64", FIRST), arguments("affine4_g64", KEYS)
    paged = long | dict(zip(("k", "v", "page_table"), to_pages(long["k"], long["v"], 16), strict=True))
    enter("4 bits", short, lambda given, keys: {})
    enter("K's length changes", long, shorter)
    if attend is operator:
        return
    enter("float16, K's length changes", arguments("float16", KEYS), shorter)
    enter("scale changes", short, lambda given, keys: {"scale": 1 / keys, "causal": True})
    enter("pages, seq_lens changes", paged, lambda given, keys: {"seq_lens": place(np.array([keys], "i4"))})
    enter("seq_lens is a list", long, lambda given, keys: {"seq_lens": [keys]})

    race.gpu.simulates = True
    given, expected = map_parts(short, place), qgen.reference.attention(**short)
    call, other = qgen.prepare(**given), place(short["q"])
    race.gpu.simulates = False
    race.enter(f"{library}: prepared", [call], expected)
    race.enter(f"{library}: prepared, with another q", [partial(call, q=other)], expected)


if __name__ == "__main__":
    arguments = argument_parser(__doc__).parse_args()
    with (
        standin.gpu(simulates=False) as gpu,
        cuda_tensors(gpu),
        Report.from_arguments(arguments, "the stand-in") as report,
    ):
        import torch

        def as_tensor(array: np.ndarray) -> Any:
            return torch.from_numpy(array.view("i4") if array.dtype == "u4" else array).cuda()

        race = HostRace(gpu)
        race.enter("a bare CuPy launch", [bare_launch()], np.ones(1), "peer")
        enter_all(race, "CuPy", upload, qgen.attention)
        enter_all(race, "PyTorch", as_tensor, qgen.attention)
        enter_all(race, "the operator", as_tensor, operator)
        report.add(race.run(report.rounds))
