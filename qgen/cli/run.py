"""`qgen run`."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import typer

import qgen
from qgen.cli.output import AsJson, print_json, print_table, progress, show_bytes, show_seconds
from qgen.cli.variant import MAX_KV_HEADS, MAX_REQUESTS, MAX_TOKENS, VariantFlags, why_no_gpu
from qgen.errors import BackendUnavailableError
from qgen.ir.layout import misfit
from qgen.reference.accuracy import BOUNDS
from qgen.runtime import nvrtc
from qgen.runtime.select import backend_named
from qgen.runtime.simulated import SimulatedBackend
from qgen.tuning.workload import Workload

DECODE_TOKENS, SIMULATED_TOKENS = 32768, 300


@dataclass(frozen=True)
class Result:
    backend: str
    k_format: str
    v_format: str
    tokens: int
    cache_bytes: int
    error: float
    bound: float
    seconds: float | None  # The simulator is not timed.
    gb_per_s: float | None


def run(
    variant: VariantFlags,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_TOKENS, help=f"Cached tokens: {DECODE_TOKENS}, or {SIMULATED_TOKENS} in the simulator."
        ),
    ] = None,
    queries: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="Query tokens.")] = 1,
    batch: Annotated[int, typer.Option(min=1, max=MAX_REQUESTS, help="Requests.")] = 1,
    kv_heads: Annotated[int, typer.Option(min=1, max=MAX_KV_HEADS, help="KV heads.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Generate, compile and run attention, check it against the reference, and time it.

    With no format named, it runs 4-bit, 8-bit and unquantized caches.
    """
    variants = [variant] if (variant.kv, variant.k, variant.v) != (None, None, None) else _three_sizes(variant)
    specs, options = [each.spec() for each in variants], variant.options()
    backend, notes = backend_named(variant.backend_name()), []
    tokens = tokens or (SIMULATED_TOKENS if isinstance(backend, SimulatedBackend) else DECODE_TOKENS)
    jobs = [(spec, backend, queries, tokens, batch, kv_heads) for spec in specs]
    if variant.target is None and backend.name == "cpu":
        notes.append(f"No GPU was used: {why_no_gpu()}.")
        try:
            nvrtc.version()
            short = min(queries, 40), min(tokens, SIMULATED_TOKENS), 1, min(kv_heads, 2)
            jobs += [(spec, backend_named("sim:sm_90"), *short) for spec in specs]
        except BackendUnavailableError as error:
            notes.append(f"The CUDA kernels were not checked in the simulator: {error}.")

    with progress() as bar:
        results = [_measure(Workload(*job, options)) for job in bar.track(jobs, description="Compiling and running")]
    machine = backend.device_name + ("" if backend.target.is_cuda else f", {backend.processors} threads")
    if as_json:
        sizes = {"batch": batch, "q_heads": kv_heads * variant.gqa, "kv_heads": kv_heads, "queries": queries}
        sizes |= {"head_dim": variant.head_dim}
        print_json({"machine": machine, **sizes, "results": [asdict(result) for result in results], "notes": notes})
    else:
        q_shape = [batch, kv_heads * variant.gqa, queries, variant.head_dim]
        print(f"{machine}\nq is {variant.dtype} {q_shape}, over {kv_heads} KV heads\n")
        print_table(("back end", "format", "tokens", "cache", "error", "time", "GB/s"), map(_cells, results), 2)
        print("\nError is relative L2 against the float64 reference, on the first and last KV heads.", *notes, sep="\n")
    if wrong := [result for result in results if not result.error <= result.bound]:
        typer.echo(f"qgen: {len(wrong)} results are beyond the error bound of {wrong[0].bound:g}", err=True)
        raise typer.Exit(1)


def _three_sizes(variant: VariantFlags) -> list[VariantFlags]:
    """4 bits, 8 bits and q's own dtype, in the largest usual group that fits the head."""
    channels = math.gcd(variant.head_dim, variant.v_head_dim or 0)
    group = next((n for n in (64, 32) if not misfit(qgen.formats.get(f"affine4_g{n}"), channels)), 16)
    return [replace(variant, kv=name) for name in (f"affine4_g{group}", f"affine8_g{group}", variant.dtype)]


def _measure(workload: Workload) -> Result:
    error, seconds, gb_per_s = workload.error(), None, None
    if not isinstance(workload.backend, SimulatedBackend):
        seconds, window = workload.seconds(), workload.options["window"]
        seen = min(1, (window + workload.queries - 1) / workload.tokens) if window else 1
        gb_per_s = workload.cache_bytes * seen / seconds / 1e9
    (_, k, v), bound = workload.arrays, BOUNDS[workload.spec.dtype]
    formats = k.format.name, v.format.name
    return Result(
        workload.backend.name, *formats, workload.tokens, workload.cache_bytes, error, bound, seconds, gb_per_s
    )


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
