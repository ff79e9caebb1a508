"""Every mask and score function of attn-gym, at any size, and what eager FlexAttention makes of a function."""

import math
import warnings
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn.attention import flex_attention as flex


class Case(NamedTuple):
    score_mod: Any = None
    mask_mod: Any = None
    block_mask: Any = None  # Where attn-gym builds one, it means what `mask_mod` does.
    queries: int | None = None  # There are fewer queries than keys.


def eager(query, key, value, score_mod=None, mask_mod=None, **options):
    """The output and the LSE. Eager FlexAttention reads only a BlockMask's function, and need not go through Dynamo."""
    one = torch.ones(1, 1, 1, dtype=torch.int32)
    lengths = query.shape[2], key.shape[2]
    mask = flex.BlockMask.from_kv_blocks(one, one[None] - 1, BLOCK_SIZE=lengths, mask_mod=mask_mod, seq_lengths=lengths)
    with mock.patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # On the CPU it refuses to return the LSE, which its operator computes all the same.
        scale = options.get("scale", query.shape[-1] ** -0.5)
        out, lse, _ = flex.flex_attention_hop(
            query, key, value, score_mod or (lambda score, *_: score), mask.as_tuple(), scale, {}
        )
    return out, lse * math.log(2)


def attn_gym_cases(tokens, heads):
    """A function that builds each case, by name, for batch 1. `tokens` is a power of 4, and at least 64."""
    from attn_gym.masks import (
        batchify,
        block_diffusion,
        causal,
        dilated_sliding_window,
        document_mask,
        flamingo,
        global_sliding_window,
        jetspec,
        natten,
        prefix_lm,
        shared_prefix,
        sliding_window,
        sta,
        svg,
        vsa,
    )  # fmt: skip
    from attn_gym.mods import activation, alibi, graphormer, latent_attention, sandwich, softcapping

    side, part = math.isqrt(tokens), tokens // 16
    kernel, tile = side // 4 + 1, side // 4
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    def integers(end, *shape):
        return torch.randint(end, shape, generator=random, dtype=torch.int32)

    cuts = (torch.randperm(tokens - 1, generator=random)[:15] + 1).sort().values
    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([tokens])])
    top_tiles = normal(1, heads, 16, 16).topk(4).indices.int()
    tile_sizes = (integers(2 * part, 16) + 1).clamp(max=part)
    starts = integers(tokens // 2, 16)
    tree = jetspec.build_tree_ancestor_matrix([-1, *(node // 2 for node in range(part - 1))], "cpu")

    masks = {
        "causal": lambda: causal.causal_mask,
        "batchify": lambda: batchify.batchify_mask_mod(causal.causal_mask, 3 * part),
        "block_diffusion": lambda: block_diffusion.generate_block_diffusion_mask(tokens // 2, part),
        "dilated_sliding_window": lambda: dilated_sliding_window.generate_dilated_sliding_window(2 * part, 2),
        "document": lambda: document_mask.generate_doc_mask_mod(causal.causal_mask, offsets),
        "packed_document": lambda: document_mask.generate_packed_causal_doc_mask_mod(offsets),
        "flamingo": lambda: flamingo.generate_vision_cross_attention_mask_mod(
            torch.stack([starts, starts + 4 * part], 1), part
        ),
        "global_sliding_window": lambda: global_sliding_window.generate_global_sliding_window(
            part, torch.arange(tokens) % (tokens // 3) == 0
        ),
        "jetspec_training": lambda: jetspec.generate_jetspec_training_mask_mod(2 * part, part),
        "natten": lambda: natten.generate_natten(side, side, kernel, kernel),
        "tiled_natten": lambda: natten.generate_tiled_natten(side, side, kernel, kernel, tile, tile),
        "morton_natten": lambda: natten.generate_morton_natten(side, side, kernel, kernel),
        "prefix_lm": lambda: prefix_lm.generate_prefix_lm_mask(3 * part),
        "shared_prefix": lambda: shared_prefix.generate_shared_prefix_mask_mod(offsets, torch.arange(16) // 4 * 4),
        "sliding_window": lambda: sliding_window.generate_sliding_window(2 * part),
        "sta_2d": lambda: sta.generate_sta_mask_mod_2d((3 * tile, side), (2 * tile,) * 2, (tile,) * 2, 2 * part),
        "sta_3d": lambda: sta.generate_sta_mask_mod_3d((4, side // 2, side // 2), (2, tile, tile), (1, tile, tile)),
        "svg_spatial": lambda: svg.generate_spatial_head_mask_mod(part, 15, part, round_width=part // 2),
        "svg_spatial_sink": lambda: svg.generate_spatial_head_mask_mod(part, 15, part, 2, True, part // 2),
        "svg_temporal": lambda: svg.generate_temporal_head_mask_mod(part, 5, 3 * part),
        "vsa_padding": lambda: vsa.generate_vsa_padding_mask_mod(tile_sizes, part),
    }
    scores = {
        "activation_gelu": activation.generate_activation_score_mod,
        "activation_relu": lambda: activation.generate_activation_score_mod(torch.nn.functional.relu),
        "activation_sigmoid": lambda: activation.generate_activation_score_mod(torch.sigmoid),
        "alibi": lambda: alibi.generate_alibi_bias(heads),
        "graphormer_spatial": lambda: graphormer.generate_graphormer_spatial_bias(
            normal(heads, 7), integers(7, 1, tokens, tokens)
        ),
        "graphormer_edge": lambda: graphormer.generate_graphormer_edge_bias(
            normal(heads, 3, 5), integers(5, 1, tokens, tokens, 3), integers(4, 1, tokens, tokens)
        ),
        "mla_rope": lambda: latent_attention.generate_mla_rope_score_mod(
            normal(1, heads, tokens, 16), normal(1, 1, tokens, 16), heads, 0.25
        ),
        "sandwich": lambda: sandwich.generate_sandwich_bias(heads, tokens),
        "softcap": lambda: softcapping.generate_tanh_softcap(2),
        "softcap_approx": lambda: softcapping.generate_tanh_softcap(2, approx=True),
    }

    def top_k(build, sizes, **options):
        lists = build(top_tiles, part, 16, variable_block_sizes=sizes, **options)
        return Case(mask_mod=vsa.generate_vsa_mask_mod(top_tiles, part, sizes), block_mask=lists)

    return {
        **{name: lambda make=make: Case(mask_mod=make()) for name, make in masks.items()},
        **{name: lambda make=make: Case(score_mod=make()) for name, make in scores.items()},
        "causal_fast": lambda: Case(
            mask_mod=causal.causal_mask,
            block_mask=causal.create_causal_block_mask_fast(None, None, tokens, tokens, "cpu", min(128, 2 * part)),
        ),
        "jetspec_tree": lambda: Case(
            mask_mod=jetspec.generate_jetspec_tree_causal_mask_mod(tokens - part, tree), queries=part
        ),
        "vsa": lambda: top_k(vsa.create_vsa_block_mask, None),
        "vsa_padded": lambda: top_k(vsa.create_vsa_block_mask, tile_sizes),
        "vsa_flash": lambda: top_k(vsa.create_vsa_flash_block_mask, tile_sizes, kv_block_size=part // 2),
    }
