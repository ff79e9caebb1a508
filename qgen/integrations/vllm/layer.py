"""One layer's work on vLLM's pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import qgen
from qgen.integrations.vllm.storage import PAGE_UNIT, Packing

# The lengths of a batch's longest request that can lead to different kernels.
_QUERY_COUNTS = (*range(1, 34), 64, 128, 256)


@dataclass
class Batch:
    """A step's requests, in vLLM's own arrays. One that only pads has a length of 0, and repeats the last offset."""

    page_table: torch.Tensor
    seq_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor
    max_query_len: int


class PagedLayer:
    """Writes and attends, reading nothing back, so both can be captured once they have run on the same cache.

    `packing` is None for unquantized pages, in which a token's K lies before its V. `sinks` is read at every call,
    since vLLM loads it after it has made the layer.
    """

    def __init__(
        self,
        packing: Packing | None,
        head_sizes: tuple[int, int],
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self._packing, self._head_sizes, self._alibi_slopes = packing, head_sizes, alibi_slopes
        options = {"causal": True, "scale": scale, "window": window, "softcap": softcap, "sinks": sinks}
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._cache: torch.Tensor | None = None
        self._pools: Sequence[Any] = ()

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
        """Padding has the slot -1, or lies past the end of `slots`."""
        if (tokens := slots.shape[0]) < k.shape[0]:
            k, v = k[:tokens], v[:tokens]
        k_pool, v_pool = self._bind(cache)
        qgen.write_kv(k, v, k_pool, v_pool, slots)

    def attend(self, q: torch.Tensor, cache: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        """The rows of `out` that belong to no request become zeros."""
        k_pool, v_pool = self._bind(cache)
        qgen.attention(q, k_pool, v_pool, out=out, out_dtype=out.dtype, **vars(batch), **self._options)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def warm_up(self, heads: int, kv_heads: int, dtype: torch.dtype, cache_dtype: torch.dtype, device: Any) -> None:
        """Compiles the layer's kernels by running them on a page of its own, so that no request waits for one."""
        sizes, most = self._head_sizes, _QUERY_COUNTS[-1]
        width = sum(self._packing.token_bytes(sizes) if self._packing else sizes)
        cache = torch.zeros((1, kv_heads, PAGE_UNIT, width), dtype=cache_dtype, device=device)
        k, v = (torch.zeros((1, kv_heads, size), dtype=dtype, device=device) for size in sizes)
        q, out = (torch.zeros((most, heads, size), dtype=dtype, device=device) for size in sizes)
        zeros = torch.zeros(2, dtype=torch.int32, device=device)
        self.write(k, v, cache, zeros[:1].long())
        for queries in _QUERY_COUNTS:
            self.attend(q, cache, Batch(zeros[None], zeros[:1], zeros, queries), out)

    def _bind(self, cache: torch.Tensor) -> Sequence[Any]:
        """After capturing its graphs, vLLM gives a layer a shorter view of the cache. What they read must stay."""
        if cache is not self._cache:
            packing, sizes = self._packing, self._head_sizes
            self._pools = packing.pools(cache, sizes) if packing else cache.split(sizes, dim=-1)
            if self._alibi_slopes is not None and "alibi_slopes" not in self._options:
                self._options["alibi_slopes"] = torch.tensor(self._alibi_slopes, dtype=torch.float32).to(cache.device)
            self._cache = cache
        return self._pools
