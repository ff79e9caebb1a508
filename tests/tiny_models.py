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
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_SHARING = {
    "num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8,
}  # fmt: skip
MODERN = {
    "qwen3_next": {
        **_DELTA_NET, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "qwen3_5_text": _DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16, **_MAMBA, **EXPERTS},
    "falcon_h1": {"mamba_d_ssm": 128, **_MAMBA},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 64, **EXPERTS},
    "gemma3": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3n_text": {**_SHARING, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**_SHARING, "global_head_dim": 16},
    "deepseek_v3": {
        "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}  # fmt: skip
IMAGE_TOKEN = 63  # Gemma 3 has four of these for each image of 8 by 8 pixels.
_VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8,
    "patch_size": 2,
}  # fmt: skip


def tiny(kind, attention="eager", **options):
    torch.manual_seed(0)
    settings = SIZES | (SERVED | MODERN).get(kind, {}) | options
    if kind == "gemma3":
        settings = {
            "text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
        }  # fmt: skip
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if kind == "gemma3":  # It starts as zeros, which would make all images alike.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def save(folder):
    """A Llama, with a tokenizer of single letters."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(64 + i): i for i in range(64)}, [], unk_token="@"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    tiny("llama").save_pretrained(folder)
