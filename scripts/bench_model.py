"""A real model's decoding step in bfloat16 on the CPU, over a long cache of each kind."""

import copy
from functools import partial

import torch
import transformers
from benchmarking import Race, Report, argument_parser
from benchmarking.peers.torch_peer import materialised, sdpa
from transformers.masking_utils import causal_mask_function

from qgen.cli.evaluate import default_text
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


parser = argument_parser(__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=8000)
arguments = parser.parse_args()
torch.set_grad_enabled(False)

ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(
    default_text(), return_tensors="pt", verbose=False
).input_ids
prompt, token = ids[:, : arguments.tokens], ids[:, arguments.tokens, None]
# The prompt is read once, in float32, which many CPUs multiply far faster.
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
states = [(layer.keys.bfloat16(), layer.values.bfloat16()) for layer in model(prompt, logits_to_keep=1).cache.layers]
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)

with Report.from_arguments(arguments) as report:
    race = Race(f"{arguments.model}, a step after {arguments.tokens:,} tokens")
    ordinary = filled(transformers.DynamicCache(), states)
    expected = stepper(model, copy.deepcopy(ordinary), "sdpa")()

    ours = attach(model, "4bit")
    for layer, (k, v) in zip(ours.layers, states, strict=True):
        layer.update(k, v)
        layer.attend(k, k, v, Masking(causal_mask_function, None, 0, k.shape[2]), {})
    share = ours.nbytes / sum(k.nbytes + v.nbytes for k, v in states)
    race.notes.append(f"the 4bit cache takes {share:.1%} of the bfloat16 cache's bytes")
    race.add("qgen 4bit", stepper(model, ours, model.config._attn_implementation), expected, 0.2)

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
