"""`qgen run`."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import typer

import qgen
from qgen.cli.output import AsJson, print_json, print_table, progress, show_bytes, show_seconds
from qgen.cli.variant import VariantFlags, why_no_gpu
from qgen.errors import BackendUnavailableError
from qgen.ir.dtypes import NUMPY
from qgen.ir.layout import misfit
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime import nvrtc
from qgen.runtime.backend import Backend
from qgen.runtime.cuda import CudaBackend
from qgen.runtime.select import backend_named
from qgen.runtime.stopwatch import seconds_per_call

DECODE_TOKENS, SIMULATED_TOKENS = 32768, 300
_CHECKED_QUERIES = 16
# A cache is timed over enough copies to outgrow the processor's own caches, unless it is tiny.
_ROTATED_BYTES, _MAX_COPIES = 128 << 20, 16


@dataclass(frozen=True)
class Workload:
    batch: int
    kv_heads: int
    queries: int
    tokens: int
    variant: VariantFlags  # of which only the head size, the GQA ratio and the dtype matter

    @cached_property
    def qkv(self) -> list[np.ndarray[Any, Any]]:
        heads = self.kv_heads
        shapes = [(heads * self.variant.gqa, self.queries), (heads, self.tokens), (heads, self.tokens)]
        return [self._normal(seed, *shape) for seed, shape in enumerate(shapes)]

    def _normal(self, seed: int, heads: int, length: int) -> np.ndarray[Any, Any]:
        """Drawing every value would take longer than all else, so each head is the same stream from a later start."""
        width, count = self.variant.head_dim, self.batch * heads
        stream = np.random.default_rng(seed).standard_normal(length * width + count, np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(
            stream.astype(NUMPY[self.variant.spec().dtype]), length * width
        )
        return windows[:count].copy().reshape(self.batch, heads, length, width)


@dataclass(frozen=True)
class Result:
    backend: str
    k_format: str
    v_format: str
    tokens: int
    cache_bytes: int
    error: float
    bound: float
    seconds: float | None  # the simulator is not timed
    gb_per_s: float | None


def run(
    variant: VariantFlags,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help=f"Cached tokens: {DECODE_TOKENS}, or {SIMULATED_TOKENS} in the simulator."),
    ] = None,
    queries: Annotated[int, typer.Option(min=1, help="Query tokens.")] = 1,
    batch: Annotated[int, typer.Option(min=1, help="Requests.")] = 1,
    kv_heads: Annotated[int, typer.Option(min=1, help="KV heads.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Generate, compile and run attention, check it against the reference, and time it.

    With no format named, it runs 4-bit, 8-bit and unquantized caches.
    """
    variants = [variant] if (variant.kv, variant.k, variant.v) != (None, None, None) else _three_sizes(variant)
    for each in variants:
        each.spec()
    backend, notes = backend_named(variant.backend_name()), []
    tokens = tokens or (SIMULATED_TOKENS if _is_simulated(backend) else DECODE_TOKENS)
    workload = Workload(batch, kv_heads, queries, tokens, variants[0])
    jobs = [(backend, workload, each) for each in variants]
    if variant.target is None and backend.name == "cpu":
        notes.append(f"No GPU was used: {why_no_gpu()}.")
        try:
            nvrtc.version()
            short = Workload(1, min(kv_heads, 2), min(queries, 40), min(tokens, SIMULATED_TOKENS), variants[0])
            jobs += [(backend_named("sim:sm_90"), short, each) for each in variants]
        except BackendUnavailableError as error:
            notes.append(f"The CUDA kernels were not checked in the simulator: {error}.")

    with progress() as bar:
        results = [_measure(*job) for job in bar.track(jobs, description="Compiling and running")]
    machine = backend.device_name + ("" if backend.target.is_cuda else f", {backend.processors} threads")
    if as_json:
        sizes = {"batch": batch, "q_heads": kv_heads * variant.gqa, "kv_heads": kv_heads, "queries": queries}
        sizes |= {"head_dim": variant.head_dim}
        print_json({"machine": machine, **sizes, "results": [asdict(result) for result in results], "notes": notes})
    else:
        print(f"{machine}\nq is {variant.dtype} {list(workload.qkv[0].shape)}, over {kv_heads} KV heads\n")
        print_table(("back end", "format", "tokens", "cache", "error", "time", "GB/s"), map(_cells, results), 2)
        print("\nError is relative L2 against the float64 reference, on the first and last KV heads.", *notes, sep="\n")
    if wrong := [result for result in results if not result.error <= result.bound]:
        typer.echo(f"qgen: {len(wrong)} results are beyond the error bound of {wrong[0].bound:g}", err=True)
        raise typer.Exit(1)


def _three_sizes(variant: VariantFlags) -> list[VariantFlags]:
    """4 bits, 8 bits and q's own dtype, in the largest usual group that fits the head."""
    group = next((n for n in (64, 32) if not misfit(qgen.formats.get(f"affine4_g{n}"), variant.head_dim)), 16)
    return [replace(variant, kv=name) for name in (f"affine4_g{group}", f"affine8_g{group}", variant.dtype)]


def _is_simulated(backend: Backend) -> bool:
    return backend.name.startswith("sim")


def _measure(backend: Backend, workload: Workload, variant: VariantFlags) -> Result:
    spec, options = variant.spec(), variant.options()
    q, keys, values = map(backend.cupy.asarray, workload.qkv) if isinstance(backend, CudaBackend) else workload.qkv
    k, v = _stored(keys, str(spec.k_format), backend), _stored(values, str(spec.v_format), backend)
    attend: Callable[..., Any] = partial(qgen.attention, q, backend=backend.name, **options)
    error = _error(attend(k, v), q, k, v, options)

    cache_bytes, seconds, gb_per_s = k.nbytes + v.nbytes, None, None
    if not _is_simulated(backend):
        copies = min(math.ceil(_ROTATED_BYTES / cache_bytes), _MAX_COPIES)
        caches = [(k, v), *([_moved(each, lambda part: part.copy()) for each in (k, v)] for _ in range(copies - 1))]
        seconds = seconds_per_call([partial(attend, *cache) for cache in caches], backend)
        seen = min(1, (variant.window + workload.queries - 1) / workload.tokens) if variant.window else 1
        gb_per_s = cache_bytes * seen / seconds / 1e9
    formats = k.format.name, v.format.name
    return Result(backend.name, *formats, workload.tokens, cache_bytes, error, BOUNDS[spec.dtype], seconds, gb_per_s)


def _stored(values: Any, format: str, backend: Backend) -> qgen.QTensor:
    if format == values.dtype.name:
        return qgen.QTensor(format, values)
    if _is_simulated(backend):  # for so few tokens the reference is quicker than a compile
        return qgen.reference.quantize(values, format)
    return qgen.quantize(values, format, backend=backend.name)


def _moved(tensor: qgen.QTensor, move: Callable[[Any], Any]) -> qgen.QTensor:
    parts = (None if part is None else move(part) for part in (tensor.codes, tensor.scales, tensor.biases))
    return qgen.QTensor(tensor.format, *parts)


def _on_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def _error(out: Any, q: Any, k: qgen.QTensor, v: qgen.QTensor, options: dict[str, Any]) -> float:
    """The reference is slow, so it gets the newest queries of the first and the last KV head."""
    (batch, kv_heads, *_), gqa = k.shape, q.shape[1] // k.shape[1]
    ours, theirs = [], []
    for b, head in {(0, 0), (batch - 1, kv_heads - 1)}:
        rows = np.s_[b : b + 1, head * gqa : (head + 1) * gqa, -_CHECKED_QUERIES:]
        cache = (_moved(tensor[b : b + 1, head : head + 1], _on_host) for tensor in (k, v))
        ours.append(_on_host(out)[rows])
        theirs.append(qgen.reference.attention(_on_host(q)[rows], *cache, **options))
    return relative_error(ours, theirs)


def _cells(result: Result) -> tuple[str, ...]:
    return (
        result.backend,
        " / ".join(dict.fromkeys((result.k_format, result.v_format))),
        f"{result.tokens:,}",
        show_bytes(result.cache_bytes),
        f"{result.error:.1e}",
        show_seconds(result.seconds) if result.seconds else "-",
        f"{result.gb_per_s:.1f}" if result.gb_per_s else "-",
    )
