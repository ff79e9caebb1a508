"""Reads tests/golden."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import qgen
from qgen.ir.dtypes import NUMPY

FOLDER = Path(__file__).parent / "golden"


@dataclass
class Golden:
    entry: dict

    def __str__(self):
        return self.entry["file"].removesuffix(".npz")

    @property
    def params(self):
        return self.entry["params"]

    @cached_property
    def arrays(self):
        with np.load(FOLDER / self.entry["file"]) as stored:
            return {name: stored[name].view(NUMPY[info["dtype"]]) for name, info in self.entry["arrays"].items()}


class QuantizeGolden(Golden):
    @property
    def tensor_scale(self):
        scale = self.params.get("global_scale")
        return None if scale is None else np.float32(scale) / np.float32(2688)

    def shaped(self, name):
        """An array in qgen's shapes: SGLang's blocks run over all of a token's heads."""
        array = self.arrays.get(name)
        return array.reshape(len(array), -1) if array is not None and self.params["format"] == "kvfp4" else array

    @property
    def packed(self):
        parts = (self.shaped(name) for name in ("codes", "scales", "biases"))
        return qgen.QTensor(self.params["format"], *parts, tensor_scale=self.tensor_scale)

    @property
    def decoded(self):
        return self.shaped("dequant_f32" if "dequant_f32" in self.arrays else "dequant").astype(
            self.arrays["dequant"].dtype
        )


class AttentionGolden(Golden):
    def arguments(self, dtype):
        """(q, k, v) in `dtype` where they are not packed, and the options."""
        arrays = self.arrays
        tensors = [arrays["q"].astype(NUMPY[dtype])]
        for name in "kv":
            if format := self.params[f"{name}_format"]:
                parts = (arrays.get(f"{name}_{part}") for part in ("codes", "scales", "biases"))
                tensors.append(qgen.QTensor(format, *parts))
            else:
                tensors.append(arrays[name].astype(NUMPY[dtype]))
        options = {name: self.params[name] for name in ("scale", "causal", "window", "softcap")}
        options |= {name: arrays.get(name) for name in ("mask", "bias", "seq_lens", "sinks", "alibi_slopes")}
        return tensors, options

    @property
    def out(self):
        out = self.arrays["out"].copy()
        if self.params["empty_rows"] == "mean_v":
            if "seq_lens" in self.arrays:
                out[self.arrays["seq_lens"] == 0] = 0
            if "mask" in self.arrays:
                out[np.broadcast_to(~self.arrays["mask"].any(axis=-1), out.shape[:-1])] = 0
        return out


_CASES = json.loads((FOLDER / "manifest.json").read_text())["cases"]
QUANTIZE = [QuantizeGolden(entry) for entry in _CASES if entry["kind"] == "quantize"]
ATTENTION = [AttentionGolden(entry) for entry in _CASES if entry["kind"] == "attention"]


def assert_same_bytes(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.ascontiguousarray(actual).view("u1"), np.ascontiguousarray(expected).view("u1"))
