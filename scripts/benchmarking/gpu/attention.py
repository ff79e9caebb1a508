"""Decode and prefill over contiguous caches, as graphs, so that Python's time is in nobody's figure."""

from functools import partial
from typing import Any

import numpy as np

import qgen
from qgen.reference.accuracy import BOUNDS
from qgen.runtime.cuda import WGMMA_BACKEND

from ..attention import Attention, copied
from ..race import to_numpy
from . import peers
from .method import GpuRace, finished, on_gpu


def each_request(work: Attention, out: Any) -> np.ndarray:
    """The checked part of the first request's output and the last's. A batch holds copies of one request."""
    out = finished(out).reshape(-1, *work.q.shape[1:])
    return np.concatenate([work.sample(out[:1]), work.sample(out[-1:])])


def expected_of(work: Attention, k: qgen.QTensor, v: qgen.QTensor) -> np.ndarray:
    return work.true(*(copied(tensor[-1:, -1:], to_numpy) for tensor in (k, v)))


def _size(work: Attention, batch: int, nbytes: int) -> dict[str, Any]:
    return {"flops": batch * work.flops} if work.causal else {"nbytes": nbytes}


def enter(race: GpuRace, work: Attention, arrays: list[Any], format: str, name: str, **options: Any) -> None:
    with race.attempt(name):
        q, (k, v) = arrays[0], (qgen.quantize(values, format) for values in arrays[1:])
        race.add_captured(
            name, [partial(qgen.attention, q, k, v, causal=work.causal, **options)],
            expected_of(work, k, v).repeat(2, 0), BOUNDS[q.dtype.name], output=partial(each_request, work),
            **_size(work, len(q), k.nbytes + v.nbytes),
        )  # fmt: skip


def race(work: Attention, batch: int, formats: tuple[str, ...], calls_in_a_graph: int) -> GpuRace:
    race = GpuRace(f"{'prefill' if work.causal else 'decode'}, B={batch}, {work.tokens:,} tokens", calls_in_a_graph)
    arrays = [on_gpu(values, times=batch) for values in (work.q, work.k, work.v)]
    for format in formats:
        enter(race, work, arrays, format, f"qgen {format}")
    if not work.causal:
        race.add_copy(arrays[1])
    _enter_peers(race, work, arrays)
    return race


def wgmma_race(work: Attention, batch: int, formats: tuple[str, ...]) -> GpuRace:
    race = GpuRace(f"wgmma prefill, B={batch}, {work.tokens:,} tokens")
    arrays = [on_gpu(values, times=batch) for values in (work.q, work.k, work.v)]
    for backend in (WGMMA_BACKEND, "cuda"):
        for format in formats:
            enter(race, work, arrays, format, f"qgen {format}, {backend}", backend=backend)
    _enter_peers(race, work, arrays, "SDPA")  # The others take longer to compile than this race may last.
    return race


def _enter_peers(race: GpuRace, work: Attention, arrays: list[Any], prefix: str = "") -> None:
    with race.attempt("PyTorch", is_peer=True):
        for name, call in peers.forms(work, *arrays).items():
            if name.startswith(prefix):
                with race.attempt(name, is_peer=True):
                    race.add(
                        name, peers.replayed(call, race.calls_in_a_graph), work.expected.repeat(2, 0), 2e-2,
                        role="peer", output=partial(each_request, work), repeats=race.calls_in_a_graph,
                        **_size(work, len(arrays[0]), 2 * arrays[1].nbytes),
                    )  # fmt: skip
