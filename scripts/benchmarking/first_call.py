"""The time from a variant's first call in a new process to its result, by what the kernel cache holds."""

import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

import qgen

from .race import Outcome, Timing

_CALL = """
import pickle, sys, time, qgen
tensors = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
qgen.attention(*tensors, causal=True)
print(time.perf_counter() - start)
"""


def first_calls(title: str, format: str, queries: int, rounds: int) -> Outcome:
    values = np.random.default_rng(0).standard_normal((1, 8, 256, 128)).astype("float16")
    q, kv = values[:, :, :queries], qgen.quantize(values[:, :2], format)
    states = "an empty cache", "a cache that lacks only this kernel", "a cache that has it"
    empty, lacking, stored = timings = [Timing(name, "qgen", None, 0, 0) for name in states]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            empty.samples.append(_seconds(folder, q, kv, kv))
            stored.samples.append(_seconds(folder, q, kv, kv))
        with tempfile.TemporaryDirectory() as folder:
            _seconds(folder, q[:, :4], kv, kv)  # Another GQA ratio leaves the same templates, and the thread pool.
            lacking.samples.append(_seconds(folder, q, kv, kv))
    return Outcome(f"first call, {title}, {format}", timings, [])


def _seconds(folder: str, *tensors: Any) -> float:
    environment = os.environ | {"QGEN_CACHE_DIR": folder}
    return float(subprocess.check_output([sys.executable, "-c", _CALL], input=pickle.dumps(tensors), env=environment))
