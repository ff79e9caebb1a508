"""A decoding step on the CPU, recorded once and then repeated with new tokens and lengths.

A step is up to six small launches. Between a model's layers, with cold caches, planning them takes longer than they do.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from qgen.arrays.view import View
from qgen.kvcache.parts import Part
from qgen.kvcache.pool import Pool
from qgen.ops.replay import Launches, maker
from qgen.runtime.cpu import Run

OPTIONS = frozenset({"causal", "scale", "window", "softcap", "sinks"})
MOST_TOKENS = 16


class Step:
    """`runs` wrote new tokens to `pool` and attended over `parts`. `addresses` are those of the caller's arrays."""

    def __init__(
        self, fingerprint: Hashable, runs: list[Run], addresses: list[int], pool: Pool, parts: list[Part], out: View
    ) -> None:
        self.fingerprint, self.tokens = fingerprint, out.shape[2]
        self._runs, self._parts = runs, parts  # they keep alive all that the launches read and write
        self._written = pool.tensors, pool.table
        self._make, self._address_of = maker(out)
        arrays = [{name: view for name, view in run.values.items() if isinstance(view, View)} for run in runs]
        self._starts, self._q_offsets = arrays[0]["starts"].array, arrays[2]["q_offsets"].array
        moving = [*addresses, arrays[-1]["out"].address]
        self._launches = Launches()
        for run, views in zip(runs, arrays, strict=True):
            self._launches.add(run, {name: moving.index(v.address) for name, v in views.items() if v.address in moving})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the cache lies elsewhere

    def uses_only(self, *pools: Pool) -> bool:
        used = [self._written[0], *(part.kv for part in self._parts if part.page_table is not None)]
        return all(any(tensors is pool.tensors for pool in pools) for tensors in used)

    def fits(self, pool: Pool, parts: Sequence[Part]) -> bool:
        """Whether no pool has moved since, and the same parts have tokens."""
        if pool.tensors is not self._written[0] or pool.table is not self._written[1] or len(parts) != len(self._parts):
            return False
        return all(
            new.page_table is old.page_table and (new.page_table is None or new.kv is old.kv)
            for new, old in zip(parts, self._parts, strict=True)
        )

    def repeat(self, addresses: list[int], lengths: list[int], starts: list[int], parts: Sequence[Part]) -> Any:
        """The output, or None if a launch has failed."""
        self._starts[:], self._q_offsets[:] = starts, lengths
        for new, old in zip(parts, self._parts, strict=True):
            old.located[...] = new.rows([0] * len(lengths))
        out = self._make()
        return out if self._launches.run([*addresses, self._address_of(out)]) else None
