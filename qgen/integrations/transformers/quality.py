"""What a policy costs a model."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, row_layout
from qgen.integrations.transformers.attach import attach, check_model, detach
from qgen.integrations.transformers.attachment import attachment_of, cache_keyword
from qgen.integrations.transformers.cache import ModelCache
from qgen.integrations.transformers.recall import Fact
from qgen.ir import validate
from qgen.ir.format import BLOCKS, Format
from qgen.kvcache.cache import KVCache
from qgen.kvcache.policy import KVPolicy, ModelPolicy, naming

_STRIDE = 256  # The unquantized model reads about this many tokens at a time, and only their logits are held.


@dataclass(frozen=True)
class Quality:
    """docs/models.md describes the fields. The last four are None where recall was not measured."""

    policy: str
    kl: float  # nats from the unquantized model, averaged over positions
    top1_agreement: float
    cache_bytes: int
    tokens_per_s: float
    kl_second_half: float
    top1_agreement_second_half: float
    bits_per_value: float
    bits_per_quantized_value: float
    recalled: bool | None = None
    answer_logprob: float | None = None
    unquantized_recalled: bool | None = None
    unquantized_answer_logprob: float | None = None


def evaluate(
    model: Any,
    tokens: Any,
    policies: Sequence[ModelPolicy] | Mapping[str, ModelPolicy],
    *,
    tokenizer: Any = None,
    chunk: int = 8,
    backend: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> list[Quality]:
    """What each of `policies` costs `model` on a text, whose ids are `tokens`, as [n] or [1, n].

    A policy is anything that `attach` takes, and a dict gives them names. Tokens are fed `chunk` at a time, since a
    chunk sees its own tokens unquantized. With a `tokenizer`, a second pass measures recall. `progress` is called with
    the share of the work that is done.
    """
    check_model(model)
    chunk, named = validate.integer("chunk", chunk, 1, 2**30), _named(policies)
    tokens = _checked_tokens(tokens, model, chunk)
    fact = None if tokenizer is None else Fact.tokenized(tokenizer, model.device)
    report, first_pass = progress or (lambda share: None), 1 if fact is None else 0.8
    with _borrowed(model):
        readers = []
        for name, policy in named:
            with naming(f"policy {name}"):
                readers.append(_Reader(name, attach(model, policy, backend=backend)))
        for end, ids, expected in _unquantized_chunks(model, tokens, chunk):
            for reader in readers:
                reader.read(model, ids, expected)
            report(first_pass * end / len(tokens))
        keep_first = max(cache.policy.keep_first for reader in readers for cache in reader.kv_caches)
        results = [reader.finish() for reader in readers]

        if fact is not None:
            text = fact.planted_in(tokens, keep_first)
            unquantized = fact.ask(model, text, DynamicCache(config=model.config))
            for index, reader in enumerate(readers):
                recalled, logprob = fact.ask(model, text, reader.cache)
                reader.cache.reset()
                results[index] = replace(
                    results[index], recalled=recalled, answer_logprob=logprob,
                    unquantized_recalled=unquantized[0], unquantized_answer_logprob=unquantized[1],
                )  # fmt: skip
                report(1 - (1 - first_pass) * (len(readers) - 1 - index) / len(readers))
    return results


def _unquantized_chunks(model: Any, tokens: Any, chunk: int) -> Iterator[tuple[int, Any, Any]]:
    """Each chunk's end, its ids, and the log-probabilities that the unquantized model gives after each of them."""
    cache, end = DynamicCache(config=model.config), 0
    for stride in tokens.split(max(_STRIDE // chunk, 1) * chunk):
        logits = model(input_ids=stride[None], use_cache=True, **{cache_keyword(model): cache}).logits[0]
        for ids, expected in zip(stride.split(chunk), logits.split(chunk), strict=True):
            end += len(ids)
            yield end, ids, expected.double().log_softmax(-1)


class _Reader:
    """One policy's pass over the text."""

    def __init__(self, name: str, cache: ModelCache) -> None:
        self.name, self.cache = name, cache
        self._kl: list[float] = []  # These two have an entry for each position.
        self._agrees: list[bool] = []
        self._seconds: list[float] = []  # This has each chunk's time for one token.

    @property
    def kv_caches(self) -> list[KVCache]:
        return [layer.cache for layer in self.cache.attention_layers if layer.cache is not None]

    def read(self, model: Any, ids: Any, expected: Any) -> None:
        start = time.perf_counter()
        logits = model(input_ids=ids[None], cache=self.cache, use_cache=True).logits[0]
        choices = logits.argmax(-1).cpu()  # This also waits for a GPU.
        self._seconds.append((time.perf_counter() - start) / len(ids))
        self._agrees += (choices == expected.argmax(-1).cpu()).tolist()
        terms = torch.nn.functional.kl_div(logits.double().log_softmax(-1), expected, reduction="none", log_target=True)
        self._kl += terms.sum(-1).tolist()

    def finish(self) -> Quality:
        """This empties the cache."""
        half, nbytes = len(self._kl) // 2, self.cache.nbytes
        values = sum(layer.value_count for layer in self.cache.attention_layers)
        kv_bytes = sum(cache.nbytes for cache in self.kv_caches)  # A hybrid's recurrent states are not values.
        quantized_bits = statistics.fmean(map(_quantized_bits, self.kv_caches))
        self.cache.reset()
        return Quality(
            policy=self.name,
            kl=statistics.fmean(self._kl),
            top1_agreement=statistics.fmean(self._agrees),
            cache_bytes=nbytes,
            tokens_per_s=1 / statistics.median_high(self._seconds),  # The median leaves out compiles.
            kl_second_half=statistics.fmean(self._kl[half:]),
            top1_agreement_second_half=statistics.fmean(self._agrees[half:]),
            bits_per_value=8 * kv_bytes / values,
            bits_per_quantized_value=quantized_bits,
        )


def _quantized_bits(cache: Any) -> float:
    """Over whole blocks of a KVCache's K and V, with their scales, biases and means."""
    parts, rows = ((cache.policy.k, cache.head_dim), (cache.policy.v, cache.v_head_dim)), max(BLOCKS)
    nbytes = sum(row_layout(format, width, cache.dtype).buffer_bytes((rows,)) for format, width in parts)
    return float(8 * nbytes / (rows * (cache.head_dim + cache.v_head_dim)))


@contextlib.contextmanager
def _borrowed(model: Any) -> Iterator[None]:
    """The model runs without dropout or gradients. Then it gets its modes back, and is attached only if it was."""
    attachment, modes = attachment_of(model), {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        if attachment is None:
            detach(model)


def _named(policies: Any) -> list[tuple[str, Any]]:
    if not isinstance(policies, Mapping | list | tuple):
        raise ArgumentTypeError(f"policies is {policies!r}; it must be a list of policies, or a dict that names them")
    if not policies:
        raise ArgumentError("policies is empty")
    return list(policies.items()) if isinstance(policies, Mapping) else [(_name(each), each) for each in policies]


def _name(policy: Any) -> str:
    if isinstance(policy, KVPolicy):
        kept = f", keeping {policy.keep_first}+{policy.keep_recent}" if policy.keep_first or policy.keep_recent else ""
        return f"{get(policy.k).name}/{get(policy.v).name}{kept}"
    if isinstance(policy, list | tuple):
        return f"[{'; '.join(dict.fromkeys(map(_name, policy)))}]"
    return policy.name if isinstance(policy, Format) else str(getattr(policy, "__name__", policy))


def _checked_tokens(tokens: Any, model: Any, chunk: int) -> Any:
    try:
        ids = torch.as_tensor(tokens, device=model.device)
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(f"tokens is a {type(tokens).__name__}; it must be a text's token ids") from None
    if ids.ndim == 0 or ids.shape[:-1] not in ((), (1,)):
        raise ArgumentError(f"tokens has shape {tuple(ids.shape)}; it must be [n] or [1, n]")
    if ids.numel() <= chunk:
        raise ArgumentError(f"{ids.numel()} tokens fit in one chunk of {chunk}, which would never read the cache")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ArgumentTypeError(f"tokens holds {ids.dtype}; it must hold integers")
    ids, vocabulary = ids.flatten().long(), len(model.get_input_embeddings().weight)
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ArgumentError(f"tokens has ids outside the model's vocabulary of {vocabulary:,}")
    if len(ids) > (most := getattr(model.config, "max_position_embeddings", None) or len(ids)):
        raise ArgumentError(f"there are {len(ids):,} tokens, and the model has {most:,} positions")
    return ids
