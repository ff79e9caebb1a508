"""PyTorch's kernels and FlashInfer, on the same memory as qgen's CuPy arrays."""

from functools import cache, partial
from typing import Any

import qgen

from ..attention import Attention, copied
from ..race import Call


def import_torch() -> Any:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this build of PyTorch sees no GPU")
    return torch


def as_tensors(tensor: qgen.QTensor) -> Any:
    from_dlpack = import_torch().from_dlpack
    return copied(tensor, lambda part: from_dlpack(part.view("i4") if part.dtype == "u4" else part))


def replayed(call: Call, count: int) -> Call:
    torch = import_torch()
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        results = [call() for _ in range(count)]
    results[-1].fill_(float("nan"))
    return lambda: (graph.replay(), results[-1], call)[1]


def forms(work: Attention, *arrays: Any) -> dict[str, Call]:
    """Of CuPy's q, k and v. Each sets itself up in its first call, so that a failure is its own."""
    torch = import_torch()
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = map(torch.from_dlpack, arrays)
    rows = q if work.causal else q.reshape(len(q), work.kv_heads, -1, work.dim)  # folded, so K and V are read once
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=work.causal, enable_gqa=work.causal)
    packed = cache(lambda: [as_tensors(qgen.quantize(values, "affine8_g64")) for values in arrays[1:]])

    def through(backend: Any) -> Any:
        with sdpa_kernel(backend):
            return sdpa(rows, k, v)

    def flashinfer() -> Any:
        import flashinfer

        if work.causal:
            prefill = partial(flashinfer.single_prefill_with_kv_cache, causal=True, kv_layout="HND")
            return torch.stack([prefill(q[b].transpose(0, 1), k[b], v[b]) for b in range(len(q))]).transpose(1, 2)
        decode = partial(flashinfer.single_decode_with_kv_cache, kv_layout="HND", use_tensor_cores=True)
        return torch.stack([decode(q[b, :, 0], k[b], v[b]) for b in range(len(q))])

    @cache
    def flex() -> Call:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        sizes = None, None, work.queries, work.tokens
        mask = create_block_mask(lambda b, h, i, j: j <= i, *sizes) if work.causal else None
        return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask, enable_gqa=True)

    return {
        "SDPA flash": partial(through, SDPBackend.FLASH_ATTENTION),
        "SDPA cuDNN": partial(through, SDPBackend.CUDNN_ATTENTION),
        "dequantize, then SDPA": lambda: sdpa(rows, *map(qgen.dequantize, packed())),
        "FlashInfer": flashinfer,
        "FlexAttention": lambda: flex()(),
    }
