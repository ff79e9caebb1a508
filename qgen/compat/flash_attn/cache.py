"""Where the requests of `flash_attn_with_kvcache` lie in the caller's cache, and where their new tokens go."""

import numbers
from typing import Any

import numpy as np

from qgen.compat.flash_attn.tensors import Arrays, Indices, check_block_table
from qgen.errors import ArgumentError
from qgen.ir import validate
from qgen.ir.options import MAX_LENGTH


class Requests:
    """A cache without a block table is a pool too, in which each row is one page.

    `new` tokens will be appended to each request. Rotary embedding, if any, allows at most `rotary_limit` before them.
    """

    def __init__(
        self,
        arrays: Arrays,
        pool_shape: tuple[int, ...],
        new: int,
        rotary_limit: int | None,
        cache_seqlens: Any,
        cache_batch_idx: Any,
        cache_leftpad: Any,
        block_table: Any,
    ) -> None:
        self._arrays, self._new, batch = arrays, new, arrays.like.shape[0]
        self._pages, _, self._page_size, _ = pool_shape
        self.table, capacity, table = None, self._page_size, None
        if block_table is not None:
            if cache_batch_idx is not None:
                raise ArgumentError("cache_batch_idx does not go with block_table; index the table's rows instead")
            table = arrays.indices("block_table", block_table, batch, "max_blocks")
            self.table, capacity = table.array, capacity * table.array.shape[1]
        elif cache_batch_idx is not None:
            rows = arrays.indices("cache_batch_idx", cache_batch_idx, batch)
            rows.check(self._pages - 1, f"as the cache has {self._pages} rows")
            self.table = rows.array[:, None]
        elif self._pages < batch:
            raise ArgumentError(f"k_cache has {self._pages} rows, but q has batch size {batch}")

        if cache_seqlens is None or isinstance(cache_seqlens, numbers.Integral):
            given = capacity if cache_seqlens is None else cache_seqlens
            length = validate.integer("cache_seqlens", given, 0, MAX_LENGTH)
            lengths = Indices("cache_seqlens", arrays.full((batch,), length), np.full(batch, length))
        else:
            lengths = arrays.indices("cache_seqlens", cache_seqlens, batch)
        if new > capacity:
            raise ArgumentError(f"k has {new} tokens, but the cache holds {capacity} for each request")
        most = capacity - new
        lengths.check(most, f"as the cache holds {capacity} tokens for each request, and {new} are new")
        if rotary_limit is not None:
            lengths.check(most := min(most, rotary_limit), "or rotary_cos has no row for a new position")

        self.starts, self.lengths, self.ends, least = None, lengths.array, lengths.array, 0
        starts: Any = 0
        if cache_leftpad is not None:
            pads = arrays.indices("cache_leftpad", cache_leftpad, batch)
            pads.check(capacity if lengths.host is None else lengths.host, "as cache_seqlens counts the padding too")
            self.starts, least, starts = pads.array, pads.array, pads.host
        if table:
            ends = None if lengths.host is None else lengths.host + new
            check_block_table(table, starts, ends, self._pages, self._page_size)
        if new or rotary_limit is not None or cache_leftpad is not None:
            # On a GPU, a request that does not fit gets a length of -1, which writes nothing and gives NaN.
            fits = (self.lengths >= least) & (self.lengths <= most)
            if self.starts is not None:
                fits &= self.starts >= 0
            self.ends = arrays.xp.where(fits, self.lengths + new, -1)

    def positions(self, count: int) -> Any:
        """[B, count]: those that follow the cached tokens."""
        return self.lengths[:, None] + self._arrays.arange(count)

    def slots(self) -> Any:
        """`write_kv`'s, for all new tokens."""
        arrays, size, positions = self._arrays, self._page_size, self.positions(self._new)
        pages, blocks = arrays.arange(len(positions))[:, None], positions // size
        if self.table is not None:
            pages = arrays.cast(self.table[pages, blocks.clip(0, self.table.shape[1] - 1)], "int64")
        is_valid = (self.ends >= 0)[:, None] & (pages >= 0) & (pages < self._pages)
        slots = arrays.xp.where(is_valid, (pages - blocks) * size + positions, -1).reshape(-1)
        if (host := arrays.on_host(slots)) is not None and len(np.unique(host)) < len(host):
            raise ArgumentError("cache_batch_idx or block_table sends two new tokens to one place in the cache")
        return slots
