"""Hopper's kernel for latent attention, in the simulator."""

import numpy as np
import pytest

from qgen.runtime.simulated import counting
from tests.ops.test_v_in_k import assert_latent_matches
from tests.support import make_qkv, needs_nvrtc, to_pages

pytestmark = needs_nvrtc
BACKEND = "sim:sm_90a"


def paged(dtype="bfloat16", format="bfloat16", heads=64, lengths=(200,), queries=1):
    tokens = -(-max(lengths) // 64) * 64
    q, k, _ = make_qkv(dtype, format, batch=len(lengths), heads=(heads, 1), dims=(576, 576), lengths=(queries, tokens))
    pool, _, table = to_pages(k, k, 64)
    return q, pool, {"page_table": table, "seq_lens": np.array(lengths)}


def check(q, k, **options):
    with counting() as launches:
        assert_latent_matches(BACKEND, q, k, 512, **options)
    assert launches[-1].launch.entry == "wgmma_mla"
    return launches[-1]


def test_blocks_take_several_splits_and_merge_them():
    q, pool, options = paged(lengths=(70, 0, 600, 1))
    assert check(q, pool, **options).launch.grid[0] > 1
