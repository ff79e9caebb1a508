"""Rewrites a pickle from qgen 0.1 that holds a Kernel or a KVCache, so that this version loads it.

Unpickling runs code, so give it only files that you trust.
"""

import argparse
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np

import qgen
from qgen.files import write_atomically
from qgen.kvcache import io
from qgen.kvcache.geometry import Geometry


class Record:
    """It stands for an object whose class has changed or gone, and keeps that object's arguments and fields."""

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)


class Kernel(Record):
    def __reduce__(self) -> tuple[Any, ...]:
        return qgen.Kernel, (self.spec, self.target)


class Pool(Record):
    def rows(self, b: int, begin: int, end: int, part: Any) -> np.ndarray:
        """The bytes [KV head, row, byte] that a part of K or of V has for those slots of request b."""
        part = part if isinstance(part, np.ndarray) else part.get()
        tokens_in_a_row = self.page_size // part.shape[2]
        slots = np.arange(begin, end, tokens_in_a_row)
        rows = part[self.table[b, slots // self.page_size], :, slots % self.page_size // tokens_in_a_row]
        return np.ascontiguousarray(rows.swapaxes(0, 1)).view(np.uint8)


class KVCache(Record):
    """A request was (length, runs, dropped). A run was (begin, end, shift), and lay from slot begin + shift on."""

    def __reduce__(self) -> tuple[Any, ...]:
        metadata = io.metadata_of(vars(self) | {"max_bytes": None})
        geometry = qgen.KVCache(**io.settings_of(metadata), batch=0)._keeper.state.geometry
        layout, requests, entries, pages = geometry.layout, [], [], []
        unquantized = [
            np.empty((self.kv_heads, 0, layout.residual_k.row_bytes + layout.residual_v.row_bytes), np.uint8)
        ]
        for b, request in enumerate(self._requests):
            length, runs, dropped = request.arguments
            quantized_end, before = geometry.keep_first, len(entries)
            for begin, quantized_end, shift in (run.arguments for run in runs):
                for first in range(begin, quantized_end, layout.page_tokens):
                    if first + (count := min(layout.page_tokens, quantized_end - first)) > dropped:
                        entries.append((len(pages), first, count))
                        pages.append(self._page(geometry, b, first + shift, count))
            requests.append((length, quantized_end, 0, dropped, len(entries) - before))
            for first, _, count in geometry.unquantized(quantized_end, length):
                k_and_v = [self._plain.rows(b, first, first + count, each.codes) for each in self._plain.tensors]
                unquantized.append(np.concatenate(k_and_v, axis=2))
        tensors = {
            "requests": np.array(requests, np.int64).reshape(-1, 5),
            "entries": np.array(entries, np.int64).reshape(-1, 3),
            "unquantized": np.concatenate(unquantized, axis=1).swapaxes(0, 1),
            "pages": np.array(pages, np.uint8).reshape(-1, self.kv_heads, layout.head_bytes),
        }
        cache = qgen.KVCache._restored(metadata, tensors, *self._place.arguments)
        vars(cache).update({name: value for name, value in vars(self).items() if name not in GONE})
        return cache.__reduce__()

    def _page(self, geometry: Geometry, b: int, slot: int, count: int) -> np.ndarray:
        layout = geometry.layout
        page = np.zeros((self.kv_heads, layout.head_bytes), np.uint8)
        for tensor, each, start in zip(
            self._sealed.tensors, (layout.k, layout.v), (0, layout.page_v_offset), strict=True
        ):
            for name in each.parts((count,)):
                rows = self._sealed.rows(b, slot, slot + count, getattr(tensor, name)).reshape(self.kv_heads, -1)
                page[:, start + each.buffer_offsets((layout.page_tokens,))[name] :][:, : rows.shape[1]] = rows
        return page


GONE = {"arguments", "_block", "_place", "_caller", "_requests", "_step", "_last_fingerprint", "_sealed", "_plain"}
FORMER = {
    ("qgen.kvcache.cache", "KVCache"): KVCache,
    ("qgen.kvcache.pool", "Pool"): Pool,
    ("qgen.kvcache.place", "Place"): Record,
    ("qgen.kvcache.request", "Request"): Record,
    ("qgen.kvcache.request", "Run"): Record,
    ("qgen.ops.pages", "PageWriter"): Record,
    ("qgen.ops.kernel", "Kernel"): Kernel,
    ("qgen.ops.replay", "Replays"): Record,
    ("qgen.codegen.plan", "choose_default"): Record,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return FORMER.get((module, name)) or super().find_class(module, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path, help="it must not exist yet")
    arguments = parser.parse_args()
    if arguments.new.exists():
        parser.error(f"{arguments.new} exists")
    try:
        with arguments.old.open("rb") as file:
            write_atomically(arguments.new, pickle.dumps(Unpickler(file).load()))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        parser.exit(2, f"{arguments.old} cannot be upgraded: {type(error).__name__}: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
