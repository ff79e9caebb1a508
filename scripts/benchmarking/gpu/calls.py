"""One decode, by each way of calling it. Python's time is in all but the captured calls' figures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import qgen
from qgen.reference.accuracy import BOUNDS

from ..attention import Attention, copied
from ..race import to_numpy
from . import peers
from .attention import expected_of
from .method import GpuRace, finished, on_gpu, rotated

FORMAT, PRESETS = "affine4_g64", ("8bit", "4bit")


def _checked(work: Attention) -> Callable[[Any], Any]:
    return lambda out: work.sample(finished(out))


def _enter_calls(race: GpuRace, work: Attention, q: Any, k: Any, v: Any) -> None:
    packed = [qgen.quantize(values, FORMAT) for values in (k, v)]
    nbytes = sum(tensor.nbytes for tensor in packed)
    on_cupy = rotated(lambda: (q, *(copied(tensor, cupy.ndarray.copy) for tensor in packed)), nbytes)
    check, options = (expected_of(work, *packed), BOUNDS["float16"]), {"output": _checked(work), "nbytes": nbytes}
    ways = {
        "eager": lambda *arrays: partial(qgen.attention, *arrays),
        "prepared": lambda *arrays: qgen.prepare(*arrays),
    }

    def enter(add: Callable[..., None], suffix: str, copies: list[Any]) -> None:
        for way, make in ways.items():
            with race.attempt(name := f"qgen {way}, {suffix}"):
                add(name, [make(*arrays) for arrays in copies], *check, **options)

    enter(race.add, "CuPy", on_cupy)
    enter(race.add_captured, "captured", on_cupy)
    with race.attempt("PyTorch", is_peer=True):
        query = peers.import_torch().from_dlpack(q)
        enter(race.add, "PyTorch", [(query, *map(peers.as_tensors, arrays[1:])) for arrays in on_cupy])


def _enter_step(race: GpuRace, work: Attention, preset: str, q: Any, k: Any, v: Any) -> None:
    """Each step appends the newest token again, so the caches grow as they are timed."""

    def filled() -> qgen.KVCache:
        cache = qgen.KVCache(preset, 1, work.kv_heads, work.dim, device="cuda")
        cache.append(k[:, :, :-1], v[:, :, :-1])
        return cache

    twin, new = filled(), [values[:, :, -1:].copy() for values in (k, v)]
    twin.append(*new)
    expected = work.true(*(to_numpy(values[:, -1:]) for values in twin.dequantize()))
    steps = [partial(cache.attend, q, *new) for cache in rotated(filled, twin.nbytes)]
    race.add(f"qgen KVCache step, {preset}", steps, expected, BOUNDS["float16"], output=_checked(work))


def race(work: Attention, calls_in_a_graph: int) -> GpuRace:
    race = GpuRace(f"calls, B=1, {work.tokens:,} tokens", calls_in_a_graph)
    race.notes.append(f"The calls are over {FORMAT}. A KVCache grows by a token at each step that is timed.")
    arrays = [on_gpu(values) for values in (work.q, work.k, work.v)]
    with race.attempt(f"qgen {FORMAT}"):
        _enter_calls(race, work, *arrays)
    for preset in PRESETS:
        with race.attempt(f"qgen KVCache step, {preset}"):
            _enter_step(race, work, preset, *arrays)
    return race
