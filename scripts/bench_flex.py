"""Users' functions and sparse attention on the CPU, beside compiled FlexAttention, SDPA and qgen's own options.

FlexAttention's BlockMasks are built beforehand. Compiling it takes about half a minute for each function, once.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarking import Attention, Race, Report, argument_parser, copied, rotated
from torch.nn.attention import flex_attention as flex

import qgen
from qgen.integrations.torch import flex_attention
from qgen.ir.dtypes import NUMPY
from qgen.reference.accuracy import BOUNDS

sys.path.append(str(Path(__file__).parents[1]))
from tests.integrations.flex_cases import Case, attn_gym_cases, eager

HEADS, DIM, DOCUMENTS, WINDOW, SOFTCAP = 8, 64, 16, 256, 30.0
BLOCK, SPARSITY, DECODE_KEYS = 16, 16, 32768
TOLERANCE, CHECKED_QUERIES = 1e-4, 256


class FlexRace(Race):
    """One variant, in float32. Outputs are checked against eager FlexAttention, on a sample of the queries."""

    def __init__(self, title: str, tokens: int, case: Case) -> None:
        super().__init__(f"{title}, {tokens:,} tokens")
        query, key, value = torch.randn((3, 1, HEADS, tokens, DIM), generator=torch.manual_seed(0))
        self.case, self.tensors = case, (query[:, :, : case.queries].contiguous(), key, value)
        self.lengths = case.queries or tokens, tokens
        self.step = max(self.lengths[0] // CHECKED_QUERIES, 1) | 1  # An odd step meets every place in a tile.
        self.expected = self.true(case)

    def true(self, case: Case) -> Any:
        def sampled(function: Any) -> Any:
            return function and (lambda *args: function(*args[:-2], args[-2] * self.step, args[-1]))

        query, key, value = self.tensors
        return eager(self.sample(query), key, value, sampled(case.score_mod), sampled(case.mask_mod))[0]

    def sample(self, out: Any) -> Any:
        return out[:, :, :: self.step]

    def enter(self, name: str, function: Callable[..., Any], role: Any = "qgen", **options: Any) -> None:
        call = partial(function, *self.tensors, **options)
        self.add(name, call, self.expected, TOLERANCE, role=role, output=self.sample)

    def enter_functions(self) -> None:
        self.enter("qgen, function", flex_attention, score_mod=self.case.score_mod, block_mask=self.case.mask_mod)

    def enter_with_block_mask(self) -> None:
        score_mod, mask_mod, block_mask, _ = self.case
        if mask_mod:
            block_mask = block_mask or flex.create_block_mask(mask_mod, None, None, *self.lengths, "cpu")
            self.enter("qgen, BlockMask", flex_attention, score_mod=score_mod, block_mask=block_mask)
        torch.compiler.reset()  # After a few functions, Dynamo would stop compiling and run eagerly.
        compiled = torch.compile(flex.flex_attention, fullgraph=True, dynamic=False)
        try:
            self.enter("compiled FlexAttention", compiled, "peer", score_mod=score_mod, block_mask=block_mask)
        except (RuntimeError, AssertionError) as error:
            reason = str(error).strip().partition("\n")[0]
            self.notes.append(f"compiled FlexAttention cannot run it on the CPU: {type(error).__name__}: {reason}")


def documents(tokens: int) -> Iterator[Race]:
    document = torch.arange(tokens) * DOCUMENTS // tokens

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (document[q_idx] == document[kv_idx]) & (q_idx >= kv_idx)

    race = FlexRace(f"{DOCUMENTS} causal documents", tokens, Case(mask_mod=mask_mod))
    race.enter_functions()
    race.enter_with_block_mask()
    dense = flex.create_mask(mask_mod, None, None, tokens, tokens, "cpu")
    race.enter("SDPA, dense mask", torch.nn.functional.scaled_dot_product_attention, "peer", attn_mask=dense)
    yield race


def options(tokens: int) -> Iterator[Race]:
    """An option enters as the peer, so that a function's ratio is to it."""
    for title, case, given in (
        ("causal", Case(mask_mod=lambda b, h, q, kv: q >= kv), {"causal": True}),
        (
            "window",
            Case(mask_mod=lambda b, h, q, kv: (q >= kv) & (q - kv < WINDOW)),
            {"causal": True, "window": WINDOW},
        ),
        ("softcap", Case(lambda score, *_: SOFTCAP * torch.tanh(score / SOFTCAP)), {"softcap": SOFTCAP}),
    ):
        race = FlexRace(title, tokens, case)
        race.enter_functions()
        race.enter(f"qgen, {title}=", qgen.attention, "peer", **given)
        yield race


def alibi(tokens: int) -> Iterator[Race]:
    slopes = 2 ** -torch.linspace(1, 8, HEADS)
    causal = Case(mask_mod=lambda b, h, q, kv: q >= kv)
    race = FlexRace("causal ALiBi", tokens, causal._replace(score_mod=lambda s, b, h, q, kv: s - slopes[h] * (q - kv)))
    race.enter("qgen, alibi_slopes=", qgen.attention, causal=True, alibi_slopes=slopes)
    race.enter_functions()
    plain = partial(qgen.attention, *race.tensors, causal=True)
    race.add("qgen, no ALiBi", plain, race.true(causal), TOLERANCE, role="peer", output=race.sample)
    yield race


def top_k(_: int) -> Iterator[Race]:
    work, random = Attention(32, 8, 128, 1, DECODE_KEYS, ("float16",)), np.random.default_rng(0)
    q, blocks = work.q.astype(NUMPY["float16"]), DECODE_KEYS // BLOCK

    def choose() -> np.ndarray:
        return random.random((1, work.kv_heads, 1, blocks)).argsort()[..., : blocks // SPARSITY].astype(np.int32)

    for format in ("affine4_g64", "float16"):
        k, v = work.packed(format, "float16")
        nbytes = k.nbytes + v.nbytes
        caches = rotated(lambda k=k, v=v: (copied(k), copied(v)), nbytes)
        dense = [partial(qgen.attention, q, *cache) for cache in caches]
        # Each call reads other blocks, or those few would stay in the processor's cache.
        sparse = [partial(call, key_blocks=choose(), block_size=(1, BLOCK)) for call in dense * SPARSITY]
        chosen = np.isin(np.arange(DECODE_KEYS) // BLOCK, sparse[0].keywords["key_blocks"][0, -1])
        check = {"tolerance": BOUNDS["float16"], "output": work.sample}
        for way, made in (("eager", lambda call: call), ("prepared", lambda c: qgen.prepare(*c.args, **c.keywords))):
            race = Race(f"{way} decode over 1/{SPARSITY} of {DECODE_KEYS:,} keys in blocks of {BLOCK}, {format}")
            true = work.true(k, v, mask=chosen)
            race.add("qgen, key_blocks=", [*map(made, sparse)], true, nbytes=nbytes // SPARSITY, **check)
            race.add("qgen, dense", [*map(made, dense)], work.true(k, v), role="peer", nbytes=nbytes, **check)
            yield race


def attn_gym(tokens: int, names: list[str]) -> Iterator[Race]:
    cases = attn_gym_cases(tokens, HEADS)
    if unknown := sorted(set(names) - cases.keys()):
        raise SystemExit(f"attn-gym has no {', '.join(unknown)}; choose from {', '.join(cases)}")
    for name in names or cases:
        race = FlexRace(f"attn-gym's {name}", tokens, cases[name]())
        race.enter_functions()
        race.enter_with_block_mask()
        yield race


if __name__ == "__main__":
    workloads = {"documents": documents, "options": options, "alibi": alibi, "top-k": top_k}
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="*", choices=workloads, help="workloads (default: all, unless --attn-gym)")
    parser.add_argument("--attn-gym", nargs="*", metavar="NAME", help="attn-gym's functions: these, or all of them")
    parser.add_argument("--tokens", type=int, default=4096, choices=[256, 1024, 4096])
    arguments = parser.parse_args()
    chosen = [workloads[name] for name in arguments.only or (workloads if arguments.attn_gym is None else ())]
    if arguments.attn_gym is not None:
        chosen.append(partial(attn_gym, names=arguments.attn_gym))
    with Report.from_arguments(arguments) as report, torch.no_grad():
        for workload in chosen:
            for race in workload(arguments.tokens):
                report.add(race.run(report.rounds))
