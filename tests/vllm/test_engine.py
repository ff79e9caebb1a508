"""vLLM's engine over the back end, against transformers. Prompts are longer than a step, so they go in chunks."""

import pytest
import torch
import transformers
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import get_kv_quant_mode

import qgen
from qgen.integrations.vllm.backend import QgenBackend
from tests.vllm.engines import MODEL, engine, generate

TINY = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 512, "initializer_range": 0.2, "tie_word_embeddings": False,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "gemma2": TINY | WINDOWS | {"head_dim": 64, "attn_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "granite_swa": TINY | WINDOWS | {"attention_multiplier": 0.05},
    # Its last two layers read the K and V of the first two, whose head sizes differ.
    "gemma4_text": TINY | WINDOWS | {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWS["layer_types"] * 2, "head_dim": 32,
        "global_head_dim": 64, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True,
    },
    "bloom": {"vocab_size": 256, "hidden_size": 128, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
}  # fmt: skip


def save_tiny(folder, kind, config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data.uniform_(2, 5)
        elif name.endswith("embed_tokens.weight"):  # Loud tied embeddings would only repeat the last token.
            weight.data *= 0.1
    model.save_pretrained(folder)
    return model


def assert_greedy(model, prompts, answers):
    """Each token is the one that transformers picks after those before it."""
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert answer == logits.argmax(-1).tolist()


def test_unquantized_tokens_are_transformers_own():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    story = "The lighthouse keeper climbed the stairs each night, lit the lamp, and wrote down every ship. " * 4
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", story + "One day", story + "He said")]
    with engine() as llm:
        answers = generate(llm, prompts, 16)
    assert_greedy(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), prompts, answers)


@pytest.mark.parametrize("kind", CONFIGS)
def test_windows_softcap_sinks_sharing_and_alibi_give_transformers_tokens(kind, tmp_path):
    model = save_tiny(tmp_path, kind, CONFIGS[kind])
    assert any(name.endswith("sinks") for name in model.state_dict()) == (kind == "granite_swa")
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (5, 70, 101)]
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        answers = generate(llm, prompts, 30)
        assert generate(llm, prompts, 30) == answers  # These hit the prefix cache.
    assert len({token for answer in answers for token in answer}) > 10
    assert_greedy(model, prompts, answers)


def test_k6v4_fits_three_times_the_tokens():
    tokens = {}
    for name in ("auto", "qgen_k6v4"):
        with engine(dtype="bfloat16", kv_cache_dtype=name) as llm:
            tokens[name] = llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens
    print(tokens)
    assert tokens["qgen_k6v4"] >= 2.9 * tokens["auto"] > 0


def test_a_named_pair_is_served(tmp_path):
    """This pair loses nothing, so packed pages must give transformers' tokens too."""
    model = save_tiny(tmp_path, "gemma2", CONFIGS["gemma2"])
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (5, 70)]
    pair = {"kv_cache_dtype": "qgen", "additional_config": {"qgen": "float32/float32"}}
    with engine(tmp_path, skip_tokenizer_init=True, **pair) as llm:
        assert_greedy(model, prompts, generate(llm, prompts, 30))


@pytest.mark.parametrize(
    ("head_dim", "options", "message"),
    [
        (64, {"kv_cache_dtype": "qgen_k6v4", "attention_backend": None}, "qgen_k6v4 is not supported by"),
        (64, {"kv_cache_dtype": "qgen", "additional_config": {"qgen": "rot4_m64/rot4"}}, "span tokens"),
        (64, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype not supported"),
        (40, {"kv_cache_dtype": "qgen_k6v4"}, r"rot6 cannot store a last axis \(head size\) of 40"),
    ],
)
def test_mistakes_are_named_at_start_up(head_dim, options, message, tmp_path):
    save_tiny(tmp_path, "llama", TINY | {"head_dim": head_dim})
    refused = pytest.raises((qgen.QgenError, ValueError), match=message)
    with refused, engine(tmp_path, skip_tokenizer_init=True, **options):
        pass


def test_another_back_end_cannot_use_packed_pages():
    load_general_plugins()
    config = VllmConfig(cache_config=CacheConfig(cache_dtype="qgen_k6v4"))
    with set_current_vllm_config(config), pytest.raises(qgen.QgenError, match="needs --attention-backend CUSTOM"):
        get_kv_quant_mode("qgen_k6v4")


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"use_mla": True}, "MLA not supported"),
        ({"attn_type": "encoder_only"}, "attention type encoder_only not supported"),
        ({"attn_type": "encoder_decoder"}, "attention type encoder_decoder not supported"),
        ({"use_kv_connector": True}, "KV connector not supported"),
        ({"block_size": 24}, "block_size not supported"),
    ],
)
def test_vllm_knows_what_to_refuse(asked, reason):
    usual = AttentionSelectorConfig(64, torch.bfloat16, "qgen_k6v4", 16, has_sink=True, has_sliding_window=True)
    assert QgenBackend.validate_configuration(device_capability=None, **usual._asdict() | asked) == [reason]
