"""The launch that ends a KVCache's step: it stores the new tokens, quantizes aged ones and advances the lengths."""

from functools import lru_cache

from qgen.codegen.conversion import CUDA_THREADS, conversion_of
from qgen.codegen.plan import Launch, Module
from qgen.codegen.render import render
from qgen.codegen.signature import Field, Signature, scalar
from qgen.codegen.variant import Problem, Variant
from qgen.ir.cache_layout import CacheLayout
from qgen.ir.target import Target

_BLOCKS_PER_SM = 4  # Every block checks every request's step, so their number must not grow with the batch.
_TASK_HEADS = scalar("task_heads", "int", "A task serves this many KV heads.")


def _tile_rows(cache: CacheLayout) -> int:
    return max(cache.block, 64)


@lru_cache(maxsize=1024)
def _module(cache: CacheLayout, fields: tuple[Field, ...], target: Target) -> Module:
    signature = Signature(fields, (_TASK_HEADS,) if target.is_cuda else ())
    k = conversion_of(cache.k, cache.residual_k.format.name, target, encodes=True)
    v = conversion_of(cache.v, cache.residual_v.format.name, target, encodes=True)
    source = render(
        "cuda/append.cu" if target.is_cuda else "cpu/append.cpp",
        target=target,
        signature=signature,
        cache=cache,
        k=k,
        v=v,
        conversions=[k, v],
        tile_rows=_tile_rows(cache),
        block_threads=CUDA_THREADS,
    )
    return Module("append", source, signature, exact=True)


def plan_append(variant: Variant, problem: Problem, target: Target) -> Launch:
    """Blocks take common/append.h's tasks in turn, so the grid decides only the speed."""
    assert variant.cache
    module = _module(variant.cache, variant.fields, target)
    if not target.is_cuda:
        return Launch(module, module.name)
    batch, heads, most_blocks = problem.batch, problem.kv_heads, _BLOCKS_PER_SM * problem.processors
    task_heads = max(min(-(-batch * heads // most_blocks), heads), 1)
    later_tiles = max(problem.new_len - 1, 0) // _tile_rows(variant.cache)
    tasks = (batch + later_tiles * (1 if problem.ragged else batch)) * -(-heads // task_heads)
    grid = max(min(tasks, most_blocks), 1), 1, 1
    return Launch(module, module.name, grid, CUDA_THREADS, scalars={"task_heads": task_heads})
