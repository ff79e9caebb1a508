"""Attention over a cache that is split between processes."""

from typing import Any

import torch
import torch.distributed as distributed

from qgen.errors import ArgumentTypeError
from qgen.ops.attention import attention
from qgen.ops.merge import merge


def sharded_attention(
    q: Any, k: Any, v: Any, *, group: Any = None, sinks: Any = None, return_lse: bool = False, **options: Any
) -> Any:
    """`qgen.attention` over keys split between the ranks of `group`. Each passes the same q, and its own k and v.

    Ranks exchange only outputs and LSEs, so where positions matter each must say where its keys lie (`kv_offset`) and
    where the queries do (`q_offset`). Every rank gets the whole result.
    """
    for name in ("return_weights", "out"):
        if options.get(name) is not None:
            raise ArgumentTypeError(f"sharded_attention takes no {name}")
    positional = ("causal", "window", "alibi_slopes", "score_mod", "mask_mod")
    if needy := [name for name in positional if options.get(name) is not None and options[name] is not False]:
        for name in ("q_offset", "kv_offset"):
            if options.get(name) is None:
                raise ArgumentTypeError(f"{needy[0]} needs {name}: no rank knows how many keys the others hold")
    out_dtype = options.pop("out_dtype", None) or q.dtype
    sinks = sinks if distributed.get_rank(group) == 0 else None
    out, lse = attention(q, k, v, sinks=sinks, return_lse=True, out_dtype="float32", **options)
    ours = torch.cat([out, lse[..., None]], dim=-1)
    everyones = [torch.empty_like(ours) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(everyones, ours, group=group)
    outs, lses = [part[..., :-1] for part in everyones], [part[..., -1] for part in everyones]
    merged = merge(outs, lses, out_dtype=out_dtype, backend=options.get("backend"))
    return merged if return_lse else merged[0]
