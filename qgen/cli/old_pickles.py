"""Reads the Kernels and KVCaches that qgen 0.1 pickled, and pickles them as this version does."""

import operator
import pickle
from io import BufferedReader, BytesIO
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import qgen
from qgen.kvcache import io
from qgen.kvcache.contents import Array
from qgen.kvcache.geometry import Geometry
from qgen.ops import kernel


class Record:
    """It stands for an object whose class has changed or gone, and keeps that object's arguments and fields."""

    arguments: tuple[Any, ...] = ()  # Protocols 0 and 1 do not call __new__.
    if TYPE_CHECKING:

        def __getattr__(self, field: str) -> Any: ...

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)


class Kernel(Record):
    stands_for = qgen.Kernel

    def __reduce__(self) -> tuple[Any, ...]:
        added = {name: value for name, value in vars(self).items() if name not in KERNEL_FIELDS}
        return kernel._unpickle, (type(self), self.spec, self.target), added


def current_kernel(cls: type[Kernel], spec: qgen.AttentionSpec, target: str) -> Kernel:
    """A kernel that needs no upgrade passes through, and is not compiled."""
    record = cls()
    record.__setstate__({"spec": spec, "target": target})
    return record


class Pool(Record):
    def rows(self, b: int, begin: int, end: int, part: Any) -> Array:
        """The bytes [KV head, row, byte] that a part of K or of V has for those slots of request b."""
        part = part if isinstance(part, np.ndarray) else part.get()
        tokens_in_a_row = self.page_size // part.shape[2]
        slots = np.arange(begin, end, tokens_in_a_row)
        rows = part[self.table[b, slots // self.page_size], :, slots % self.page_size // tokens_in_a_row]
        return np.ascontiguousarray(rows.swapaxes(0, 1)).view(np.uint8)


class KVCache(Record):
    """A request was (length, runs, dropped). A run was (begin, end, shift), and lay from slot begin + shift on."""

    stands_for = qgen.KVCache

    def __reduce__(self) -> tuple[Any, ...]:
        metadata = io.metadata_of(vars(self) | {"max_bytes": None})
        geometry = qgen.KVCache(**io.settings_of(metadata), batch=0)._keeper.state.geometry
        layout, requests = geometry.layout, []
        entries: list[tuple[int, int, int]] = []
        pages: list[Array] = []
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
        cache = type(self).stands_for._restored(metadata, tensors, *self._place.arguments)
        vars(cache).update({name: value for name, value in vars(self).items() if name not in CACHE_FIELDS})
        return cache.__reduce__()

    def _page(self, geometry: Geometry, b: int, slot: int, count: int) -> Array:
        layout = geometry.layout
        page = np.zeros((self.kv_heads, layout.head_bytes), np.uint8)
        for tensor, each, start in zip(
            self._sealed.tensors, (layout.k, layout.v), (0, layout.page_v_offset), strict=True
        ):
            for name in each.parts((count,)):
                rows = self._sealed.rows(b, slot, slot + count, getattr(tensor, name)).reshape(self.kv_heads, -1)
                page[:, start + each.buffer_offsets((layout.page_tokens,))[name] :][:, : rows.shape[1]] = rows
        return page


def current_cache(cls: type[KVCache], *stored: Any) -> qgen.KVCache:
    """A cache that needs no upgrade passes through."""
    return cls.stands_for._restored(*stored)


KERNEL_FIELDS = {"arguments", "spec", "target", "_variant", "_settled", "_replays", "_choose", "_machine"}
CACHE_FIELDS = {
    "arguments",
    "_block",
    "_place",
    "_caller",
    "_requests",
    "_step",
    "_last_fingerprint",
    "_sealed",
    "_plain",
}
FORMER = {
    ("qgen.kvcache.cache", "KVCache"): KVCache,
    ("qgen.kvcache.cache", "_unpickle"): current_cache,
    ("qgen.kvcache.pool", "Pool"): Pool,
    ("qgen.kvcache.place", "Place"): Record,
    ("qgen.kvcache.request", "Request"): Record,
    ("qgen.kvcache.request", "Run"): Record,
    ("qgen.ops.pages", "PageWriter"): Record,
    ("qgen.ops.kernel", "Kernel"): Kernel,
    ("qgen.ops.kernel", "_unpickle"): current_kernel,
    ("qgen.ops.replay", "Replays"): Record,
    ("qgen.codegen.plan", "choose_default"): Record,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = FORMER.get((module, name)) or super().find_class(module, name)
        for stand_in in (Kernel, KVCache):
            if isinstance(found, type) and issubclass(found, stand_in.stands_for):  # It is a user's subclass.
                return type(name, (stand_in,), {"stands_for": found})
        return found


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A pickle may hold a class itself, as in a `partial`. It gets the real one again."""
        if not (isinstance(value, type) and issubclass(value, (Kernel, KVCache))):
            return NotImplemented
        return operator.getitem, ((value.stands_for,), 0)


def upgraded(file: BufferedReader) -> bytes:
    """A file may hold several pickles, one after another."""
    pickles = BytesIO()
    while not pickles.tell() or file.peek(1):
        Pickler(pickles).dump(Unpickler(file).load())
    return pickles.getvalue()
