"""Prints the CUDA decode kernel's warp instructions per KV byte for every family of formats, as Markdown."""

import argparse
import itertools

from qgen import AttentionSpec
from qgen.runtime.select import backend_named
from qgen.tuning import static
from qgen.tuning.workload import Workload

FORMATS = (
    "same as q", "affine8_g64", "affine6_g64", "affine5_g64", "affine4_g64", "affine3_g64", "affine2_g64",
    "affine4_t64", "affine2_t32", "int8", "fp8_e4m3", "fp8_e5m2", "fp8_block128", "mxfp8", "mxfp4", "nvfp4", "kvfp4",
    "q8_0", "q4_0", "q4_1", "rot4", "rot3", "rot2",
)  # fmt: skip
COLUMNS = [(dtype, paged) for paged in (False, True) for dtype in ("float16", "bfloat16")]
GQA = (4, 8)  # A column shows the worse of these.


def row(format: str, target: str) -> list[str]:
    codes, conflicts = [], []
    for (dtype, paged), gqa in itertools.product(COLUMNS, GQA):
        kv = dtype if format == "same as q" else format
        spec = AttentionSpec(head_dim=128, gqa=gqa, dtype=dtype, k_format=kv, v_format=kv, paged=paged)
        workload = Workload.typical(spec, backend_named(f"sim:{target}"), "decode", {})
        schedule = static.legal_schedules(workload)[0]
        code, counted = static.read_machine_code(workload, schedule), static.simulate(workload, schedule)
        assert code.mma_per_trip == counted.simulated_mma_per_trip, "SASS and the simulator disagree on the loop"
        codes.append(code)
        conflicts.append(counted.bank_conflict_share)
    counts = [code.instructions_per_kv_byte for code in codes]
    return [
        format if format == "same as q" else f"`{format}`",
        *(f"{max(counts[at : at + len(GQA)]):.3f}" for at in range(0, len(counts), len(GQA))),
        f"{max(code.registers for code in codes)}",
        f"{max(code.spill_bytes for code in codes)}",
        f"{max(conflicts):.1%}",
        f"{min(code.bytes_in_flight for code in codes) / 1024:.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--target", default="sm_90")
    arguments = parser.parse_args()
    headings = ["format", *(dtype + ", paged" * paged for dtype, paged in COLUMNS)]
    headings += ["registers", "spills", "conflicts", "KiB in flight"]
    print("| " + " | ".join(headings) + " |\n|" + "---|" * len(headings))
    for format in arguments.formats:
        print("| " + " | ".join(row(format, arguments.target)) + " |", flush=True)
