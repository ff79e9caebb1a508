"""Decode over shuffled pages: beside contiguous caches and bfloat16, and with ragged lengths beside equal ones."""

from collections.abc import Sequence
from functools import partial

import cupy
import numpy as np

import qgen
from qgen.reference.accuracy import BOUNDS

from ..attention import Attention, copied
from ..race import to_numpy
from . import attention
from .method import GpuRace, on_gpu

PAGE_SIZE = 16


class Pools:
    """Room for `tokens`. Page i holds what page i of `work`'s own does, counted round and round."""

    def __init__(self, work: Attention, format: str, tokens: int) -> None:
        self.work, self.format = work, format
        self.sources = np.arange(tokens // PAGE_SIZE) % (work.tokens // PAGE_SIZE)
        paged = (
            values[0].reshape(work.kv_heads, -1, PAGE_SIZE, work.dim).swapaxes(0, 1) for values in (work.k, work.v)
        )
        distinct = [qgen.quantize(on_gpu(values), format) for values in paged]
        self.nbytes = sum(tensor.nbytes for tensor in distinct) * tokens // work.tokens
        self.pools = [copied(tensor, lambda part: part[cupy.asarray(self.sources)]) for tensor in distinct]
        last_heads = (copied(tensor[:, -1:], to_numpy) for tensor in distinct)
        self.values = [
            each if isinstance(each, np.ndarray) else qgen.reference.dequantize(each, "float32") for each in last_heads
        ]

    def _expected(self, pages: np.ndarray) -> np.ndarray:
        return self.work.true(*(each[self.sources[pages]].reshape(1, 1, -1, self.work.dim) for each in self.values))

    def enter(self, race: GpuRace, name: str, lengths: Sequence[int]) -> None:
        """The lengths are whole pages, and fill the pools."""
        shuffled = np.random.default_rng(0).permutation(len(self.sources))
        pages = np.split(shuffled, np.cumsum(lengths)[:-1] // PAGE_SIZE)
        table = np.zeros((len(lengths), max(lengths) // PAGE_SIZE), np.int32)
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        call = partial(
            qgen.attention, on_gpu(self.work.q, times=len(lengths)), *self.pools, page_table=cupy.asarray(table),
            seq_lens=cupy.asarray(np.int32(lengths)),
        )  # fmt: skip
        expected = np.concatenate([self._expected(pages[0]), self._expected(pages[-1])])
        output = partial(attention.each_request, self.work)
        race.add_captured(name, [call], expected, BOUNDS["float16"], output=output, nbytes=self.nbytes)


def ragged_race(work: Attention, lengths: Sequence[int], formats: Sequence[str], calls_in_a_graph: int) -> GpuRace:
    batch, tokens = len(lengths), sum(lengths)
    assert tokens % (batch * PAGE_SIZE) == 0, "equal lengths must take the same pages"
    race = GpuRace(f"ragged, B={batch}, {max(lengths):,} of {tokens:,} tokens in one request", calls_in_a_graph)
    for format in formats:
        with race.attempt(f"qgen {format}"):
            pools = Pools(work, format, tokens)
            for name, chosen in (("ragged", lengths), ("equal lengths", [tokens // batch] * batch)):
                with race.attempt(f"qgen {format}, {name}"):
                    pools.enter(race, f"qgen {format}, {name}", chosen)
    return race


def layouts_race(work: Attention, batch: int, format: str, calls_in_a_graph: int) -> GpuRace:
    race = GpuRace(f"layouts, B={batch}, {work.tokens:,} tokens", calls_in_a_graph)
    for dtype in ("float16", "bfloat16"):
        arrays = [on_gpu(values, dtype, batch) for values in (work.q, work.k, work.v)]
        attention.enter(race, work, arrays, dtype, f"qgen {dtype}")
        attention.enter(race, work, arrays, format, f"qgen {format}, {dtype} q")
    for paged in ("float16", format):
        with race.attempt(name := f"qgen {paged}, pages of {PAGE_SIZE}"):
            Pools(work, paged, batch * work.tokens).enter(race, name, [work.tokens] * batch)
    return race
