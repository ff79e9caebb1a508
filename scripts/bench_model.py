"""A real model on the CPU, over a long cache of each kind: a chunk of prefill in float32, and a step in bfloat16."""

import copy
from functools import partial

import torch
import transformers
from benchmarking import Race, Report, argument_parser
from benchmarking.peers.torch_peer import materialised, sdpa
from transformers.masking_utils import sliding_window_causal_mask_function

from qgen.cli.evaluate import default_text, read_policy
from qgen.integrations.transformers import attach
from qgen.integrations.transformers.masking import Masking


def folded(form, module, q, k, v, attention_mask, scaling, **_):
    if form == "matmul":
        out = materialised(q, k, v, scaling)
    else:
        out = sdpa(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, scale=scaling)
    return out.reshape(q.shape).transpose(1, 2), None


def stepper(model, cache, attention, rewinds=False):
    """A cache grows by a few hundred tokens in a run, unless it `rewinds`."""

    def step():
        model.config._attn_implementation = attention
        logits = model(input_ids=token, cache=cache).logits[0, -1].float()
        if rewinds:
            cache.crop(-1)
        return logits

    return step


def filled(cache, states):
    for index, (k, v) in enumerate(states):
        cache.update(k.clone(), v.clone(), index)
    return cache


def attached(model, policy, states):
    cache = attach(model, read_policy(policy))
    for layer, (k, v) in zip(cache.layers, states, strict=True):
        layer.update(k, v)
        # The output is not wanted, so a window of one makes this quick. It frees nothing, as no later call has one.
        layer.attend(k, k, v, Masking(sliding_window_causal_mask_function(1), None, 0, k.shape[2]), {})
    return cache


def prefill(model, cache):
    logits = model(input_ids=chunk, cache=cache, logits_to_keep=1).logits[0, -1]
    cache.crop(-chunk.shape[1])
    return logits


parser = argument_parser(__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=8000)
parser.add_argument("--chunk", type=int, default=256, help="the tokens of prefill that follow them")
parser.add_argument("--kv", nargs="+", default=["4bit", "3bit-rot"], help="policies, as qgen eval takes them")
parser.add_argument("--tolerance", type=float, default=0.2, help="of a policy's logits; coarse ones need more")
arguments = parser.parse_args()
torch.set_grad_enabled(False)

ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(
    default_text(), return_tensors="pt", verbose=False
).input_ids
prompt, chunk = ids[:, : arguments.tokens], ids[:, arguments.tokens :][:, : arguments.chunk]
token = chunk[:, :1]

with Report.from_arguments(arguments) as report:
    # Many CPUs multiply float32 far faster, so in bfloat16 the weights would hide the cache's share of a prefill.
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ordinary = model(prompt, logits_to_keep=1).cache
    states = [(layer.keys, layer.values) for layer in ordinary.layers]
    race, expected = (
        Race(f"{arguments.model}, {chunk.shape[1]} tokens after {arguments.tokens:,}"),
        prefill(model, ordinary),
    )
    for policy in arguments.kv:
        race.add(
            f"qgen {policy}", partial(prefill, model, attached(model, policy, states)), expected, arguments.tolerance
        )
    race.add("default cache", partial(prefill, model, ordinary), expected, 1e-4, role="peer")
    for _ in range(report.rounds):  # Within one run, a call of several seconds would get a single turn.
        outcome = race.run(1)
    report.add(outcome)

    states = [(k.bfloat16(), v.bfloat16()) for k, v in states]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    race = Race(f"{arguments.model}, a step after {arguments.tokens:,} tokens")
    ordinary = filled(transformers.DynamicCache(), states)
    expected = stepper(model, copy.deepcopy(ordinary), "sdpa")()

    for policy in arguments.kv:
        ours = attached(model, policy, states)
        share = ours.nbytes / sum(k.nbytes + v.nbytes for k, v in states)
        race.notes.append(f"the {policy} cache takes {share:.1%} of the bfloat16 cache's bytes")
        race.add(
            f"qgen {policy}", stepper(model, ours, model.config._attn_implementation), expected, arguments.tolerance
        )

    race.add("default cache", stepper(model, ordinary, "sdpa", rewinds=True), expected, 0.1, role="peer")
    for form in ("matmul", "SDPA"):
        transformers.AttentionInterface.register(f"folded_{form}", partial(folded, form))
        race.add(f"group folded, {form}", stepper(model, ordinary, f"folded_{form}", True), expected, 0.1, role="peer")
    with race.optional("QuantizedCache"):
        import hqq  # noqa: F401

        theirs = filled(transformers.QuantizedCache("hqq", model.config, nbits=4, axis_key=0, axis_value=1), states)
        race.add("QuantizedCache, hqq", stepper(model, theirs, "sdpa"), expected, 0.5, role="peer")

    short = stepper(
        model, filled(transformers.DynamicCache(), [(k[:, :, :8], v[:, :, :8]) for k, v in states]), "sdpa", True
    )
    race.add("default cache, 8 tokens", short, short(), 0, role="limit")
    report.add(race.run(report.rounds))
