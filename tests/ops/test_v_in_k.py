"""V as a view of K's first channels, which kernels load once."""

import json

import numpy as np
import pytest

import qgen
from qgen import AttentionSpec, QTensor, reference
from qgen.arrays.attention_arguments import split_attention
from qgen.reference.accuracy import BOUNDS, relative_error
from qgen.runtime.simulated import counting
from tests.support import BACKENDS, make_qkv, map_parts, needs_nvrtc, normal, run_on, to_pages

slow = pytest.mark.slow


def attend_latent(q, k, channels, **options):
    """The view is made here, where a GPU's copy of k already exists."""
    return qgen.attention(q, k, k[..., :channels], **options)


def assert_latent_matches(backend, q, k, channels, **options):
    assert split_attention(q, k, k[..., :channels], {}).v_in_k
    out, lse = run_on(backend, attend_latent, q, k, channels, return_lse=True, **options)
    true_out, true_lse = reference.attention(q, k, k[..., :channels], return_lse=True, **options)
    bound = BOUNDS[q.dtype.name]
    assert relative_error(out, true_out) <= bound
    np.testing.assert_allclose(lse, true_lse, rtol=bound, atol=2 * bound)


def small(format="affine4_g32", heads=4, seed=0):
    return make_qkv(k=format, heads=(heads, 1), dims=(96, 96), lengths=(1, 150), seed=seed)[:2]


def is_seen(k, v):
    return split_attention(np.zeros((*k.shape[:2], 1, k.shape[3]), "f2"), k, v, {}).v_in_k


@pytest.mark.parametrize("format", ["float16", "affine4_g32", "affine3_t16", "int8", "fp8_block128", "q4_1", "nvfp4"])
def test_only_a_view_of_the_first_channels_is_seen(format):
    k = make_qkv(k=format, batch=2, heads=(2, 2), dims=(256, 256), lengths=(1, 32))[1]
    assert is_seen(k, k[..., :128]) and is_seen(k[1:, :, 16:], k[..., :128][1:, :, 16:])
    assert not is_seen(k, k[..., 128:])
    assert not is_seen(k, map_parts(k, np.copy)[..., :128])
    assert not is_seen(k, k.transpose(1, 0, 2, 3)[..., :128])


def test_every_part_and_factor_must_be_the_same():
    k = make_qkv(k="affine4_g32", heads=(2, 2))[1]
    v, factors = k[..., :32], np.array([1, 2], "f4")

    def scaled(tensor, factor):
        return QTensor(tensor.format, tensor.codes, tensor.scales, tensor.biases, factor)

    assert not is_seen(k, QTensor(v.format, v.codes, v.scales, k.biases[..., 1:]))
    assert not is_seen(k, QTensor("affine8_g16", v.codes, v.scales, v.biases))
    assert is_seen(scaled(k, 2), scaled(v, 2)) and is_seen(scaled(k, factors), scaled(k, factors)[..., :32])
    for ours, theirs in ((2, None), (factors, None), (None, factors), (factors, factors.copy())):
        assert not is_seen(scaled(k, ours), scaled(v, theirs))
    rotated = make_qkv(k="rot4")[1]
    assert not is_seen(rotated, QTensor("rot4", rotated.codes[..., :16], rotated.scales))


def test_the_flag_is_stored_only_where_it_is_set():
    spec = AttentionSpec(head_dim=576, v_head_dim=512, k_format="int8", v_in_k=True)
    assert spec.v_format == "int8" and AttentionSpec.from_json(spec.to_json()) == spec
    assert "v_in_k" not in json.loads(AttentionSpec(head_dim=64).to_json())


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"v_head_dim": 128}, "at most K's 64"), ({"v_format": "int8"}, "one format"), ({"k_format": "rot4"}, "rotate")],
)
def test_a_spec_whose_v_cannot_lie_in_k_is_refused(fields, message):
    with pytest.raises(qgen.QgenError, match=message):
        qgen.compile(AttentionSpec(head_dim=64, v_in_k=True, **fields))


def test_calls_that_look_alike_keep_apart():
    (q, k), (_, other) = small(), small(seed=1)
    fields = {"head_dim": 96, "v_head_dim": 64, "gqa": 4, "k_format": k.format, "v_format": k.format}
    plain, latent = (qgen.compile(AttentionSpec(**fields, v_in_k=flag)) for flag in (False, True))
    for v in (k[..., :64], other[..., :64], k[..., :64]):
        for attend in (qgen.attention, plain):
            assert relative_error(attend(q, k, v), reference.attention(q, k, v)) < 2e-3
    assert np.array_equal(latent(q, k, k[..., :64]), plain(q, k, k[..., :64]))
    with pytest.raises(qgen.QgenError, match="the arguments have v_in_k=False"):
        latent(q, k, other[..., :64])

    call = qgen.prepare(q, k, k[..., :64])
    assert np.array_equal(call(k=other, v=other[..., :64]), plain(q, other, other[..., :64]))
    for replacement in ({"k": other}, {"v": other[..., :64]}):
        with pytest.raises(qgen.QgenError, match="v is not a view of k's first channels"):
            call(**replacement)
    assert np.array_equal(plain.prepare(q, k, k[..., :64])(k=other), plain(q, other, k[..., :64]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("heads", [4, 40])
def test_decode_and_prefill_match_the_reference(backend, heads):
    assert_latent_matches(backend, *small(heads=heads), 64)


@needs_nvrtc
def test_many_rows_over_a_narrow_head():
    q, k, _ = make_qkv("float32", "float32", heads=(20, 1), dims=(32, 32))
    assert_latent_matches("sim", q, k, 16)


@needs_nvrtc
@pytest.mark.parametrize(("heads", "dtype"), [(4, "f2"), (40, "f2"), pytest.param(4, "f4", marks=slow)])
def test_a_gpu_asks_for_each_row_of_codes_once(heads, dtype):
    q, k = small(heads=heads)
    q, k = q.astype(dtype), k[:, :, :128]
    with counting() as launches:
        attend_latent(q, k, 64, backend="sim")
    ((_, arrays, counters),) = launches
    assert counters.memory[arrays.index("k_codes")].bytes_read == k.codes.nbytes  # A read of V would count too.


@slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("heads", [3, 40])
@pytest.mark.parametrize(
    ("dtype", "format", "dims", "option"),
    [
        ("bfloat16", "bfloat16", (300, 290), "mask"),
        ("bfloat16", "affine3_t16", (96, 32), "key_blocks"),
        ("float16", "int8", (72, 41), None),
        ("float16", "q4_1", (160, 96), "key_blocks"),
        ("float32", "fp8_block128", (192, 128), None),
    ],
)
def test_formats_and_options_match_the_reference(backend, heads, dtype, format, dims, option):
    q, k, _ = make_qkv(dtype, format, batch=2, heads=(heads, 1), dims=(dims[0],) * 2, lengths=(1, 320))
    pool, _, table = to_pages(k, k, 16)
    options = {
        "mask": {"mask": (normal(0, (2, 1, 1, 320)) > 0) & (np.arange(320) // 64 != 1)},
        "key_blocks": {"key_blocks": np.array([[[[9, -1, 2, 5, 0, 7]]]]), "block_size": (1, 32)},
    }.get(option, {})
    assert_latent_matches(backend, q, pool, dims[1], page_table=table, seq_lens=np.array([320, 77]), **options)


@slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_match_the_reference(backend):
    q, k = small()
    _, weights = run_on(backend, attend_latent, q, k, 64, return_weights="all")
    assert relative_error(weights, reference.attention(q, k, k[..., :64], return_weights="all")[1]) < 2e-3


def test_the_pytorch_operator_keeps_the_view(monkeypatch):
    torch = pytest.importorskip("torch")
    from qgen.integrations.torch import attention, custom_op

    def spy(q, k, v, **options):
        seen.append(split_attention(q, k, v, {}).v_in_k)
        return qgen.attention(q, k, v, **options)

    seen, (q, k) = [], small()
    monkeypatch.setattr(custom_op, "eager_attention", spy)
    query, keys = map_parts((q, k), torch.from_numpy)
    assert np.array_equal(attention(query, keys, keys[..., :64]), attend_latent(q, k, 64)) and seen == [True]
