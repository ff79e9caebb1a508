"""Reads a long document once and saves its cache. Later runs answer questions from that file.

python examples/document.py read report.txt report.safetensors
python examples/document.py ask report.safetensors "Who wrote it?" "What does it propose?"
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qgen.integrations.transformers import attach

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--kv", default="4bit", help="a preset or a format; a saved cache keeps its own")
commands = parser.add_subparsers(dest="command", required=True)
read, ask = commands.add_parser("read"), commands.add_parser("ask")
read.add_argument("document", type=Path)
read.add_argument("cache", type=Path)
ask.add_argument("cache", type=Path)
ask.add_argument("questions", nargs="+")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
cache = attach(model, arguments.kv)
# The document and a question make one message, so the chat template is cut where that message goes.
message = [{"role": "user", "content": "\0"}]
opening, closing = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False).split("\0")


def tokens_of(text):
    return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids


if arguments.command == "read":
    with torch.no_grad():
        for chunk in tokens_of(opening + arguments.document.read_text(encoding="utf-8")).split(512, dim=1):
            model(chunk, cache=cache, logits_to_keep=1)
    cache.save(arguments.cache)
    print(f"{cache.get_seq_length():,} tokens in {arguments.cache.stat().st_size / 1e6:.1f} MB")
else:
    cache.load(arguments.cache)
    for question in arguments.questions:
        tokens = tokens_of(f"\n\nAnswer from the text above. {question}{closing}")
        # The mask covers the cached tokens too, which tells `generate` that all of `tokens` are new.
        mask = torch.ones(1, cache.get_seq_length() + tokens.shape[1], dtype=torch.long)
        answer = model.generate(tokens, attention_mask=mask, cache=cache.copy(), max_new_tokens=40, do_sample=False)
        print(question, tokenizer.decode(answer[0, tokens.shape[1] :], skip_special_tokens=True), sep="\n")
