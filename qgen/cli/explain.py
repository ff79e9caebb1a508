"""`qgen explain`."""

from dataclasses import asdict, replace

from qgen.cli.output import AsJson, print_json, print_table, show_bytes, show_seconds
from qgen.cli.tune import describe
from qgen.cli.variant import Phase, VariantFlags
from qgen.errors import ArgumentError
from qgen.ir.cards import CARDS
from qgen.ir.target import CUDA_ARCHS
from qgen.runtime.select import backend_named
from qgen.tuning import static
from qgen.tuning.workload import Workload


def explain(variant: VariantFlags, phase: Phase = "decode", as_json: AsJson = False) -> None:
    """Say what a CUDA kernel uses and which limit binds it, with no GPU. The default target is sm_90."""
    target = replace(variant, target=variant.target or "sm_90").machine()
    if not target.is_cuda:
        raise ArgumentError(f"--target is {variant.target!r}; explain reads CUDA kernels: {', '.join(CUDA_ARCHS)}")
    workload = Workload.typical(variant.spec(), backend_named(f"sim:{target}"), phase, variant.options())
    schedule, card = static.legal_schedules(workload)[0], CARDS[target.arch]
    code, counted = static.read_machine_code(workload, schedule), static.simulate(workload, schedule)
    if as_json:
        print_json({"target": str(target), **asdict(code), **asdict(counted), "card": card.name, "bound": code.bound})
        return

    facts = {
        "registers": f"{code.registers}",
        "spills": show_bytes(code.spill_bytes),
        "shared memory": show_bytes(code.shared_bytes),
        "occupancy": f"{code.occupancy:.0%}, {code.blocks_per_sm} blocks on an SM",
        "blocks": f"{code.blocks} for {card.sms} SMs",
        "in flight on an SM": code.bytes_in_flight and show_bytes(code.bytes_in_flight),
        "main loop, SASS": code.instructions_per_trip and f"{code.instructions_per_trip}, {code.mma_per_trip} HMMA",
        "instructions per KV byte": code.instructions_per_kv_byte and f"{code.instructions_per_kv_byte:.3f}",
        "main loop, PTX run": f"{counted.ptx_instructions_per_trip:.0f}, {counted.simulated_mma_per_trip:.0f} mma",
        "bytes read per KV byte": f"{counted.bytes_read_per_kv_byte:.2f}",
        "bank conflicts": f"{counted.bank_conflict_share:.1%} of shared memory's passes",
    }
    print(f"{describe(schedule)}, for {target}\n{workload.queries} queries over {workload.tokens:,} tokens\n")
    print_table(("", ""), [(name, text) for name, text in facts.items() if text], text_columns=2)
    limits = ", ".join(f"{limit} {show_seconds(seconds)}" for limit, seconds in code.estimated_seconds.items())
    print(f"\nEstimate for the {card.name}, not a measurement: bound by {code.bound} ({limits}).")
