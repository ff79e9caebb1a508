"""What tells a saved cache's model from another."""

import hashlib
from typing import Any

import torch

from qgen.errors import ArgumentError

Identity = dict[str, Any]
_SIZES = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")


def identity_of(model: Any) -> Identity:
    """A sample of the embeddings tells most fine-tunes of one model apart. Offloaded or sharded ones give none."""
    config = model.config.get_text_config(decoder=True)
    identity = {name: getattr(config, name, None) for name in _SIZES} | {
        "dtype": str(model.dtype).removeprefix("torch.")
    }
    weight = next((each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)), None)
    if weight is not None and type(weight.data) is torch.Tensor and not weight.is_meta:
        sample = weight.detach()[:: max(len(weight) // 64, 1), :64].float().cpu().numpy()
        identity["embeddings"] = hashlib.sha256(sample.astype("<f4").tobytes()).hexdigest()[:16]
    return identity


def check_same_model(what: str, saved: Identity | None, given: Identity | None) -> None:
    """It compares what both know."""
    for name, value in (saved or {}).items():
        if given and given.get(name, value) != value:
            raise ArgumentError(f"{what} was saved from another model: its {name} is {value}, and not {given[name]}")
