"""Checks of the lengths and page numbers that lie on the host. Those on a GPU are left to the kernel's own guards."""

import numpy as np

from qgen.arrays.view import View
from qgen.errors import ArgumentError


def check_contents(
    arrays: dict[str, View], q_len: int, kv_len: int, pages: int, page_size: int, max_position: int
) -> None:
    lists: dict[str, list[int]] = {}
    for name, least, most in (
        ("seq_lens", 0, kv_len),
        ("kv_start", 0, kv_len),
        ("cu_seqlens_q", 0, q_len),
        ("q_offsets", -max_position, max_position),
        ("kv_offsets", -max_position, max_position),
    ):
        if name in arrays and arrays[name].device is None:
            # Lists: for a batch of usual size, NumPy's fixed costs would exceed a small kernel's time.
            values = lists[name] = arrays[name].numpy().tolist()
            if values and not least <= min(values) <= max(values) <= most:
                at = next(i for i, value in enumerate(values) if not least <= value <= most)
                argument = name.replace("offsets", "offset")
                raise ArgumentError(f"{argument}[{at}] is {values[at]}; it must be from {least} to {most}")

    starts = lists.get("cu_seqlens_q")
    if starts and (starts[0] != 0 or starts != sorted(starts)):
        raise ArgumentError(
            f"cu_seqlens_q is {np.array(starts)}; it must rise from 0 to q's {q_len} queries and never fall"
        )

    table = arrays.get("page_table")
    if table is not None and table.device is None and all(n in lists for n in ("seq_lens", "kv_start") if n in arrays):
        entries = table.numpy()
        for request, length in enumerate(lists["seq_lens"]):
            start = lists["kv_start"][request] if "kv_start" in lists else 0
            used = entries[request, start // page_size : -(-length // page_size)]
            # As unsigned, a negative entry is a huge one.
            if start < length and used.astype(np.uint64).max() >= pages:
                at = start // page_size + int(np.argmax(used.astype(np.uint64) >= pages))
                raise ArgumentError(
                    f"page_table[{request}, {at}] is {entries[request, at]}; pages in use must be 0 to {pages - 1}"
                )
