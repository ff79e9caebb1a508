"""Other libraries' calls, with their shapes and conventions, on qgen's kernels. docs/compat.md lists them."""

from qgen.compat.fastdeploy import per_token_quant, per_token_quant_padding
from qgen.compat.flash_attn.calls import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from qgen.compat.larql import gqa_attention, gqa_attention_with_weights
from qgen.compat.mlx import quantized_scaled_dot_product_attention
from qgen.compat.pallas import grouped_query_attention_reference
from qgen.compat.sglang import KVFP4QuantizeUtil

__all__ = [
    "KVFP4QuantizeUtil",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "gqa_attention",
    "gqa_attention_with_weights",
    "grouped_query_attention_reference",
    "per_token_quant",
    "per_token_quant_padding",
    "quantized_scaled_dot_product_attention",
]
