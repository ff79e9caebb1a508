"""Calls that look alike, one after another: nothing of one call may reach the next."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

from scripts.fuzz import sanitizer_environment
from tests import sequences
from tests.support import HOST_BACKENDS, assert_matches_reference, make_qkv


@settings(max_examples=40)
@given(sequence=sequences.sequences())
def test_on_the_cpu(sequence):
    sequence.check("cpu")


def test_scales_that_differ_in_their_dtype_alone():
    calls = [sequences.Call(0, 33, {}, "strided", storage) for storage in ("mxfp4", "float8 scales")]
    sequences.Sequence(calls).check("cpu")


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


@pytest.mark.slow
def test_under_the_sanitizers():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "cpu"]
    result = subprocess.run(command, env=os.environ | sanitizer_environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "4 passed" in result.stdout, result.stdout + result.stderr
