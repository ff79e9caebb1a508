from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import qgen
from qgen import reference
from qgen.codegen.attention import plan_attention
from qgen.codegen.cpu import decode, prefill
from qgen.codegen.variant import Problem, variant_of
from qgen.ir.options import BlockLists
from qgen.ir.target import Target
from qgen.reference.accuracy import BOUNDS, relative_error
from tests.guard_page import before_a_guard_page
from tests.strategies import new_format
from tests.support import make_qkv, normal

# The second source has no pages, and takes the call's V for its K and the call's K for its V.
TWO_SOURCES = """
struct Swapped : Config {
  using K = Source::V;
  using V = Source::K;
  static constexpr bool PAGED = false;
  static Tensor k(const Args& args, const RowTile& tile) { return Source::v(args, tile); }
  static Tensor v(const Args& args, const RowTile& tile) { return Source::k(args, tile); }
  PRODUCTS
};

struct Both : KIND<Config> {
  KIND<Swapped> second;
  Partial more[Swapped::ROWS];

  void attend(const Args& args, const RowTile& tile, Partial* partials) {
    KIND<Config>::attend(args, tile, partials);
    second.attend(args, tile, more);
    merge(partials, more, tile.rows);
  }
};

"""


@pytest.mark.parametrize(
    ("kernel", "kind", "products", "queries"),
    [
        (decode, "Decode", "using QK = FloatQK<Swapped>; using PV = FloatPV<Swapped>;", 1),
        (prefill, "Prefill", "using QK = FloatTileQK<Swapped>; using PV = FloatTilePV<Swapped>;", 9),
    ],
    ids=["decode", "prefill"],
)
def test_one_module_attends_over_two_formats(monkeypatch, kernel, kind, products, queries):
    generate = kernel.module

    def with_two_sources(*args):
        module = generate(*args)
        head, entry = module.source.rsplit("KERNEL int", 1)
        both = TWO_SOURCES.replace("KIND", kind).replace("PRODUCTS", products)
        return replace(module, source=f"{head}{both}KERNEL int{entry.replace(f'{kind}<Config>', 'Both')}")

    monkeypatch.setattr(kernel, "module", with_two_sources)
    # No other test has this variant, so no cache holds a kernel for it or keeps this one.
    _, k, v = make_qkv("float32", "affine5_g16", "fp8_e5m2", batch=2, heads=(7, 1), lengths=(1, 150), dims=(96, 96))
    v = qgen.QTensor("fp8_e5m2", v.codes, tensor_scale=0.5, dtype="float32")
    q = normal(0, (1, 7, queries, 96))
    out = qgen.attention(q, k, v, page_table=np.array([[1]]), seq_lens=[150], backend="cpu")

    (k0, k1), (v0, v1) = reference.dequantize(k), reference.dequantize(v)
    expected = reference.attention(q, np.concatenate([k1, v0], 1)[None], np.concatenate([v1, k0], 1)[None])
    assert relative_error(out, expected) <= BOUNDS["float32"]


@pytest.mark.parametrize("bits", [(1, 3), (5, 1), (2, 6)])
def test_decode_reads_no_byte_past_a_row_of_narrow_codes(bits):
    q, *values = make_qkv("float32", "float32", heads=(4, 1), lengths=(1, 64))
    formats = (new_format(element=f"uint{n}", block=32, scale="float16", zero=2 ** (n - 1)) for n in bits)
    k, v = map(reference.quantize, values, formats)
    guarded = (qgen.QTensor(x.format, before_a_guard_page(x.codes), x.scales) for x in (k, v))
    assert relative_error(qgen.attention(q, *guarded, backend="cpu"), reference.attention(q, k, v)) <= BOUNDS["float32"]


def test_prefill_keeps_the_stores_of_rows_that_are_one_vector_wide():
    q, k, v = make_qkv("float32", "float32", heads=(2, 1), lengths=(18, 100), dims=(8, 8))
    assert relative_error(qgen.attention(q, k, v, backend="cpu"), reference.attention(q, k, v)) <= BOUNDS["float32"]


@pytest.mark.parametrize("role", [0, 1], ids=["k", "v"])
def test_decode_reads_every_fp8_code_under_extreme_scales(role):
    """Request i has code i in one channel of one key. K and V are scaled by up to 2^80, and q by the inverse."""
    q, k, v = make_qkv("float32", "mxfp8", batch=256, heads=(4, 1), lengths=(1, 40), dims=(64, 64))
    requests, shifts = np.arange(256), np.resize([-80, 0, 80], (256, 1, 1, 1))
    (k, v)[role].codes.view("u1")[requests, 0, requests % 40, requests % 64] = requests
    k, v = (qgen.QTensor("mxfp8", x.codes, (x.scales + shifts).astype("u1"), dtype="float32") for x in (k, v))
    q = (q * 2.0**-shifts).astype("f4")
    out, expected = (
        attend(q, k, v) * 2.0**-shifts for attend in (partial(qgen.attention, backend="cpu"), reference.attention)
    )
    has_nan = np.isnan(expected).any(axis=(1, 2, 3))
    assert requests[has_nan].tolist() == [0x7F, 0xFF]
    assert (np.isnan(out) == np.isnan(expected)).all()
    assert relative_error(out[~has_nan], expected[~has_nan]) <= BOUNDS["float32"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("lengths", [[9000, 1, 0, 2500], [1500, 3]], ids=["heads together", "heads apart"])
def test_decode_splits_small_pages_on_every_head(monkeypatch, threads, lengths):
    monkeypatch.setenv("QGEN_NUM_THREADS", str(threads))
    _, k, v = make_qkv("float16", "affine4_g64", batch=300, heads=(12, 3), lengths=(1, 4), dims=(128, 128))
    q = normal(1, (len(lengths), 12, 2, 128)).astype("f2")
    table = np.random.default_rng(0).integers(300, size=(len(lengths), 2250))
    options = {"page_table": table, "seq_lens": lengths}
    out = qgen.attention(q, k, v, backend="cpu", **options)
    assert relative_error(out, reference.attention(q, k, v, **options)) <= BOUNDS["float16"]


@pytest.mark.parametrize(
    ("gqa", "facts", "entries"),
    [
        (4, {"q_len": 4}, ["decode"]),
        (4, {"q_len": 5}, ["prefill"]),
        (4, {"q_len": 64, "ragged": True}, ["decode", "prefill"]),
        (4, {"q_len": 64, "ragged": True, "max_query_len": 4}, ["decode"]),
        (4, {"q_len": 0, "weights": "sum"}, ["decode", "weights"]),
        (4, {"q_len": 64, "lists": BlockLists(4, 16, 2)}, ["decode"]),
        (4, {"q_len": 64, "lists": BlockLists(5, 16, 2)}, ["prefill"]),
        (32, {"q_len": 64, "ragged": True, "max_query_len": 1}, ["prefill"]),
    ],
)
def test_each_request_has_one_launch(gqa, facts, entries):
    variant = variant_of(
        qgen.AttentionSpec(head_dim=64, gqa=gqa, k_format="int8", v_format="int8", key_blocks="lists" in facts)
    )
    problem = Problem(batch=8, kv_heads=2, kv_len=512, processors=2, **facts)
    launches = plan_attention(variant, problem, Target("avx2")).launches
    assert [launch.entry for launch in launches] == entries
    served = [launch.scalars for launch in launches if launch.entry != "weights"]
    for queries in range(problem.most_queries + 1):
        assert sum(scalars["min_queries"] <= queries <= scalars["max_queries"] for scalars in served) == 1
    assert served[0]["min_queries"] == 0
