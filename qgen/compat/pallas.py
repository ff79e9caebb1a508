"""The reference for JAX Pallas's paged attention."""

from typing import Any

from qgen.arrays.qtensor import QTensor
from qgen.compat.axes import shaped
from qgen.errors import ArgumentError
from qgen.ops.attention import attention


def grouped_query_attention_reference(
    queries: Any, k_pages: Any, v_pages: Any, seq_lens: Any, soft_cap: float | None = None, backend: str | None = None
) -> Any:
    """JAX's: queries [B, Hq, D] over k and v [B, Hkv, L, D], at scale 1. Each is an array or int8 (weight, scales)."""
    q = shaped("queries", queries, "batch", "heads", "head_dim").array
    k, v = (_int8_or_plain(name, pages) for name, pages in (("k_pages", k_pages), ("v_pages", v_pages)))
    return attention(q[:, :, None], k, v, scale=1.0, seq_lens=seq_lens, softcap=soft_cap, backend=backend)[:, :, 0]


def _int8_or_plain(argument: str, pages: Any) -> Any:
    if not isinstance(pages, tuple | list):
        return pages
    if len(pages) != 2:
        raise ArgumentError(f"{argument} has {len(pages)} parts; it must be an array or a pair (weight, scales)")
    return QTensor("int8", *pages)
