"""Decode, prefill and quantize on a GPU: qgen beside PyTorch's kernels, FlashInfer and a plain copy.

Quick calls are replayed as CUDA graphs, so that Python's time is in nobody's figure. A contender that fails becomes a
note, and a failure of qgen's also sets the exit status.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from benchmarking import Attention, Race, Report, argument_parser, copied, to_numpy

import qgen
from qgen.runtime.cuda import cuda_backend

FORMATS = ("float16", "affine8_g64", "fp8_e4m3", "affine4_g64", "affine4_t64", "nvfp4", "q4_0", "affine2_g64")
CALLS_IN_A_GRAPH = 8
failures: list[str] = []


@contextlib.contextmanager
def attempt(race: Race, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        race.notes.append(f"{name} did not run: {type(error).__name__}: {str(error)[:300]}")
        if name.startswith("qgen"):
            failures.append(name)


def replayed(call: Callable[[], Any], count: int) -> Callable[[], Any]:
    """Of a call on CuPy's arrays."""
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        call()
        stream.begin_capture()
        try:
            results = [call() for _ in range(count)]
        finally:
            graph = stream.end_capture()
    return lambda: (graph.launch(stream), results[-1], call)[1]


def replayed_by_torch(call: Callable[[], Any], count: int) -> Callable[[], Any]:
    import torch

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call() for _ in range(count)]
    return lambda: (graph.replay(), results[-1], call)[1]


def torch_forms(work: Attention, q: Any, k: Any, v: Any, packed: list[qgen.QTensor]) -> dict[str, Callable[[], Any]]:
    import torch
    from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

    q, k, v = map(torch.from_dlpack, (q, k, v))
    rows = q if work.causal else q.reshape(len(q), work.kv_heads, -1, work.dim)  # folded, so K and V are read once
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=work.causal, enable_gqa=work.causal)
    flex, block_mask = torch.compile(flex_attention.flex_attention, dynamic=False), None
    if work.causal:
        block_mask = flex_attention.create_block_mask(lambda b, h, i, j: j <= i, None, None, work.queries, work.tokens)
    tensors = [
        copied(tensor, lambda part: torch.from_dlpack(part.view("i4") if part.dtype == "u4" else part))
        for tensor in packed
    ]

    def through(backend: Any) -> Any:
        with sdpa_kernel(backend):
            return sdpa(rows, k, v)

    def flashinfer() -> Any:
        import flashinfer

        if work.causal:
            out = flashinfer.single_prefill_with_kv_cache(
                q[0].transpose(0, 1), k[0], v[0], causal=True, kv_layout="HND"
            )
            return out.transpose(0, 1)[None]
        decode = partial(flashinfer.single_decode_with_kv_cache, kv_layout="HND", use_tensor_cores=True)
        return torch.stack([decode(q[b, :, 0], k[b], v[b]) for b in range(len(q))])

    return {
        "SDPA flash": partial(through, SDPBackend.FLASH_ATTENTION),
        "SDPA cuDNN": partial(through, SDPBackend.CUDNN_ATTENTION),
        "dequantize, then SDPA": lambda: sdpa(rows, *map(qgen.dequantize, tensors)),
        "FlashInfer": flashinfer,
        "FlexAttention": lambda: flex(q, k, v, block_mask=block_mask, enable_gqa=True),
    }


def add_copy(race: Race, source: Any, count: int) -> None:
    """Half the bytes are read and half are written."""
    to = cupy.empty(source.shape, source.dtype)
    call = replayed(lambda: (to.__setitem__(..., source), to)[1], count)
    last = source.reshape(-1)[-64:].get()
    race.add("plain copy", call, last, 0, role="limit", output=lambda out: finished(out).reshape(-1)[-64:],
             nbytes=2 * source.nbytes, repeats=count)  # fmt: skip


def finished(out: Any) -> Any:
    cupy.cuda.Device().synchronize()
    return out


def attention_race(work: Attention, batch: int, formats: tuple[str, ...], count: int) -> Race:
    race = Race(f"{'prefill' if work.causal else 'decode'}, B={batch}, {work.tokens:,} tokens", partial(finished, None))
    q, k, v = (cupy.concatenate([cupy.asarray(x.astype("f2"))] * batch) for x in (work.q, work.k, work.v))
    check = {"output": lambda out: work.sample(to_numpy(finished(out)[-1:])), "repeats": count}

    def size(nbytes: int) -> dict[str, float]:
        return {"flops": batch * work.flops} if work.causal else {"nbytes": nbytes}

    for format in formats:
        with attempt(race, f"qgen {format}"):
            packed = [qgen.quantize(values, format) for values in (k, v)]
            expected = work.true(*(copied(tensor[-1:, -1:], to_numpy) for tensor in packed))
            call = replayed(partial(qgen.attention, q, *packed, causal=work.causal), count)
            race.add(f"qgen {format}", call, expected, 2e-3, **check, **size(sum(each.nbytes for each in packed)))
    if not work.causal:
        add_copy(race, k, count)
    with attempt(race, "PyTorch"):
        import torch

        assert torch.cuda.is_available(), "this build of PyTorch sees no GPU"
        for name, call in torch_forms(work, q, k, v, [qgen.quantize(x, "affine8_g64") for x in (k, v)]).items():
            with attempt(race, name):
                timed = replayed_by_torch(call, count)
                race.add(name, timed, work.expected, 2e-2, role="peer", **check, **size(2 * k.nbytes))
    return race


def quantize_race(rows: int, copies: int) -> Race:
    race = Race(f"quantize [{rows * copies}, 1, 576]", partial(finished, None))
    values = np.random.default_rng(0).standard_normal((rows, 1, 576), np.float32).astype("f2")
    x = cupy.concatenate([cupy.asarray(values)] * copies)
    for format, tolerance in (("fp8_e4m3", 0.04), ("kvfp4", 0.13)):
        with attempt(race, f"qgen {format}"):
            packed = qgen.quantize(x, format)
            out, nbytes = qgen.dequantize(packed), x.nbytes + packed.nbytes
            race.add(f"qgen to {format}", partial(qgen.quantize, x, format, out=packed), values, tolerance,
                     output=lambda result: qgen.dequantize(result[-rows:]), nbytes=nbytes)  # fmt: skip
            race.add(f"qgen from {format}", partial(qgen.dequantize, packed, out=out), values, tolerance,
                     output=lambda result: result[-rows:], nbytes=nbytes)  # fmt: skip
    add_copy(race, x, 1)
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at sizes that the simulator can run")
    arguments = parser.parse_args()
    if arguments.rehearse:
        arguments.rounds = 1
        races = [
            lambda: attention_race(Attention(4, 1, 128, 1, 128, ()), 2, FORMATS[:2], 1),
            lambda: attention_race(Attention(4, 1, 128, 32, 32, ()), 1, FORMATS[:1], 1),
            lambda: quantize_race(4, 2),
        ]
    else:
        races = [
            lambda: attention_race(Attention(32, 8, 128, 1, 32768, ()), 8, FORMATS, CALLS_IN_A_GRAPH),
            lambda: attention_race(Attention(32, 8, 128, 2048, 2048, ()), 8, ("float16", "affine4_g64"), 1),
            lambda: quantize_race(2868672 // 446, 446),
        ]
    with Report.from_arguments(arguments, cuda_backend(None).device_name) as report:
        for make in races:
            report.add(make().run(report.rounds))
    sys.exit(bool(failures))
