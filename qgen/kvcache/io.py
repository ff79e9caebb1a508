"""A saved cache: one safetensors file, which docs/models.md specifies. A pickle holds the same settings and tensors."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from qgen.arrays.libraries import view_of
from qgen.errors import ArgumentError, FileError
from qgen.files import replacing
from qgen.ir import spec_json
from qgen.ir.dtypes import ITEMSIZE
from qgen.ir.format import Format
from qgen.kvcache import policy_json
from qgen.kvcache.contents import Array, Contents, contents_of
from qgen.kvcache.geometry import MAX_TOKENS, Geometry
from qgen.kvcache.place import Place
from qgen.kvcache.policy import KVPolicy
from qgen.kvcache.state import State

FORMAT, VERSION = "qgen.KVCache", "1"
_SIZES = ("kv_heads", "head_dim", "v_head_dim", "dtype", "page_size", "max_bytes")


def metadata_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """`settings` are the arguments of KVCache, but for the batch and the device."""
    data = {name: settings[name] for name in _SIZES} | {"policy": vars(settings["policy"])}
    return {"format": FORMAT, "version": VERSION, "settings": json.dumps(data, default=Format._to_data)}


def check_version(metadata: Mapping[str, str], readable: str) -> None:
    if metadata.get("version") != readable:
        raise ArgumentError(f"it has version {metadata.get('version')}; this qgen reads {readable}, so upgrade qgen")


def settings_of(metadata: Mapping[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise ArgumentError("its metadata does not say that it is a qgen.KVCache")
    check_version(metadata, VERSION)
    try:
        data = spec_json.parse(metadata["settings"], "its settings")
        return {name: data[name] for name in _SIZES} | {"policy": KVPolicy(**policy_json.arguments_of(data["policy"]))}
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"its settings are damaged: {error!r}") from None


def tensors_of(state: State) -> dict[str, Array]:
    contents = contents_of(state, Place.named("cpu", None))
    _clear_unused(contents, state.geometry)
    return contents._asdict() | {"pages": contents.pages.numpy()}


def _clear_unused(contents: Contents, geometry: Geometry) -> None:
    """Slots that no token has, and padding, may hold what a released request left there."""
    layout, pages = geometry.layout, contents.pages.numpy()
    counts = np.zeros(len(pages), np.int64)
    np.maximum.at(counts, contents.entries[:, 0], contents.entries[:, 2])
    for count in np.unique(counts).tolist():
        is_used = np.zeros(layout.head_bytes, bool)
        for each, start in ((layout.k, 0), (layout.v, layout.page_v_offset)):
            offsets = each.buffer_offsets((layout.page_tokens,))
            for name, (shape, dtype) in each.parts((count,)).items():
                is_used[start + offsets[name] :][: int(np.prod(shape)) * ITEMSIZE[dtype]] = True
        if not is_used.all():
            pages[np.ix_(counts == count, np.arange(geometry.heads), ~is_used)] = 0


def write(path: Any, metadata: dict[str, str], tensors: dict[str, Array]) -> None:
    with saving(path) as temporary:
        safetensors.numpy.save_file(tensors, temporary, metadata)


@contextlib.contextmanager
def saving(path: Any) -> Iterator[Path]:
    """A temporary file, which becomes `path` once it is whole."""
    try:
        with replacing(checked_path(path)) as temporary:
            yield temporary
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"the cache cannot be saved as {path}: {error}") from None


def read(path: Any) -> tuple[dict[str, str], dict[str, Array]]:
    try:
        with safetensors.safe_open(checked_path(path), "np") as file:
            metadata = file.metadata() or {}
            settings_of(metadata)  # A foreign file may be huge.
            names = file.keys()
            if odd := {file.get_slice(name).get_dtype() for name in names} - {"I64", "U8"}:
                raise ArgumentError(f"it has a tensor of {min(odd)}")
            return metadata, {name: file.get_tensor(name) for name in names}
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error}") from None
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"it is cut short, or is no safetensors file ({error})") from None


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"path is {path!r}; it must be a file's name or a Path")
    return Path(path)


def check_contents(tensors: Mapping[str, Array], geometry: Geometry) -> Contents:
    """Kernels trust a cache's tables, so nothing may pass that the cache's own methods could not have made."""
    layout = geometry.layout
    forms = {
        "requests": ("int64", (5,)),
        "entries": ("int64", (3,)),
        "unquantized": ("uint8", (geometry.heads, layout.residual_k.row_bytes + layout.residual_v.row_bytes)),
        "pages": ("uint8", (geometry.heads, layout.head_bytes)),
    }
    found = {name: (str(tensor.dtype), tensor.shape[1:]) for name, tensor in tensors.items()}
    if found != forms:
        raise ArgumentError(f"its tensors have rows of {found}; its settings need {forms}")
    pages = view_of("pages", np.ascontiguousarray(tensors["pages"]))
    contents = Contents(tensors["requests"], tensors["entries"], tensors["unquantized"], pages)
    sizes, (numbers, firsts, counts) = contents.requests[:, 4], contents.entries.T
    if (sizes < 0).any() or sum(sizes.tolist()) != len(numbers):
        raise ArgumentError("its requests do not add up to its entries")
    fits = (numbers >= 0) & (numbers < pages.shape[0]) & (counts > 0) & (counts <= layout.page_tokens)
    if not (fits & (firsts >= geometry.keep_first) & (firsts < MAX_TOKENS)).all():
        raise ArgumentError("an entry lies outside its pages")
    unquantized, tables = 0, np.split(contents.entries, np.cumsum(sizes))
    for b, (length, quantized_end, hidden_begin, hidden_end, _) in enumerate(contents.requests.tolist()):
        _, firsts, counts = tables[b].T
        begins, ends = np.r_[geometry.keep_first, firsts + counts], np.r_[firsts, quantized_end]  # These are its holes.
        if not (
            geometry.keep_first <= quantized_end <= max(length, geometry.keep_first)
            and length <= min(quantized_end + geometry.ring, MAX_TOKENS)
            and (0 <= hidden_begin < hidden_end <= length or hidden_begin == hidden_end == 0 <= length)
            and ((begins == ends) | ((hidden_begin <= begins) & (begins < ends) & (ends <= hidden_end))).all()
        ):
            raise ArgumentError(f"request {b}'s lengths and entries do not agree")
        unquantized += sum(count for _, _, count in geometry.unquantized(quantized_end, length))
    if unquantized != len(contents.unquantized):
        raise ArgumentError(f"it has {len(contents.unquantized)} unquantized tokens; its lengths need {unquantized}")
    return contents
