import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import qgen
from qgen import QTensor, reference
from qgen.integrations.torch import attention as operator
from tests.arrays.conftest import to_torch
from tests.support import BACKENDS, assert_matches_reference, make_qkv, map_parts, normal, to_pages

X, SCALES = normal(0, (3, 3, 20, 64), "float16"), [0.3, 2.0, 7.0]
PACKED = reference.quantize(X, "affine4_g64", SCALES)


def scaled(tensor, tensor_scale):
    return QTensor(tensor.format, tensor.codes, tensor.scales, tensor.biases, tensor_scale)


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4", "affine4_t16", "float16"])
def test_the_reference_treats_each_head_as_a_tensor_of_its_own(format):
    heads = [reference.dequantize(reference.quantize(X[:, h], format, scale)) for h, scale in enumerate(SCALES)]
    assert_array_equal(reference.dequantize(reference.quantize(X, format, SCALES)), np.stack(heads, axis=1))


@pytest.mark.parametrize("place", ["numpy", "torch", "torch-cuda"], indirect=True)
def test_indexing_keeps_each_heads_scale(place):
    tensor, values = place.put(PACKED), reference.dequantize(PACKED)
    for key in (1, np.s_[:, 1], np.s_[0, -1, 2], np.s_[:, ::2], np.s_[:, 1:2, 4], np.s_[:, :, 5, None], [2, 0],
                np.s_[:, [2, 0, 2]], np.s_[[0, 1], [2, 1]], np.s_[:, None, :, :3], np.s_[:, :, [4, 1]],
                np.s_[:, :0], np.s_[:0, 1]):  # fmt: skip
        assert_array_equal(place.values(tensor[key]), place.indexed(values, key))


def test_transposes_and_pickles_keep_each_heads_scale():
    values = reference.dequantize(PACKED)
    assert_array_equal(reference.dequantize(PACKED[None].transpose(0, 1)), values[:, None])
    assert_array_equal(reference.dequantize(PACKED[:, 1:2].transpose(1, 2)), values[:, 1:2].swapaxes(1, 2))
    assert_array_equal(reference.dequantize(pickle.loads(pickle.dumps(PACKED))), values)
    assert PACKED.nbytes == scaled(PACKED, None).nbytes


def test_a_float32_array_is_wrapped_and_views_follow_it_but_copies_do_not(place):
    scales = place.put(np.array(SCALES, "f4"))
    tensor = scaled(place.put(PACKED), scales)
    view, copy = tensor[0, 1:], tensor[[0]]
    scales[:] = place.put(np.ones(3, "f4"))
    assert tensor.tensor_scale is scales and place.get(view.tensor_scale).tolist() == [1, 1]
    assert_array_equal(place.get(copy.tensor_scale), np.float32(SCALES))


def test_an_array_of_one_element_is_a_number():
    for one in (np.array([2.0]), torch.tensor(2.0), torch.tensor([2.0]), np.full((1, 1), 2, "f4")):
        assert scaled(PACKED, one).tensor_scale == 2.0


def test_rows_move_only_between_heads_of_equal_scale():
    pool = QTensor.zeros(PACKED.format, X.shape, tensor_scale=SCALES)
    for key, value in ((np.s_[:, :2], PACKED[:, 1:]), (np.s_[:, :, 0], PACKED[:, 0, :3]), (0, scaled(PACKED, 2)[0])):
        with pytest.raises(qgen.QgenError, match="each row must keep its factor"):
            pool[key] = value
    pool[:, [2, 0]], pool[:, 1] = PACKED[:, [2, 0]], PACKED[:, 1]
    assert_array_equal(reference.dequantize(pool), reference.dequantize(PACKED))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scaled(PACKED, [1, 2]), "each of the 3 heads"),
        (lambda: scaled(PACKED[0, 0], [1, 2, 3]), "no axis of heads"),
        (lambda: scaled(PACKED, [1, 0, 3]), r"tensor_scale\[1\] is 0"),
        (lambda: scaled(PACKED, [1, 2, 1e39]), r"tensor_scale\[2\]"),
        (lambda: scaled(PACKED, np.array([np.nan, 1, 1], "f4")), r"tensor_scale\[0\] is nan"),
        (lambda: scaled(PACKED, [True] * 3), "dtype bool"),
        (lambda: PACKED[:, :, 0], "moves the heads"),
        (lambda: PACKED[[0, 1, 2], :, [0, 1, 2]], "moves the heads"),
        (lambda: PACKED.transpose(0, 1), "leave axis -3 in place"),
    ],
)
def test_unfit_scales_are_refused(make, message):
    with pytest.raises(qgen.QgenError, match=message):
        make()


def test_scales_on_a_gpu_must_be_float32_and_beside_the_codes(standin_torch):
    on_gpu = map_parts(PACKED, lambda part: to_torch(part, "cuda"))
    for tensor, dtype, message in ((PACKED, "f4", "tensor is on the host"), (on_gpu, "f2", "must be float32")):
        with pytest.raises(qgen.QgenError, match=message):
            scaled(tensor, to_torch(np.ones(3, dtype), "cuda"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_scales_each_head(backend):
    q, k, v = make_qkv(heads=(8, 2), lengths=(1, 32))
    k_scales, v_scales = np.array([0.5, 9, 1.5], "f4")[::2], [3, 0.25]
    for pair in ((k_scales, v_scales), (2, v_scales), (k_scales, None)):
        assert_matches_reference(backend, q, scaled(k, pair[0]), scaled(v, pair[1]))


def test_paged_attention_scales_each_head():
    q, k, v = make_qkv(heads=(8, 2), lengths=(1, 32))
    *pools, table = to_pages(scaled(k, [0.5, 1.5]), scaled(v, [3, 0.25]), 16)
    assert_matches_reference("cpu", q, *pools, page_table=table, seq_lens=[30])


def test_prepared_calls_and_kernels_read_the_scales_as_they_are_now():
    q, k, v = make_qkv(heads=(8, 2), lengths=(1, 32))
    live, other = scaled(k, np.ones(2, "f4")), scaled(k, [0.25, 2])
    kernel = qgen.compile(qgen.AttentionSpec(head_dim=64, gqa=4, k_format=k.format, v_format=v.format))
    for call in (qgen.prepare(q, live, v), kernel.prepare(q, live, v)):
        live.tensor_scale[:] += [0.5, 1]
        assert_array_equal(call(k=other), kernel(q, other, v))
        np.testing.assert_allclose(call(), reference.attention(q, live, v), atol=5e-3)
    for call, replacement in ((qgen.prepare(q, live, v), k), (qgen.prepare(q, k, v), live)):
        with pytest.raises(qgen.QgenError, match="for each head"):
            call(k=replacement)


def test_the_operator_passes_the_scales_on():
    q, k, v = map_parts(make_qkv(heads=(8, 2), lengths=(1, 32)), to_torch)
    traced = torch.compile(operator, fullgraph=True, backend="eager")
    for pair in ((scaled(k, [0.5, 1.5]), scaled(v, 2)), (k, scaled(v, [3, 0.25]))):
        assert torch.equal(traced(q, *pair), qgen.attention(q, *pair))
    with pytest.raises(qgen.QgenError, match="another library's array"):
        operator(q, scaled(k, np.ones(2, "f4")), v)
