"""The mask and attention functions that transformers calls while a model runs with our cache."""

import sys
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from qgen.errors import UnsupportedModelError
from qgen.integrations.transformers.layers import OwnOffset, Pending
from qgen.integrations.transformers.masking import Masking

# Each name leaves what is not from our cache, such as another thread's call, to an ordinary implementation.
IMPLEMENTATIONS = {"qgen": "eager", "qgen_sdpa": "sdpa"}
# Models pass these tensors on, but eager attention ignores them too.
_IGNORED = ("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "labels", "logits_to_keep")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mask(ordinary: str, **given: Any) -> Any:
    if not isinstance(offset := given.get("kv_offset"), OwnOffset):
        return AttentionMaskInterface()[ordinary](**given)
    batch, past, queries = given["batch_size"], int(given["q_offset"]), given["q_length"]
    # Mistakes are refused here, before a recurrent layer has taken the tokens.
    offset.layer.check_batch(batch)
    masking = Masking(given["mask_function"], given["attention_mask"], past, queries, batch, given["device"])
    offset.layer.check_padding(masking)
    offset.layer.has_own_mask = True
    return masking


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
        is_tensor = isinstance(value, torch.Tensor) and name not in _IGNORED
        if is_tensor or (name in ("dropout", "output_attentions") and value):
            raise UnsupportedModelError(f"its attention is given {name}, which qgen's cache does not serve")
    options["sinks"] = None if sinks is None else sinks.detach()
    return k.layer.attend(q, k.new, v.new, attention_mask, options).transpose(1, 2).contiguous(), None


for _name, _ordinary in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, partial(_attention, _ordinary))
    AttentionMaskInterface.register(_name, partial(_mask, _ordinary))
