"""Checks of the lengths and page numbers that lie on the host. Those on a GPU are left to the kernel's own guards."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qgen.errors import ArgumentError
from qgen.ir.options import ARRAYS, MAX_LENGTH, MAX_POSITION

_PAGING = ("page_table", "seq_lens", "kv_start")


def check_contents(values: Mapping[str, Any]) -> None:
    """`values` are those of an attention call, by their fields of Args."""
    lists: dict[str, list[int]] = {}
    for field, least, most in (
        ("seq_lens", 0, values["kv_len"]),
        ("kv_start", 0, MAX_LENGTH if "cache" in values else values["kv_len"]),
        ("cu_seqlens_q", 0, values["q_len"]),
        ("q_offsets", -MAX_POSITION, MAX_POSITION),
        ("kv_offsets", -MAX_POSITION, MAX_POSITION),
    ):
        if field in values and values[field].device is None:
            # For a batch of usual size, lists are quicker than NumPy's reductions.
            entries = lists[field] = values[field].numpy().tolist()
            if entries and not least <= min(entries) <= max(entries) <= most:
                at = next(i for i, entry in enumerate(entries) if not least <= entry <= most)
                raise ArgumentError(f"{ARRAYS[field][0]}[{at}] is {entries[at]}; it must be from {least} to {most}")

    if "key_blocks" in values:
        _check_lists(values, lists.get("cu_seqlens_q", []))
    if starts := lists.get("cu_seqlens_q"):
        _check_queries(starts, values["max_query_len"])
    if "page_table" in values and all(values[field].device is None for field in _PAGING if field in values):
        begins = lists.get("kv_start", [0] * len(lists["seq_lens"]))
        _check_pages(values["page_table"].numpy(), begins, lists["seq_lens"], values["pages"], values["page_size"])


def _check_lists(values: Mapping[str, Any], starts: list[int]) -> None:
    view, queries = values["key_blocks"], values["block_queries"]
    for request, (begin, end) in enumerate(itertools.pairwise(starts)):
        if view.shape[2] > 1 and end - begin > view.shape[2] * queries == values["max_query_len"]:
            raise ArgumentError(
                f"cu_seqlens_q gives request {request} {end - begin} queries; key_blocks has lists for "
                f"{values['max_query_len']}"
            )
    if view.device is None:
        entries = np.sort(view.numpy())
        repeats = (entries[..., 1:] == entries[..., :-1]) & (entries[..., 1:] >= 0)
        if repeats.any():
            *place, entry = np.argwhere(repeats)[0].tolist()
            raise ArgumentError(f"key_blocks{place} has block {entries[*place, entry]} twice; pad a list with -1")


def _check_queries(starts: list[int], most: int) -> None:
    if starts[0] != 0 or starts != sorted(starts):
        raise ArgumentError(f"cu_seqlens_q is {np.array(starts)}; it must rise from 0 and never fall")
    for request, (begin, end) in enumerate(itertools.pairwise(starts)):
        if end - begin > most:
            raise ArgumentError(f"cu_seqlens_q gives request {request} {end - begin} queries; max_query_len is {most}")


def _check_pages(table: np.ndarray[Any, Any], begins: list[int], ends: list[int], pages: int, page_size: int) -> None:
    for request, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        used = table[request, begin // page_size : -(-end // page_size)].astype(np.uint64)  # -1 becomes huge.
        if begin < end and used.max() >= pages:
            at = begin // page_size + int(np.argmax(used >= pages))
            raise ArgumentError(
                f"page_table[{request}, {at}] is {table[request, at]}; pages in use must be 0 to {pages - 1}"
            )
