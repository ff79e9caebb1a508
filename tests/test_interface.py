"""What is public. A later release may add to this, but may not take from it."""

import inspect

import pytest

import qgen
from qgen.cli.variant import VariantFlags
from qgen.integrations import torch, transformers

ATTENTION = (
    "q k v * scale=None causal=False window=None softcap=None seq_lens=None kv_start=None q_offset=None kv_offset=0 "
    "mask=None bias=None alibi_slopes=None sinks=None score_mod=None mask_mod=None params=None key_blocks=None "
    "block_size=None page_table=None cu_seqlens_q=None max_query_len=None return_lse=False return_weights=None "
    "batch_invariant=False out_dtype=None out=None backend=None"
)
SIGNATURES = {
    qgen.attention: ATTENTION,
    qgen.prepare: ATTENTION,
    qgen.Kernel.prepare: "self q k v * out=None **options",
    qgen.quantize: "x format tensor_scale=None out=None backend=None",
    qgen.dequantize: "tensor dtype=None out=None backend=None",
    qgen.write_kv: "k v k_pool v_pool slots backend=None",
    qgen.merge: "outs lses * out_dtype=None backend=None",
    qgen.compile: "spec target='cpu'",
    qgen.QTensor: "format codes scales=None biases=None tensor_scale=None dtype=None",
    qgen.QTensor.zeros: "format shape dtype='float16' like=None * tensor_scale=None",
    qgen.QTensor.from_buffer: "format buffer shape dtype='float16' * tensor_scale=None",
    qgen.formats.nbytes: "format shape dtype='float16'",
    qgen.Format: "* element name=None block=None axis='channel' ragged=False scale=None bias=False zero=0 gain=1.0 "
    "layout='stream' storage='uint8' encode=None rounding='even' saturate=True rotate=False center=None",
    qgen.AttentionSpec: "* head_dim v_head_dim=None gqa=1 dtype='float16' k_format=None v_format=None k_dtype=None "
    "v_dtype=None out_dtype=None causal=False window=False softcap=False mask=False bias=False alibi=False "
    "paged=False batch_invariant=False key_blocks=False v_in_k=False score_mod=None mask_mod=None params=()",
    qgen.formats.codebook: "levels block=64 name=None",
    qgen.sim.launch: "ptx name grid block args shared_mem=0 * memory=() count=False",
    qgen.KVPolicy: "k v=None keep_first=0 keep_recent=0",
    qgen.KVPolicy.to_json: "self",
    qgen.KVPolicy.from_json: "text",
    qgen.KVPolicy.layers_to_json: "policies",
    qgen.KVPolicy.layers_from_json: "text",
    qgen.KVCache: "policy batch kv_heads head_dim dtype='float16' * v_head_dim=None page_size=None device=None "
    "backend=None max_bytes=None",
    qgen.KVCache.reserve: "self tokens",
    qgen.KVCache.prepare: "self q k_new=None v_new=None * lengths=None **options",
    qgen.KVCache.copy: "self",
    qgen.KVCache.save: "self path",
    qgen.KVCache.load: "path device=None backend=None",
    qgen.KVCache.append: "self k v lengths=None",
    qgen.KVCache.attend: "self q k_new=None v_new=None * lengths=None **options",
    qgen.KVCache.crop: "self n_removed",
    qgen.KVCache.reorder: "self indices",
    qgen.KVCache.release: "self b",
    qgen.KVCache.keep_last: "self n_kept keep_first=0",
    qgen.compat.quantized_scaled_dot_product_attention: "q k k_scales k_biases v v_scales v_biases * scale mask=None "
    "group_size=64 bits=4 backend=None",
    qgen.compat.gqa_attention: "q k v num_q head_dim reps scale seq_len backend=None",
    qgen.compat.gqa_attention_with_weights: "q k v num_q head_dim reps scale seq_len capture=False softcap=None "
    "backend=None",
    qgen.compat.grouped_query_attention_reference: "queries k_pages v_pages seq_lens soft_cap=None backend=None",
    qgen.compat.KVFP4QuantizeUtil.batched_quantize: "x backend=None",
    qgen.compat.KVFP4QuantizeUtil.batched_dequantize: "codes scales dtype='bfloat16' backend=None",
    qgen.compat.per_token_quant: "x block_size backend=None",
    qgen.compat.per_token_quant_padding: "x block_size backend=None",
    qgen.compat.flash_attn_func: "q k v dropout_p=0.0 softmax_scale=None causal=False window_size=(-1 -1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False * backend=None",
    qgen.compat.flash_attn_varlen_func: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p=0.0 "
    "softmax_scale=None causal=False window_size=(-1 -1) softcap=0.0 alibi_slopes=None deterministic=False "
    "return_attn_probs=False block_table=None * backend=None",
    qgen.compat.flash_attn_with_kvcache: "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
    "window_size=(-1 -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False "
    "* backend=None",
    transformers.attach: "model policy * backend=None default=False",
    transformers.detach: "model",
    transformers.ModelCache.copy: "self",
    transformers.ModelCache.save: "self path",
    transformers.ModelCache.load: "path device=None backend=None",
    transformers.evaluate: "model tokens policies * tokenizer=None chunk=8 backend=None progress=None",
    torch.flex_attention: "query key value score_mod=None block_mask=None scale=None enable_gqa=False "
    "return_lse=False * backend=None",
    torch.sharded_attention: "q k v * group=None sinks=None return_lse=False **options",
}


def test_names():
    assert set(qgen.__all__) == {
        "AttentionSpec", "Format", "KVCache", "KVPolicy", "Kernel", "QTensor", "QgenError", "attention", "compat",
        "compile", "dequantize", "formats", "merge", "prepare", "quantize", "reference", "sim", "write_kv",
    }  # fmt: skip
    assert all(hasattr(qgen, name) for name in qgen.__all__)


def test_what_a_kernel_shows():
    for name in ("source", "ptx", "sass"):
        assert all(isinstance(getattr(qgen.Kernel, phase + name), property) for phase in ("", "prefill_"))


def test_the_flags_of_a_variant():
    flags = [each.annotation.__metadata__[0].default for each in inspect.signature(VariantFlags).parameters.values()]
    assert " ".join(flags) == (
        "--head-dim --v-head-dim --v-in-k --gqa --dtype --kv --k --v --causal --window --softcap --paged --target"
    )


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare)[1:-1].replace(",", "") == SIGNATURES[function]
