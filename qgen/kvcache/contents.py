"""A cache's tokens in logical order, which says nothing of where they lay. Copies and saved files are made of this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qgen.arrays.view import View
from qgen.kvcache.allocator import Allocator, gather
from qgen.kvcache.geometry import Geometry
from qgen.kvcache.place import Place
from qgen.kvcache.request import PAGE, Request
from qgen.kvcache.state import Header, State

Array = np.ndarray[Any, Any]


class Contents(NamedTuple):
    """docs/models.md specifies each of these as a tensor of a saved cache. Only `pages` may lie on a GPU."""

    requests: Array  # [request, (length, quantized_end, hidden_begin, hidden_end, entries)]
    entries: Array  # [entry, (page, first, count)]
    unquantized: Array  # [token, KV head, byte]
    pages: View  # [page, KV head, byte]


def contents_of(state: State, to: Place) -> Contents:
    """The state must be exact. A page that requests share is there once."""
    geometry, requests = state.geometry, state.current_requests()
    tables = [request.filled for request in requests]
    table = np.concatenate([np.empty(0, PAGE), *tables])
    _, first_use, numbers = np.unique(table["address"], return_index=True, return_inverse=True)
    in_order = np.argsort(first_use)
    pages = to.allocate(len(in_order), geometry.heads, geometry.layout.head_bytes)
    gather(state.place, state.chunks, table["address"][first_use[in_order]], pages)

    tokens = [np.empty((0, geometry.heads, geometry.layout.slot_bytes), np.uint8)]
    for request in requests:
        if request.residual:
            slots = state.place.read(request.residual).swapaxes(0, 1)
            stretches = geometry.unquantized(request.quantized_end, request.length)
            tokens += [slots[slot : slot + count] for _, slot, count in stretches]
    return Contents(
        np.array([(*each[:4], len(own)) for each, own in zip(requests, tables, strict=True)], np.int64).reshape(-1, 5),
        np.stack([np.argsort(in_order)[numbers], table["first"], table["count"]], axis=1),
        np.concatenate(tokens).take(_value_bytes(geometry), axis=2),
        pages,
    )


def state_of(
    contents: Contents, geometry: Geometry, place: Place, max_bytes: int | None, limits: Sequence[int] | None = None
) -> State:
    """A state with those contents. It takes `contents.pages` over, if they lie on its device."""
    requests = [Request(*row[:4]) for row in contents.requests.tolist()]
    allocator = Allocator(State(geometry, place, Header.at(place)), requests, max_bytes)
    pages = contents.pages
    if pages.shape[0] and (pages.device != place.device or pages.address % 16):
        pages = allocator.add_chunk(pages.shape[0])
        place.copy(pages, contents.pages)
    elif pages.shape[0]:
        allocator.chunks.append(pages)

    users = np.bincount(contents.entries[:, 0], minlength=pages.shape[0])
    entries, tokens = np.split(contents.entries, np.cumsum(contents.requests[:, 4])), contents.unquantized
    for b, request in enumerate(requests):
        numbers, firsts, counts = entries[b].T
        table = np.empty(len(numbers), PAGE)
        table["address"], table["first"], table["count"] = pages.address + numbers * geometry.page_bytes, firsts, counts
        shared_end = int((firsts + counts)[users[numbers] > 1].max(initial=0))
        is_open = len(table) and shared_end < firsts[-1] + counts[-1] == request.quantized_end
        if is_open and counts[-1] % geometry.layout.block == 0:  # No crop has cut into a block, so the page goes on.
            table["count"][-1] = geometry.layout.page_tokens
        limit = limits[b] if limits else request.length
        allocator.requests[b] = request._replace(limit=limit, shared_end=shared_end, table=table)
        allocator.resize_residual(b, geometry.slots(limit))
        if residual := allocator.requests[b].residual:
            slots = np.zeros(residual.shape, np.uint8)
            for _, slot, count in geometry.unquantized(request.quantized_end, request.length):
                slots[:, slot : slot + count, _value_bytes(geometry)] = tokens[:count].swapaxes(0, 1)
                tokens = tokens[count:]
            place.write(residual, slots)
    return allocator.finish()


def copied(state: State, to: Place, max_bytes: int | None) -> State:
    """The same tokens and the same reserve, in new memory."""
    twin = state_of(contents_of(state, to), state.geometry, to, max_bytes, state.limits.tolist())
    twin.reserved = state.reserved
    return twin


def _value_bytes(geometry: Geometry) -> Array:
    """The positions of a slot's bytes that are not padding."""
    layout = geometry.layout
    return np.append(
        np.arange(layout.residual_k.row_bytes), layout.slot_v_offset + np.arange(layout.residual_v.row_bytes)
    )
