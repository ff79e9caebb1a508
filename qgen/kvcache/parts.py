"""Attention over a cache whose tokens lie in several places: one call for each, and a merge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qgen.arrays.libraries import view_of_values
from qgen.errors import ArgumentError
from qgen.kvcache.place import Place, raw
from qgen.kvcache.request import Run
from qgen.ops.attention import attention
from qgen.ops.merge import merge


@dataclass(slots=True)
class Part:
    """One run of each request's tokens, within k and v."""

    kv: Sequence[Any]
    page_table: Any
    slots: int
    runs: Sequence[Run]
    located: Any = None  # `rows`, as the kernel has read them

    def rows(self, kv_offsets: Sequence[int]) -> list[tuple[int, int, int]]:
        """Each request's seq_lens, kv_start and kv_offset."""
        return [
            (end + shift, begin + shift, offset - shift) if begin < end else (0, 0, 0)
            for (begin, end, shift), offset in zip(self.runs, kv_offsets, strict=True)
        ]

    def locate(self, kv_offsets: Sequence[int]) -> dict[str, Any]:
        self.located = np.array(self.rows(kv_offsets), np.int64).reshape(-1, 3)
        seq_lens, kv_start, kv_offset = self.located.T
        return {"seq_lens": seq_lens, "kv_start": kv_start, "kv_offset": kv_offset, "page_table": self.page_table}

    def by_slot(self, array: Any, place: Place) -> Any:
        """A mask or a bias [B, H, Lq, positions], with the slots in place of the positions."""
        if array.shape[3] <= 1:
            return array if array.shape[3] else place.empty((*array.shape[:3], 1), array.dtype.name)
        positions = np.arange(self.slots) - np.array([run.shift for run in self.runs], np.int64)[:, None]
        requests = np.arange(len(self.runs))[:, None] % array.shape[0]
        gathered = raw(array)[place.upload(requests), :, :, place.upload(positions.clip(0, array.shape[3] - 1))]
        return gathered.view(array.dtype).transpose(0, 2, 3, 1)


def attend_parts(
    q: Any, parts: list[Part], keys: int, kv_offsets: Sequence[int], place: Place, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """The output, the LSE, and each query's weights over `keys` positions if `options` ask for any."""
    form, out_dtype = options.pop("return_weights", None), options.pop("out_dtype", None) or q.dtype
    dense = {name: _dense(name, options.pop(name), q, keys, place) for name in ("mask", "bias") if name in options}
    options |= {"return_lse": True, "return_weights": form, "backend": place.backend}
    results = []
    for part in parts:
        by_slot = {name: part.by_slot(array, place) for name, array in dense.items()}
        k, v = part.kv
        results.append(attention(q, k, v, out_dtype="float32", **part.locate(kv_offsets), **by_slot, **options))
        options.pop("sinks", None)
    outs, lses, *its_weights = zip(*results, strict=True)
    out, lse = merge(outs, lses, out_dtype=out_dtype, backend=place.backend)
    if not form:
        return out, lse, None

    xp, queries = place.module, slice(None) if form == "all" else slice(-1, None)
    weights = xp.zeros((*lse[:, :, queries].shape, keys), np.float32)
    for part, part_lse, by_slot in zip(parts, lses, its_weights[0], strict=True):
        share = xp.exp(part_lse - xp.where(lse == -np.inf, np.float32(0), lse))[:, :, queries, None]
        by_slot = by_slot if form == "all" else by_slot[:, :, None]
        for b, (begin, end, shift) in enumerate(part.runs):
            if begin < end:
                weights[b, :, :, begin:end] = by_slot[b, :, :, begin + shift : end + shift] * share[b]
    return out, lse, weights


def _dense(argument: str, given: Any, q: Any, keys: int, place: Place) -> Any:
    view, full = view_of_values(argument, given), (*q.shape[:3], keys)
    shape = (1,) * (4 - len(view.shape)) + view.shape
    if len(shape) > 4 or any(size not in (1, wanted) for size, wanted in zip(shape, full, strict=True)):
        raise ArgumentError(f"{argument} has shape {view.shape}; it must broadcast to {full}")
    return place.adopt(view if view.device is None else place.check(argument, view)).reshape(shape)
