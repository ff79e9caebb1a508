"""A BlockMask as a mask function, which reads a table with an entry for each block. Kernels judge tiles by it."""

from collections.abc import Callable
from typing import Any

import torch

from qgen.errors import ArgumentError

HIDDEN, PARTIAL, FULL = range(3)
_UNBOUNDED = (1 << 30, 1 << 30)  # PyTorch's mask of one block, for any lengths, has this block size.


def mask_function(block_mask: Any, scores: tuple[int, ...]) -> Callable[..., Any]:
    """`scores` is [batch, heads, queries, keys]."""
    block_queries, block_keys = block_mask.BLOCK_SIZE
    if (block_queries, block_keys) != _UNBOUNDED and tuple(block_mask.seq_lengths) != scores[2:]:
        raise ArgumentError(
            f"block_mask was made for lengths {tuple(block_mask.seq_lengths)}, but query and key have {scores[2:]}"
        )
    table = _table(block_mask, -(-scores[3] // block_keys))
    batch, heads, rows, _ = table.shape
    if batch not in (1, scores[0]) or heads not in (1, scores[1]) or rows * block_queries < scores[2]:
        raise ArgumentError(
            f"block_mask has lists for batch {batch}, {heads} heads and {rows * block_queries} queries, but query has "
            f"{scores[:3]}; its batch and heads must each be 1 or the query's, and it must cover every query"
        )

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # A mask that does not read `h` is judged once for all heads.
        kind = table[b if batch > 1 else 0, h if heads > 1 else 0, q_idx // block_queries, kv_idx // block_keys]
        return (kind == FULL) | ((kind > HIDDEN) & block_mask.mask_mod(b, h, q_idx, kv_idx))

    return mask_mod


def _table(block_mask: Any, columns: int) -> Any:
    """[batch, heads, query blocks, columns + 1]. Unused entries go to the spare column, so the host never waits."""
    lists = [(PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_indices is not None:
        lists.append((FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    table = block_mask.kv_indices.new_zeros((*block_mask.kv_num_blocks.shape, columns + 1), dtype=torch.int8)
    for kind, counts, blocks in lists:
        entries = torch.arange(blocks.shape[-1], out=blocks.new_empty(blocks.shape[-1]))
        is_used = (entries < counts[..., None]) & (blocks >= 0)
        table.scatter_(-1, torch.where(is_used, blocks, columns).clamp(max=columns).long(), kind)
    return table.view(*[1] * (4 - table.ndim), *table.shape)
