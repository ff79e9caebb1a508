"""Whether a model recalls a fact that was planted early in a long text."""

from dataclasses import dataclass
from typing import Any

import torch

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.integrations.transformers.attachment import cache_keyword

_FACT = "\n\nThe code that opens the vault is 58214. Remember it.\n\n"
_QUESTION, _ANSWER = "\n\nWhich code opens the vault? The code that opens the vault is", " 58214"
_PREFILL = 512


@dataclass(frozen=True)
class Fact:
    statement: Any  # All three are token ids.
    question: Any
    answer: Any

    @classmethod
    def tokenized(cls, tokenizer: Any, device: Any) -> "Fact":
        if not callable(tokenizer):
            raise ArgumentTypeError(f"tokenizer is a {type(tokenizer).__name__}; it must be a transformers tokenizer")
        statement, question, answered = (
            tokenizer(text, add_special_tokens=False).input_ids for text in (_FACT, _QUESTION, _QUESTION + _ANSWER)
        )
        # Some tokenizers split an answer that stands alone in another way.
        if answered[: len(question)] != question or not 0 < len(question) < len(answered):
            raise ArgumentError(f"the tokenizer gives {_ANSWER!r} no tokens of its own, so recall cannot be measured")
        return cls(*(torch.tensor(ids, device=device) for ids in (statement, question, answered[len(question) :])))

    def planted_in(self, tokens: Any, keep_first: int) -> Any:
        """The text loses its end, but never more than half, so that with the question it is as long as it was."""
        added = len(self.statement) + len(self.question) + len(self.answer)
        text, start = tokens[: max(len(tokens) - added, len(tokens) // 2)], max(keep_first, len(tokens) // 16)
        return torch.cat([text[:start], self.statement, text[start:]])

    def ask(self, model: Any, text: Any, cache: Any) -> tuple[bool, float]:
        """Whether greedy decoding gives the answer, and the answer's log-probability. `cache` must be empty."""
        cached = {cache_keyword(model): cache, "use_cache": True}
        for ids in text.split(_PREFILL):
            model(input_ids=ids[None], logits_to_keep=1, **cached)
        # The question is a call of its own, so it sees the text only through the cache.
        ids = torch.cat([self.question, self.answer[:-1]])
        logits = model(input_ids=ids[None], **cached).logits[0, -len(self.answer) :]
        logprob = logits.double().log_softmax(-1).gather(1, self.answer[:, None]).sum()
        return torch.equal(logits.argmax(-1), self.answer), float(logprob)
