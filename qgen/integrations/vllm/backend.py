"""The classes that vLLM asks a back end for."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch

import qgen
from qgen.integrations.vllm.layer import Batch, PagedLayer
from qgen.integrations.vllm.plugin import check_version
from qgen.integrations.vllm.storage import NAMES, PAGE_UNIT, Packing

check_version()  # Another version may lack the names below.

from vllm.config import get_current_vllm_config  # noqa: E402
from vllm.v1.attention import backend as base  # noqa: E402
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode  # noqa: E402


class QgenBackend(base.AttentionBackend):
    """vLLM refuses, by name and at start-up, each feature that is not declared here."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *NAMES]
    forward_includes_kv_cache_update = False

    # A spec does not name its cache's dtype, and vLLM sizes pages with no configuration at hand. So layers leave this.
    packing: ClassVar[Packing]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["QgenImpl"]:
        return QgenImpl

    @staticmethod
    def get_builder_cls() -> type["QgenBuilder"]:
        return QgenBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [base.MultipleOf(PAGE_UNIT)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Those in which a head's part of a page is contiguous."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        """A connector may cut or transpose a page by tokens, whose bytes do not lie together in a packed one."""
        return False

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        return replace(spec, state_content_bytes=sum(cls.packing.token_bytes((spec.head_size, spec.head_size_v))))


class QgenBuilder(base.AttentionMetadataBuilder):
    """Hands on vLLM's own arrays, whose addresses are fixed. It never asks for cascade attention."""

    # Grids follow from the arrays' shapes and `max_query_len`, which all batches of such a graph share.
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            layer.impl.paged(layer).warm_up(
                layer.num_heads, layer.num_kv_heads, layer.dtype, layer.kv_cache_torch_dtype, device
            )

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step = common_attn_metadata
        if step.causal is not True:
            raise qgen.QgenError("qgen's back end serves only causal attention")
        return Batch(step.block_table_tensor, step.seq_lens, step.query_start_loc, step.max_query_len)


class QgenImpl(base.AttentionImpl):
    """A checkpoint's k_scale and v_scale belong to vLLM's FP8 caches, and are not used."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        # A model that picks its own back end skips vLLM's checks.
        if attn_type != base.AttentionType.DECODER:
            raise qgen.QgenError(f"qgen's back end serves decoders, and this model has {attn_type} attention")
        if kv_cache_dtype not in (names := QgenBackend.supported_kv_cache_dtypes):
            raise qgen.QgenError(f"qgen's back end has no cache of {kv_cache_dtype}; it has {', '.join(names)}")
        if unknown := [name for name, value in others.items() if value is not None]:
            raise qgen.QgenError(f"qgen's back end cannot serve this model's {', '.join(unknown)}")

        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = scale, kv_cache_dtype, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        packing = None
        if kv_cache_dtype in NAMES:
            config = get_current_vllm_config()
            packing = Packing.named(kv_cache_dtype, config.additional_config, config.model_config.dtype)
            QgenBackend.packing = packing
        self._kv_view_cache: PagedLayer | None = None  # vLLM clears this name when it frees the cache.
        self._make_paged = partial(
            PagedLayer, packing, scale=scale, window=sliding_window, softcap=logits_soft_cap, alibi_slopes=alibi_slopes
        )

    def paged(self, layer: Any) -> PagedLayer:
        """It is made late, since only the finished layer knows V's head size."""
        if self._kv_view_cache is None:
            self._kv_view_cache = self._make_paged((layer.head_size, layer.head_size_v), sinks=self.sinks)
        return self._kv_view_cache

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache.numel() and self.kv_sharing_target_layer_name is None:
            self.paged(layer).write(key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise qgen.QgenError("qgen's back end cannot quantize its output; turn off the pass fuse_attn_quant")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        self.paged(layer).attend(query, kv_cache, attn_metadata, output)
        return output
