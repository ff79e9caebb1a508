#!/usr/bin/env python
"""Compares `attach` with eager attention on a tiny random model of each of transformers' causal-LM types.

It exits with 1 if any is wrong or fails. A type is skipped if its tiny form does not build, is large, or cannot
generate by itself. One that is "dequantized" is right too, but attends by itself and not with qgen's kernels.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qgen.integrations.transformers import UnsupportedModelError, attach
from qgen.integrations.transformers.layers import DequantizingLayer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.tiny_models import MODERN, SERVED, SIZES, tiny

PROMPT = torch.tensor([[5, 6, 7, 8, 9] * 2, [0] * 3 + [9, 3, 4, 2, 9, 3, 4]])
VERDICTS = ("right", "dequantized", "refused", "wrong", "failed", "skipped")
MOST_PARAMETERS = 20_000_000
# A type takes those of these settings that its config has.
SMALL = {
    "sliding_window": 6, "is_decoder": True, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "rotary_dim": 8, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64,
    "mamba_chunk_size": 8, "mamba_d_state": 4,
}  # fmt: skip
# By default, the first two layers of a hybrid would not attend.
PAIRS = {
    "layer_types": ["linear_attention", "full_attention"], "attn_layer_indices": [1], "attn_layer_period": 2,
    "attn_layer_offset": 1,
}  # fmt: skip


def settings_for(kind):
    if kind in SERVED | MODERN:
        return {}
    defaults = vars(transformers.AutoConfig.for_model(kind))
    settings = {name: value for name, value in SMALL.items() if defaults.get(name) is not None}
    for name, value in PAIRS.items():
        if name in defaults and (name != "layer_types" or "linear_attention" in (defaults[name] or ())):
            settings[name] = value
    return settings | (MODERN["deepseek_v3"] if defaults.get("kv_lora_rank") else {})


def generate(model, **options):
    return model.generate(
        input_ids=PROMPT, attention_mask=(PROMPT != 0).long(), max_new_tokens=4, do_sample=False, output_logits=True,
        return_dict_in_generate=True, use_cache=True, **options,
    ).logits  # fmt: skip


def outcome(kind):
    try:
        settings = settings_for(kind)
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings) if kind not in MODERN else None
        if config and config.get_text_config().vocab_size != SIZES["vocab_size"]:
            return "skipped", "its text model does not take the sizes"
        with torch.device("meta"):
            if (size := tiny(kind, **settings).num_parameters()) > MOST_PARAMETERS:
                return "skipped", f"{size:,} parameters"
        model = tiny(kind, **settings)
        expected = torch.stack(generate(model))
    except Exception as error:
        return "skipped", repr(error)
    try:
        logits = torch.stack(generate(model, cache=(cache := attach(model, "float32"))))
    except UnsupportedModelError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", repr(error)
    if torch.allclose(logits, expected, atol=2e-4 * max(expected.abs().max().item(), 1), rtol=0):
        return "dequantized" if isinstance(cache.attention_layers[0], DequantizingLayer) else "right", ""
    return "wrong", f"by {(logits - expected).abs().max():.2g}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), help="by default, all")
kinds, counts = parser.parse_args().kinds, Counter()
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
warnings.simplefilter("ignore")
for kind in kinds:
    verdict, reason = outcome(kind)
    counts[verdict] += 1
    print(f"{kind:28} {verdict:11} {' '.join(reason.split())[:200]}", flush=True)
print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
sys.exit(bool(counts["wrong"] or counts["failed"]))
