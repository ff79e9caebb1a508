"""Renders the sample kernels in generated/. They are for reading and for review; qgen never loads them."""

from pathlib import Path

from qgen import AttentionSpec
from qgen.codegen.attention import attention_source
from qgen.codegen.quantize import plan_conversion
from qgen.formats.catalogue import row_layout
from qgen.ir.target import Target

FOLDER = Path(__file__).parents[1] / "generated"
AVX512 = "avx512+vnni+vbmi+bf16"


def same_document(b, h, q_pos, kv_pos, document):
    return document[b, q_pos] == document[b, kv_pos]


def attention(target: str, phase: str, kv: str, dtype: str = "float16", **options: object) -> str:
    spec = AttentionSpec(head_dim=128, gqa=4, dtype=dtype, k_format=kv, v_format=kv, **options)
    return attention_source(spec, Target.parse(target), phase)


def conversion(target: str, format: str, encodes: bool) -> str:
    plan = plan_conversion(row_layout(format, 128, "float16"), "float16", Target.parse(target), encodes, (1, 1, 1, 128))
    return plan.main.module.source


def sources() -> dict[str, str]:
    documents = {"causal": True, "mask_mod": same_document, "params": {"document": [[0]]}}
    return {
        "decode_affine4_sm_90.cu": attention("sm_90", "decode", "affine4_g64"),
        "decode_fp8_paged_sm_80.cu": attention("sm_80", "decode", "fp8_e4m3", "bfloat16", paged=True, softcap=True),
        "prefill_float16_sm_90.cu": attention("sm_90", "prefill", "float16", causal=True),
        "prefill_affine4_paged_sm_90a.cu": attention("sm_90a", "prefill", "affine4_g64", causal=True, paged=True),
        "general_q4_0_documents_sm_75.cu": attention("sm_75", "prefill", "q4_0", "float32", **documents),
        "quantize_affine4_sm_90.cu": conversion("sm_90", "affine4_g64", True),
        "dequantize_mxfp4_sm_90.cu": conversion("sm_90", "mxfp4", False),
        "decode_affine4_avx512.cpp": attention(AVX512, "decode", "affine4_g64"),
        "decode_fp8_neon.cpp": attention("neon", "decode", "fp8_e4m3"),
        "prefill_bfloat16_avx512.cpp": attention(AVX512, "prefill", "bfloat16", "bfloat16", causal=True),
        "quantize_q4_0_avx2.cpp": conversion("avx2", "q4_0", True),
    }


if __name__ == "__main__":
    rendered = sources()
    FOLDER.mkdir(exist_ok=True)
    for stale in {*FOLDER.glob("*.cu"), *FOLDER.glob("*.cpp")} - {FOLDER / name for name in rendered}:
        stale.unlink()
    for name, source in rendered.items():
        (FOLDER / name).write_text(source)
