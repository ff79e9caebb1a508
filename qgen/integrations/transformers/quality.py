"""What a policy costs a model."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from qgen.integrations.transformers.attach import attach


@dataclass(frozen=True)
class Quality:
    policy: str
    kl: float  # nats from the unquantized model, averaged over positions
    top1_agreement: float
    cache_bytes: int
    tokens_per_s: float


def true_logits(model: Any, tokens: Any) -> Any:
    """[tokens, vocabulary], from one pass with no cache."""
    with torch.no_grad():
        return model(input_ids=tokens[None], use_cache=False).logits[0]


def measure(
    model: Any, tokens: Any, true: Any, policy: str, chunk: int, advance: Callable[[int], None] = lambda count: None
) -> Quality:
    """Feeds `tokens` a chunk at a time, since a chunk sees its own tokens unquantized."""
    cache, kl, agreeing, steps = attach(model, policy), 0.0, 0, []
    with torch.no_grad():
        for ids, expected in zip(tokens.split(chunk), true.split(chunk), strict=True):
            start = time.perf_counter()
            logits = model(input_ids=ids[None], cache=cache, use_cache=True).logits[0]
            agreeing += int((logits.argmax(-1) == expected.argmax(-1)).sum())  # also waits for a GPU
            steps.append((time.perf_counter() - start) / len(ids))
            ours, theirs = (each.double().log_softmax(-1) for each in (logits, expected))
            kl += float(torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True))
            advance(len(ids))
    seconds = sorted(steps)[len(steps) // 2]  # the median leaves out compiles
    return Quality(policy, kl / len(tokens), agreeing / len(tokens), cache.nbytes, 1 / seconds)
