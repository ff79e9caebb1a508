from typing import NamedTuple

import numpy as np
import pytest
import torch

from qgen import reference
from qgen.arrays.libraries import host_copy, view_of
from qgen.ir.dtypes import NAMES
from tests.support import map_parts, upload


class Place(NamedTuple):
    """A library and a device, with the ways there and back."""

    name: str
    move: object

    def put(self, value):
        return map_parts(value, self.move)

    def get(self, value):
        return map_parts(value, lambda array: host_copy(view_of("array", array)))

    def values(self, tensor):
        return reference.dequantize(self.get(tensor))

    def indexed(self, values, key):
        """`values[key]`, with the axes where this library puts them."""
        return torch.from_numpy(values)[key].numpy() if "torch" in self.name else values[key]


def to_torch(array, device="cpu"):
    words = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return words.to(device).view(getattr(torch, NAMES[array.dtype]))


@pytest.fixture(params=["numpy", "torch", "cupy", "torch-cuda"])
def place(request):
    moves = {"numpy": np.copy, "torch": to_torch, "cupy": upload, "torch-cuda": lambda array: to_torch(array, "cuda")}
    if fixture := {"cupy": "standin", "torch-cuda": "standin_torch"}.get(request.param):
        request.getfixturevalue(fixture)
    return Place(request.param, moves[request.param])
