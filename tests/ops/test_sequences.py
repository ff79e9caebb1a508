"""Calls that look alike, one after another: nothing of one call may reach the next.

`scripts/fuzz.py` draws more of them, also under AddressSanitizer.
"""

import numpy as np
import pytest
from hypothesis import given, settings

from tests import sequences
from tests.support import HOST_BACKENDS, assert_matches_reference, make_qkv


@settings(max_examples=40)
@given(sequence=sequences.sequences())
def test_on_the_cpu(sequence):
    sequence.check("cpu")


@settings(max_examples=4)
@given(sequence=sequences.sequences(most_calls=4))
def test_over_the_stand_in(standin_gpu, sequence):
    with standin_gpu(sms=2):
        sequence.check("cuda")


@pytest.mark.parametrize("backend", [*HOST_BACKENDS, "cuda"])
@pytest.mark.parametrize("option", [{"mask": True}, {"mask": False}, {"bias": 0.5}], ids=str)
def test_a_number_for_an_array_is_not_read_after_it_is_freed(backend, option, request):
    if backend == "cuda":
        request.getfixturevalue("standin")
    tensors, outs, litter = make_qkv(), [], []
    for _ in range(3):
        outs.append(assert_matches_reference(backend, *tensors, **option))
        litter += [np.full(size, fill, np.uint8) for size in (1, 8) for fill in (0, 0xFF) * 8]
    assert (outs == outs[0]).all() and outs[0].any() == (option != {"mask": False})
