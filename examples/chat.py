"""Chats with a small model over a quantized cache. It needs the `transformers` extra; an empty line ends it."""

import argparse
import contextlib

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from qgen.integrations.transformers import attach

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--kv", default="4bit", help="a preset or a format")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model)
cache, messages, cached = attach(model, arguments.kv), [], []

with contextlib.suppress(EOFError, KeyboardInterrupt):
    while line := input("> ").strip():
        messages.append({"role": "user", "content": line})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        # A reply's text need not tokenize as it was generated, so keep only the tokens that still agree.
        agreeing = next(
            (i for i, pair in enumerate(zip(cached, prompt, strict=False)) if pair[0] != pair[1]), len(cached)
        )
        cache.crop(agreeing - len(cached))
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        tokens = model.generate(**inputs, cache=cache, max_new_tokens=200, streamer=streamer)[0].tolist()
        cached = tokens[: cache.get_seq_length()]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)}
        )
        print(f"[{len(cached)} tokens in {cache.nbytes / 1e6:.1f} MB]")
