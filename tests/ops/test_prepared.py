"""`qgen.prepare` on the host's back ends. tests/runtime/test_launches.py has what only a GPU does."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch

import qgen
from qgen import reference
from qgen.reference.accuracy import relative_error
from tests.support import HOST_BACKENDS, SIM, make_qkv, map_parts, normal, to_pages

Q, K, V = make_qkv(batch=2, lengths=(1, 64))
SPEC = qgen.AttentionSpec(head_dim=64, gqa=4, k_format="affine4_g64", v_format="affine4_g64", softcap=True)


def is_right(out, *tensors, **options):
    return relative_error(out, reference.attention(*tensors, **options)) < 2e-3


def scattered(array):
    return array.repeat(2, -1)[..., ::2]


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("lay_out", [np.copy, scattered])
def test_a_call_reads_what_its_arrays_hold_now(backend, lay_out):
    *pools, table = to_pages(K, V, 16)
    q, (k, v), lengths = lay_out(Q), map_parts(pools, lay_out), np.array([64, 5], "u1")
    options = {"page_table": table, "seq_lens": lengths, "return_lse": True}
    call = qgen.prepare(q, k, v, **options, backend=backend)
    first = call()
    q[...], lengths[:], table[:], v.scales[...] = normal(5, q.shape), [17, 64], table[::-1].copy(), v.scales * 2
    out, lse = call()
    assert out is first[0] and lse is first[1]
    true_out, true_lse = reference.attention(q, k, v, **options)
    assert relative_error(out, true_out) < 2e-3 and relative_error(lse, true_lse) < 2e-3


@pytest.mark.parametrize("lay_out", [np.copy, scattered])
def test_preparing_writes_nothing(lay_out):
    out = lay_out(np.full_like(Q, 7))
    call = qgen.prepare(Q, K, V, out=out)
    assert (out == 7).all()
    assert call() is out and is_right(out, Q, K, V)


def test_a_call_keeps_alive_what_it_reads_and_copies_lists():
    lengths = [60, 9]
    call = qgen.prepare(*map_parts((Q, K, V), np.copy), seq_lens=lengths, mask=True, bias=0.5, sinks=[0, 1, 2, 3])
    lengths[0] = 1
    gc.collect()
    litter = [np.zeros(size, np.uint8) for size in (1, 8, 16, 32, 512, 1024, 4096) for _ in range(20)]
    assert is_right(call(), Q, K, V, seq_lens=[60, 9], bias=0.5, sinks=[0, 1, 2, 3]) and litter


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("lay_out", [np.copy, scattered])
def test_replacements_serve_one_call(backend, lay_out):
    def arguments(seed):
        q, k, v = map_parts(make_qkv(batch=2, lengths=(1, 64), seed=seed), lay_out)
        lengths, table = np.array([64 - 9 * seed, 5 + seed], "i2"), normal(seed, 64)
        return {"q": q, "k": k, "v": v, "seq_lens": lengths, "bias": normal(seed, 64), "params": {"table": table}}

    fixed = {"score_mod": lambda score, b, h, q_pos, kv_pos, table: score + table[kv_pos]}
    bound, others = arguments(0), arguments(1)
    call = qgen.prepare(**bound, **fixed, out=lay_out(np.empty_like(Q)), backend=backend)
    for name, other in others.items():
        assert is_right(call(**{name: other}), **bound | {name: other}, **fixed), name
    own, mine = call().copy(), lay_out(np.empty_like(Q))
    assert call(**others, out=mine) is mine and is_right(mine, **others, **fixed)
    np.testing.assert_array_equal(call(out=None), own)
    assert is_right(own, **bound, **fixed)


def test_packed_queries_can_be_replaced():
    q, starts = normal(0, (5, 4, 64), "float16"), np.array([0, 1, 2])
    call = qgen.prepare(q, K, V, cu_seqlens_q=starts, max_query_len=3, return_lse=True)
    other, mine = {"q": normal(1, q.shape, "float16"), "cu_seqlens_q": np.array([0, 3, 4])}, np.empty_like(q)
    out, lse = call(**other, out=mine)
    assert out is mine and is_right(out, k=K, v=V, **other) and not out[4].any() and (lse[4] == -np.inf).all()


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"q": Q[:1]}, r"q is float16 \(1, 4, 1, 64\).* prepared for float16 \(2, 4, 1, 64\)"),
        ({"q": Q.astype("f4")}, "q is float32"),
        ({"q": scattered(Q)}, r"strides \(1024, 256, 256, 4\)"),
        ({"q": None}, "q is a NoneType"),
        ({"k": K[:, :, :60]}, r"k.codes is uint32 \(2, 1, 60, 8\)"),
        ({"k": qgen.reference.dequantize(K)}, "k is float16 .* prepared for affine4_g64"),
        ({"v": qgen.QTensor(V.format, V.codes, V.scales, V.biases, 2)}, "tensor_scale of 2"),
        ({"seq_lens": np.array([1, 2], "i4")}, "seq_lens is int32"),
        ({"seq_lens": [65, 0]}, r"seq_lens\[0\] is 65"),
        ({"kv_start": [0, 0]}, "only its arrays, q, out, seq_lens, k, v; to change kv_start"),
        ({"scale": 2.0}, "to change scale"),
        ({"bogus": None}, "only its arrays"),
        ({"out": np.broadcast_to(Q, Q.shape)}, "out is read-only"),
        ({"out": Q}, "out shares memory with an input"),
    ],
)
def test_a_replacement_that_does_not_fit_is_refused_before_anything_is_written(replacements, message):
    call = qgen.prepare(Q, K, V, seq_lens=[64, 9], out=(out := np.full_like(Q, 7)))
    with pytest.raises(qgen.QgenError, match=message):
        call(**replacements)
    assert (out == 7).all()


def test_a_call_is_not_fed_its_own_output():
    call = qgen.prepare(Q, K, V)
    with pytest.raises(qgen.QgenError, match="shares memory"):
        call(q=call())


def test_an_out_that_was_prepared_over_q_still_works():
    q = Q.copy()
    assert qgen.prepare(q, K, V, out=q)() is q and is_right(q, Q, K, V)


@pytest.mark.parametrize("backend", [SIM])
def test_a_replacement_must_be_as_aligned_as_the_kernel_assumes(backend):
    q, k, v = make_qkv(k="float16")
    askew = np.empty(k.size + 1, k.dtype)[1:].reshape(k.shape)
    with pytest.raises(qgen.QgenError, match=r"k lies at .* a multiple of 16"):
        qgen.prepare(q, k, v, backend=backend)(k=askew)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("dtype", ["i4", "u8"])
def test_indices_are_checked_when_preparing_and_at_every_call(backend, dtype):
    starts, offsets, q = np.array([0, 1, 2], dtype), np.zeros(2, dtype), Q[:, :, 0].repeat(2, 0)
    options = {"cu_seqlens_q": starts, "q_offset": offsets, "max_query_len": 1, "backend": backend}
    call = qgen.prepare(q, K, V, **options, out=(out := np.full_like(q, 7)))
    starts[2] = 3
    for attempt in (call, lambda: qgen.prepare(q, K, V, **options)):
        with pytest.raises(qgen.QgenError, match="request 1 2 queries; max_query_len is 1"):
            attempt()
    if dtype == "u8":  # As an int64, this would be a legal -1.
        starts[2], offsets[0] = 2, 2**64 - 1
        with pytest.raises(qgen.QgenError, match=r"q_offset\[0\] is 18446744073709551615"):
            call()
    assert (out == 7).all()


def test_a_tensor_that_has_moved_is_noticed():
    q = torch.from_numpy(Q).clone()
    call = qgen.prepare(q, K, V)
    q.set_(q.clone())
    with pytest.raises(qgen.QgenError, match="q has been resized or given new storage"):
        call()
    assert is_right(call(q=q), Q, K, V)


def test_a_negated_view_is_read_but_neither_bound_nor_written():
    q = torch.complex(torch.zeros(Q.shape), torch.from_numpy(-Q).float()).conj().imag
    assert q.is_neg() and is_right(qgen.attention(q, K, V), Q, K, V)
    with pytest.raises(qgen.QgenError, match="q is a negated view"):
        qgen.prepare(q, K, V)
    with pytest.raises(qgen.QgenError, match="out is read-only"):
        qgen.attention(q, K, V, out=q)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_call_cannot_be_copied(duplicate):
    with pytest.raises(qgen.QgenError, match="prepare another"):
        duplicate(qgen.prepare(Q, K, V))


def test_a_call_with_nothing_to_do():
    call = qgen.prepare(Q[:, :, :0], K, V, seq_lens=np.array([1, 2]))
    assert call(q=Q[:, :, :0]).shape == (2, 4, 0, 64)
    with pytest.raises(qgen.QgenError, match=r"seq_lens\[1\] is 99"):
        call(seq_lens=[1, 99])


def test_a_kernel_prepares_only_what_its_spec_says():
    kernel = qgen.compile(SPEC)
    np.testing.assert_array_equal(kernel.prepare(Q, K, V, softcap=1)(), qgen.attention(Q, K, V, softcap=1))
    with pytest.raises(qgen.QgenError, match="needs softcap"):
        kernel.prepare(Q, K, V)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_a_kernel_that_has_been_called_can_be_copied(duplicate):
    kernel = qgen.compile(SPEC)
    expected = [kernel(Q, K, V, softcap=1) for _ in range(2)][-1]
    np.testing.assert_array_equal(duplicate(kernel)(Q, K, V, softcap=1), expected)


def test_a_kernel_refuses_an_unknown_argument_whatever_came_before():
    kernel = qgen.compile(SPEC)
    kernel(Q, K, V, softcap=1)
    for name in ("bogus", "backend"):
        with pytest.raises(TypeError, match=f"no argument '{name}'"):
            kernel(Q, K, V, softcap=1, **{name: None})
