"""`qgen explain`."""

import re
from dataclasses import asdict, replace
from typing import Annotated

import typer

from qgen.cli.output import AsJson, print_json, print_table, show_bytes, show_schedule, show_seconds
from qgen.cli.variant import MAX_REQUESTS, MAX_TOKENS, Phase, VariantFlags
from qgen.errors import ArgumentError
from qgen.ir.cards import CARDS
from qgen.ir.target import CUDA_ARCHS
from qgen.runtime.select import backend_named
from qgen.tuning import static
from qgen.tuning.estimate import estimate
from qgen.tuning.workload import Workload

_MAX_KV_HEADS = 256


def explain(
    variant: VariantFlags,
    phase: Phase = "decode",
    lengths: Annotated[
        str | None, typer.Option(help="The keys of each decoding request, as in 131072,1024x63.", metavar="LIST")
    ] = None,
    kv_heads: Annotated[int, typer.Option(min=1, max=_MAX_KV_HEADS, help="KV heads.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Say what a CUDA kernel uses and which limit binds it, with no GPU. The default target is sm_90."""
    target = replace(variant, target=variant.target or "sm_90").machine()
    if not target.is_cuda:
        raise ArgumentError(f"--target is {variant.target!r}; explain reads CUDA kernels: {', '.join(CUDA_ARCHS)}")
    workload = Workload.typical(variant.spec(), backend_named(f"sim:{target}"), phase, variant.options())
    workload = replace(workload, kv_heads=kv_heads)
    if lengths is not None and phase != "decode":
        raise ArgumentError(f"--lengths describes a decoding batch; it does not go with --phase {phase}")
    batch = [workload.tokens] if lengths is None else parse_lengths(lengths)
    schedule, card = static.legal_schedules(workload)[0], CARDS[target.arch]
    found = estimate(workload, schedule, batch)
    code, counted, tile = found.code, found.counted, found.tile
    if as_json:
        estimates = {
            "card": card.name,
            "estimated_tile_clocks": {"issue": tile.issue, "tensor cores": tile.tensor, "shared memory": tile.shared},
            "estimated_ceiling_tflops": tile.ceiling_tflops,
            "estimated_seconds": found.seconds,
            "estimated_tflops": found.tflops,
            "bound": found.bound,
        }
        print_json({"target": str(target), **asdict(code), **asdict(counted), **estimates})
        return

    loop, product = ("consumer's loop", "HGMMA") if schedule.is_wgmma else ("main loop", "HMMA")
    mma = "" if schedule.is_wgmma else f", {counted.simulated_mma_per_trip:.0f} mma"
    facts = {
        "registers": f"{code.registers}",
        "spills": show_bytes(code.spill_bytes),
        "shared memory": show_bytes(code.shared_bytes),
        "occupancy": f"{code.occupancy:.0%}, {code.blocks_per_sm} blocks on an SM",
        "launches": f"{code.launches}",
        "blocks": f"{code.blocks} for {card.sms} SMs",
        "imbalance": code.imbalance and f"{code.imbalance:.2f} times an equal share of keys, on the busiest SM",
        "in flight on an SM": code.bytes_in_flight and show_bytes(code.bytes_in_flight),
        f"{loop}, SASS": code.instructions_per_trip and f"{code.instructions_per_trip}, {code.mma_per_trip} {product}",
        "producer's loop, SASS": code.producer_instructions_per_trip and f"{code.producer_instructions_per_trip}",
        "instructions per KV byte": code.instructions_per_kv_byte and f"{code.instructions_per_kv_byte:.3f}",
        "main loop, PTX run": f"{counted.ptx_instructions_per_trip:.0f}{mma}",
        "bytes read per KV byte": f"{counted.bytes_read_per_kv_byte:.2f}",
        "bank conflicts": f"{counted.bank_conflict_share:.1%} of shared memory's passes",
    }
    requests = f" in {len(batch):,} requests" if len(batch) > 1 else ""
    print(f"{show_schedule(schedule)}, for {target}")
    print(f"{workload.queries * len(batch):,} queries over {sum(batch):,} tokens{requests}\n")
    print_table(("", ""), [(name, text) for name, text in facts.items() if text], text_columns=2)
    limits = ", ".join(f"{limit} {show_seconds(seconds)}" for limit, seconds in found.seconds.items())
    print(f"\nEstimate for the {card.name}, not a measurement: bound by {found.bound} ({limits}).")
    print(
        f"A tile takes an estimated {tile.issue:,.0f} clocks of issue, {tile.tensor:,.0f} of the tensor cores and "
        f"{tile.shared:,.0f} of shared memory: a ceiling of {tile.ceiling_tflops:,.0f} TFLOP/s."
    )


def parse_lengths(text: str) -> list[int]:
    lengths: list[int] = []
    for item in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,12})(?:x([0-9]{1,12}))?\s*", item)
        if not found:
            raise ArgumentError(
                f"--lengths has {item!r}; each item must be KEYS or KEYSxREQUESTS, as in 131072,1024x63"
            )
        keys, requests = int(found[1]), int(found[2] or 1)
        if keys > MAX_TOKENS or not 1 <= requests <= MAX_REQUESTS - len(lengths):
            raise ArgumentError(
                f"--lengths has {item!r}; there may be 1 to {MAX_REQUESTS:,} requests, of at most 2**30 keys each"
            )
        lengths += [keys] * requests
    if not any(lengths):
        raise ArgumentError(f"--lengths is {text!r}; some request must have keys")
    return lengths
