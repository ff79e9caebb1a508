"""Gives a model an attention function that knows our cache, and leaves every other cache to the one that it had."""

import sys
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from qgen.errors import ArgumentTypeError, QgenError, UnsupportedModelError
from qgen.integrations.transformers.cache import ModelCache, Pending
from qgen.integrations.transformers.masking import Masking, OwnOffset
from qgen.kvcache.policy import ModelPolicy, layer_policies

_IMPLEMENTATIONS = {"qgen": "eager", "qgen_sdpa": "sdpa"}  # and what serves ordinary caches under each
_POSITIONS = ("position_ids", "cache_position")  # tensors that models pass on, but that eager attention ignores too
_SERVED_LAYERS = {"full_attention", "sliding_attention"}


def _mask(ordinary: str, **arguments: Any) -> Any:
    if not isinstance(arguments.get("kv_offset"), OwnOffset):
        return AttentionMaskInterface()[ordinary](**arguments)
    past, queries = int(arguments["q_offset"]), arguments["q_length"]
    return Masking(arguments["mask_function"], arguments["attention_mask"], past, queries)


def _attention(ordinary: str, module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **given: Any) -> Any:
    if not isinstance(k, Pending) or not isinstance(v, Pending):
        if ordinary == "sdpa":
            return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **given)
        eager = sys.modules[type(module).forward.__module__].eager_attention_forward
        return eager(module, q, k, v, attention_mask, **given)

    if not isinstance(attention_mask, Masking):
        raise UnsupportedModelError(
            "its mask is a 4-D tensor or is built outside transformers; pass a 2-D padding mask"
        )
    sinks = given.pop("s_aux", None)
    options = {"scale": given.pop("scaling", None), "softcap": given.pop("softcap", None)}
    for name, value in given.items():
        is_tensor = isinstance(value, torch.Tensor) and name not in _POSITIONS
        if is_tensor or (name in ("dropout", "output_attentions") and value):
            raise UnsupportedModelError(f"its attention is given {name}, which qgen's cache does not serve")
    options["sinks"] = None if sinks is None else sinks.detach()
    return k.layer.attend(q, k.new, v.new, attention_mask, options).transpose(1, 2).contiguous(), None


for _name, _ordinary in _IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, partial(_attention, _ordinary))
    AttentionMaskInterface.register(_name, partial(_mask, _ordinary))


def check_model(model: Any) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; it must be a transformers model")


def attach(model: Any, policy: ModelPolicy, *, backend: str | None = None) -> ModelCache:
    """A new, empty cache for `model`, to pass to it or to its `generate` as `cache=`.

    `policy` is a KVPolicy, a preset's name or a format; a list with one of those for each layer; or a function of
    `(layer, layers)` that returns one. A model that would not get exactly its own attention is refused with an
    UnsupportedModelError. Either way the model goes on working with its ordinary caches.
    """
    check_model(model)
    config, before = model.config.get_text_config(decoder=True), model.config._attn_implementation
    try:
        if model.config.is_encoder_decoder:
            raise UnsupportedModelError("it has an encoder")
        if others := set(getattr(config, "layer_types", None) or ()) - _SERVED_LAYERS:
            raise UnsupportedModelError(f"it has {min(others)} layers")
        policies = layer_policies(policy, config.num_hidden_layers)
        if before not in _IMPLEMENTATIONS:
            model.set_attn_implementation("qgen_sdpa" if before != "eager" and model._supports_sdpa else "qgen")
        if config._attn_implementation not in _IMPLEMENTATIONS:
            raise UnsupportedModelError("it does not take its attention function from AttentionInterface")
        _rehearse(model, ModelCache(len(policies), policies, backend, is_dry=True))
    except BaseException as error:
        if model.config._attn_implementation != before:
            model.set_attn_implementation(before)
        if isinstance(error, UnsupportedModelError):
            raise UnsupportedModelError(f"qgen cannot serve {type(model).__name__}: {error}") from error.__cause__
        raise
    return ModelCache(len(policies), policies, backend)


def _rehearse(model: Any, cache: ModelCache) -> None:
    """What a model does with its cache and its mask shows only when it runs."""
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), cache=cache, use_cache=True)
    except QgenError:
        raise
    except (TypeError, AttributeError, IndexError, ValueError, NotImplementedError) as error:
        raise UnsupportedModelError(f"it uses its cache or its mask in a way of its own ({error})") from error
    if not all(layer.is_initialized and not layer.is_waiting for layer in cache.layers):
        raise UnsupportedModelError("some of its layers do not attend through the cache")
