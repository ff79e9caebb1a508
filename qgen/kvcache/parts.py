"""One of the places where a cache's tokens lie, in attention's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qgen.kvcache.place import Place, raw
from qgen.kvcache.request import Run


@dataclass(slots=True)
class Part:
    """One run of each request's tokens, within k and v."""

    kv: Sequence[Any]
    page_table: Any
    slots: int
    runs: Sequence[Run]

    def rows(self, kv_offsets: Sequence[int]) -> list[tuple[int, int, int]]:
        """Each request's seq_lens, kv_start and kv_offset."""
        return [
            (end + shift, begin + shift, offset - shift) if begin < end else (0, 0, 0)
            for (begin, end, shift), offset in zip(self.runs, kv_offsets, strict=True)
        ]

    def locate(self, kv_offsets: Sequence[int]) -> dict[str, Any]:
        seq_lens, kv_start, kv_offset = np.array(self.rows(kv_offsets), np.int64).reshape(-1, 3).T
        return {"seq_lens": seq_lens, "kv_start": kv_start, "kv_offset": kv_offset, "page_table": self.page_table}

    def by_slot(self, array: Any, place: Place) -> Any:
        """A mask or a bias [B, H, Lq, positions], with the slots in place of the positions."""
        if array.shape[3] <= 1:
            return array if array.shape[3] else place.empty((*array.shape[:3], 1), array.dtype.name)
        positions = np.arange(self.slots) - np.array([run.shift for run in self.runs], np.int64)[:, None]
        requests = np.arange(len(self.runs))[:, None] % array.shape[0]
        gathered = raw(array)[place.upload(requests), :, :, place.upload(positions.clip(0, array.shape[3] - 1))]
        return gathered.view(array.dtype).transpose(0, 2, 3, 1)
