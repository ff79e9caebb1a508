"""Quantizing and dequantizing rows of 576, beside a plain copy."""

from functools import partial

import numpy as np

import qgen

from .method import GpuRace, on_gpu


def race(rows: int, copies: int) -> GpuRace:
    race = GpuRace(f"quantize [{rows * copies}, 1, 576]")
    values = np.random.default_rng(0).standard_normal((rows, 1, 576), np.float32).astype("f2")
    x = on_gpu(values, times=copies)
    for format, tolerance in (("fp8_e4m3", 0.04), ("kvfp4", 0.13)):
        with race.attempt(f"qgen {format}"):
            packed = qgen.quantize(x, format)
            out, nbytes = qgen.dequantize(packed), x.nbytes + packed.nbytes
            for array in (packed.codes, out):  # each holds the right answer already
                array.data.memset(0, array.nbytes)
            race.add(f"qgen to {format}", partial(qgen.quantize, x, format, out=packed), values, tolerance,
                     output=lambda result: qgen.dequantize(result[-rows:]), nbytes=nbytes)  # fmt: skip
            race.add(f"qgen from {format}", partial(qgen.dequantize, packed, out=out), values, tolerance,
                     output=lambda result: result[-rows:], nbytes=nbytes)  # fmt: skip
    race.add_copy(x)
    return race
