"""The host's time for a decode call on a GPU, as a multiple of a bare CuPy launch. It needs no GPU.

The real CuPy runs over the tests' stand-in for the CUDA runtime. Each contender is checked once in the simulator, and
is then timed with its launches dropped.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
from benchmarking import Race, Report, argument_parser, to_numpy

import qgen
from qgen.integrations.torch import attention as operator
from tests import standin
from tests.support import make_qkv, map_parts, to_pages, upload

BARE = 'struct Args { float* out; long rest[99]; }; extern "C" __global__ void mark(Args args) { *args.out = 1; }'
FIRST, KEYS = 40, 2048  # Only the first call of a series is simulated, so that one has few keys.
STEPS = 2**17  # A cache has room for all that are timed.
Arguments = dict[str, Any]


class HostRace(Race):
    def __init__(self, gpu: Any) -> None:
        super().__init__("the host's time for decode: 32 heads over 8, D = 128")
        self.gpu = gpu

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        self.gpu.simulates = True
        yield
        self.gpu.simulates = False

    def enter(self, name: str, calls: Sequence[Callable[[], Any]], expected: Any, role: str = "qgen") -> None:
        def simulated(_: Any) -> Any:
            with self.simulating():
                return to_numpy(calls[0]())

        self.add(name, calls, expected, 2e-3, role=role, output=simulated)


def bare_launch() -> Callable[[], Any]:
    import cupy

    kernel, out = cupy.RawModule(code=BARE).get_function("mark"), cupy.empty(1, "f4")
    args = np.frombuffer(np.array([out.data.ptr] * 100).tobytes(), "V800")
    return lambda: kernel((1, 1, 1), (1,), (args,), shared_mem=0) or out


def arguments_of(format: str, keys: int) -> Arguments:
    return dict(zip("qkv", make_qkv(k=format, heads=(32, 8), lengths=(1, keys), dims=(128, 128)), strict=True))


def enter_all(race: HostRace, library: str, place: Callable[[Any], Any], attend: Callable[..., Any]) -> None:
    def enter(name: str, host: Arguments, changes: Callable[[Arguments, int], Arguments]) -> None:
        with race.simulating():
            given = map_parts(host, place)
            calls = [partial(attend, **given | changes(given, keys)) for keys in range(FIRST, KEYS)]
            expected = qgen.reference.attention(**map_parts(calls[0].keywords, to_numpy))
        race.enter(f"{library}: {name}", calls, expected)

    def shorter(given: Arguments, keys: int) -> Arguments:
        return {name: given[name][:, :, :keys] for name in "kv"}

    short, long = arguments_of("affine4_g64", FIRST), arguments_of("affine4_g64", KEYS)
    paged = long | dict(zip(("k", "v", "page_table"), to_pages(long["k"], long["v"], 16), strict=True))
    enter("4 bits", short, lambda given, keys: {})
    enter("K's length changes", long, shorter)
    if attend is operator:
        return
    enter("float16, K's length changes", arguments_of("float16", KEYS), shorter)
    enter("scale changes", short, lambda given, keys: {"scale": 1 / keys, "causal": True})
    enter("pages, seq_lens changes", paged, lambda given, keys: {"seq_lens": place(np.array([keys], "i4"))})
    enter("seq_lens is a list", long, lambda given, keys: {"seq_lens": [keys]})

    with race.simulating():
        call, other = qgen.prepare(**map_parts(short, place)), place(short["q"])
    race.enter(f"{library}: prepared", [call], expected := qgen.reference.attention(**short))
    race.enter(f"{library}: prepared, with another q", [partial(call, q=other)], expected)


def enter_steps(race: HostRace, library: str, place: Callable[[Any], Any]) -> None:
    q, k, v = make_qkv(k="float16", heads=(32, 8), lengths=(1, FIRST), dims=(128, 128))
    with race.simulating():
        cache = qgen.KVCache("4bit", 1, 8, 128, device="cuda")
        cache.append(place(k[:, :, :-1].copy()), place(v[:, :, :-1].copy()))
        cache.reserve(STEPS)
        arrays = [place(each.copy()) for each in (q, k[:, :, -1:], v[:, :, -1:])]
        steps = partial(cache.attend, *arrays, causal=True), cache.copy().prepare(*arrays, causal=True)
    for name, step in zip(("a KVCache step", "a prepared KVCache step"), steps, strict=True):
        race.enter(f"{library}: {name}", [step], qgen.reference.attention(q, k, v))


def as_tensor(array: np.ndarray) -> Any:
    return torch.from_numpy(array.view("i4") if array.dtype == "u4" else array).cuda()


def allocate_as_the_cpu_does() -> contextlib.AbstractContextManager[Any]:
    """The stand-in's allocator for PyTorch is Python, and ten times as slow as a real one."""
    empty = torch.empty
    kept = cache(empty)
    return mock.patch(
        "torch.empty", lambda shape, dtype, device: (empty(0), kept(shape, dtype=dtype, device=device))[1]
    )


if __name__ == "__main__":
    arguments = argument_parser(__doc__).parse_args()
    standin.install()
    from tests.standin.torch_tensors import cuda_tensors

    with (
        standin.gpu(simulates=False) as gpu,
        cuda_tensors(gpu),
        Report.from_arguments(arguments, "the stand-in for an H100") as report,
    ):
        race = HostRace(gpu)
        race.enter("a bare CuPy launch", [bare_launch()], np.ones(1), "peer")
        enter_all(race, "CuPy", upload, qgen.attention)
        enter_all(race, "PyTorch", as_tensor, qgen.attention)
        enter_steps(race, "CuPy", upload)
        enter_steps(race, "PyTorch", as_tensor)
        enter_all(race, "the operator", as_tensor, operator)
        with allocate_as_the_cpu_does():
            outcome = race.run(report.rounds)
        bare = outcome.timings[0].median
        outcome.notes.append("each of PyTorch's allocations is charged as one empty CPU tensor")
        outcome.notes += [f"{timing.median / bare:5.1f}x  {timing.name}" for timing in outcome.timings[1:]]
        report.add(outcome)
