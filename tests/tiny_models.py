"""Random language models that are small enough to need no download."""

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "initializer_range": 0.15,
}  # fmt: skip
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
SERVED = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 6, **EXPERTS},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "phimoe": {"sliding_window": 6, **EXPERTS},
}


def tiny(kind, attention="eager", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | SERVED.get(kind, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def save(folder):
    """A Llama, with a tokenizer of single letters."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(64 + i): i for i in range(64)}, [], unk_token="@"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    tiny("llama").save_pretrained(folder)
