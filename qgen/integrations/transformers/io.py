"""A model's saved cache: one safetensors file, which docs/models.md specifies."""

import json
from typing import Any

import safetensors
import safetensors.torch
import torch
from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from qgen.errors import ArgumentError, ArgumentTypeError, FileError
from qgen.integrations.transformers.identity import Identity
from qgen.integrations.transformers.layers import (
    DequantizingLayer,
    HybridLayer,
    IndexedLayer,
    Layer,
    Stateless,
    states_of,
)
from qgen.ir import spec_json, validate
from qgen.kvcache.cache import KVCache
from qgen.kvcache.geometry import MAX_TOKENS
from qgen.kvcache.io import check_version, checked_path, saving
from qgen.kvcache.place import Place
from qgen.kvcache.policy import KVPolicy

FORMAT, VERSION = "qgen.ModelCache", "1"
_KINDS = {
    "attention": Layer, "dequantizing": DequantizingLayer, "indexed": IndexedLayer, "hybrid": HybridLayer,
    "recurrent": LinearAttentionLayer, "stateless": Stateless,
}  # fmt: skip


def write(path: Any, layers: list[Any], identity: Identity | None) -> None:
    attending = [layer for layer in layers if isinstance(layer, Layer)]
    if len({layer._length for layer in attending}) != 1:
        raise ArgumentError("the cache's layers hold different numbers of tokens, as after a forward pass that failed")
    entries, tensors = [], {} if attending[0]._real is None else {"attention_mask": attending[0]._real}
    for index, layer in enumerate(layers):
        entry, own = _stored(layer)
        entries.append(entry)
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in own.items()}
    settings = {"model": identity, "length": attending[0]._length, "layers": entries}
    metadata = {"format": FORMAT, "version": VERSION, "settings": json.dumps(settings)}
    with saving(path) as temporary:
        safetensors.torch.save_file({name: each.contiguous() for name, each in tensors.items()}, temporary, metadata)


def _stored(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    kind = next(kind for base in type(layer).__mro__ for kind, each in _KINDS.items() if each is base)
    entry: dict[str, Any] = {"kind": kind}
    tensors = {}
    if isinstance(layer, Layer):
        (policy,) = json.loads(KVPolicy.layers_to_json([layer.policy]))["layers"]
        entry |= {"policy": policy, "sliding_window": layer.sliding_window, "window": layer._window}
        entry |= {"freed": layer._freed, "croppable": layer._croppable}
        if layer.cache is not None:
            entry["cache"], arrays = layer.cache._stored()
            tensors = {f"cache.{name}": torch.from_numpy(array) for name, array in arrays.items()}
    if isinstance(layer, DequantizingLayer):
        entry["is_latent"] = layer.is_latent
    states = states_of(layer)
    if isinstance(layer, LinearAttentionLayer):
        for index, size in layer.conv_kernel_size.items():
            if size is not None:  # A layer that records its past holds more columns than its kernel, or fewer.
                states[f"conv.{index}"] = torch.nn.functional.pad(states[f"conv.{index}"], (size, 0))[..., -size:]
        entry["started"] = list(layer.has_previous_state.values())
    states = {name: state.detach().to("cpu", copy=True) for name, state in states.items()}
    return entry | {"states": sorted(states)}, tensors | states


def read(path: Any, device: Any, backend: str | None) -> tuple[list[Any], Identity | None]:
    number = Place.named(device, backend).device
    place, name = torch.device("cpu" if number is None else f"cuda:{number}"), checked_path(path)
    try:
        with safetensors.safe_open(name, "pt") as file:
            return _restored(file, place, backend)
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error}") from None
    except safetensors.SafetensorError as error:
        cause = f"it is cut short, or is no safetensors file, or lacks a tensor ({error})"
    except (ArgumentError, ArgumentTypeError) as error:
        cause = str(error)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"its settings are damaged: {error!r}"
    raise ArgumentError(f"{path} is not a model's cache that qgen can load: {cause}")


def _restored(file: Any, device: Any, backend: str | None) -> tuple[list[Any], Identity | None]:
    metadata, names = file.metadata() or {}, file.keys()
    if metadata.get("format") != FORMAT:
        raise ArgumentError(f"its metadata gives its format as {metadata.get('format')}, and not {FORMAT}")
    check_version(metadata, VERSION)
    settings = spec_json.parse(metadata["settings"], "its settings")
    length, layers = validate.integer("length", settings["length"], 0, MAX_TOKENS), []
    real = file.get_tensor("attention_mask").clone() if "attention_mask" in names else None
    if real is not None and (real.dtype != torch.bool or real.shape[1:] != (length,)):
        raise ArgumentError(f"its attention_mask is not bool [batch, {length}]")

    for index, entry in enumerate(settings["layers"]):
        kind, prefix = _KINDS[entry["kind"]], f"layers.{index}."
        if kind is IndexedLayer and not hasattr(cache_utils, "DynamicCompressedLayer"):
            raise ArgumentError("it has an indexer's keys, which need a later version of transformers")
        if issubclass(kind, Layer):
            layer = kind(*KVPolicy.layers_from_json(json.dumps({"layers": [entry["policy"]]})), backend)
            start = f"{prefix}cache."
            arrays = {
                each.removeprefix(start): file.get_tensor(each).numpy() for each in names if each.startswith(start)
            }
            if "cache" in entry:
                layer.cache, layer.is_initialized = KVCache._restored(entry["cache"], arrays, device, backend), True
            _restore_columns(layer, entry, length, real)
        else:
            layer = kind()
        states = {name: file.get_tensor(prefix + name).to(device, copy=True) for name in entry["states"]}
        if isinstance(layer, DequantizingLayer):
            layer.is_latent = bool(entry["is_latent"])
        if isinstance(layer, IndexedLayer):
            for name, state in states.items():
                stream, key = name.split(".", 1)
                layer.streams[stream][key] = state
        if entry["kind"] in ("hybrid", "recurrent"):
            _restore_states(layer, states, entry["started"], length)
        layers.append(layer)

    caches = [layer.cache for layer in layers if isinstance(layer, Layer)]
    batches = {len(state) for layer in layers for state in states_of(layer).values()}
    if not caches or len(batches | {cache.batch for cache in caches if cache is not None}) > 1:
        raise ArgumentError("it has no attention layer, or its layers hold different batches")
    return layers, None if settings["model"] is None else dict(settings["model"])


def _restore_columns(layer: Layer, entry: dict[str, Any], length: int, real: Any) -> None:
    lengths = [0] if layer.cache is None else layer.cache.seq_lens.tolist()
    if lengths != ([length] * len(lengths) if real is None else real.sum(dim=1).tolist()):
        raise ArgumentError("a layer does not hold the tokens that its length and attention_mask say")
    layer._length, layer._real = length, real
    layer._freed, layer._croppable = (validate.integer(name, entry[name], 0, length) for name in ("freed", "croppable"))
    layer._window, layer.sliding_window = (
        None if entry[name] is None else validate.integer(name, entry[name], 1, 2**63)
        for name in ("window", "sliding_window")
    )


def _restore_states(layer: Any, states: dict[str, Any], started: list[bool], length: int) -> None:
    LinearAttentionLayer.__init__(layer, number_of_states=len(started))
    for name, state in states.items():
        kind, index = name.split(".")
        {"conv": layer.update_conv_state, "recurrent": layer.update_recurrent_state}[kind](state, int(index))
    layer.has_previous_state = dict(enumerate(map(bool, started)))
    if hasattr(layer, "cumulative_length_linear"):  # Only later versions of transformers count tokens here.
        layer.cumulative_length_linear.fill_(length)
