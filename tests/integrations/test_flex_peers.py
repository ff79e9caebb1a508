"""attn-gym's functions, unchanged, against eager FlexAttention: `pytest -m peers`."""

import importlib
import inspect
import pkgutil
from importlib.util import find_spec

import pytest
import torch

from qgen.integrations.torch import flex_attention
from tests.integrations import flex_cases
from tests.support import HOST_BACKENDS

pytestmark = [pytest.mark.peers, pytest.mark.skipif(not find_spec("attn_gym"), reason="needs attn-gym")]
HEADS = 2


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", flex_cases.attn_gym_cases(64, HEADS) if find_spec("attn_gym") else [])


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_matches_eager(name, backend):
    tokens = 256 if backend == "cpu" else 64
    case = flex_cases.attn_gym_cases(tokens, HEADS)[name]()
    query, key, value = torch.randn((3, 1, HEADS, tokens, 32), generator=torch.manual_seed(0))
    query = query[:, :, : case.queries]
    expected = flex_cases.eager(query, key, value, case.score_mod, case.mask_mod)
    for mask in [case.mask_mod] if case.block_mask is None else [case.mask_mod, case.block_mask]:
        results = flex_attention(query, key, value, case.score_mod, mask, return_lse=True, backend=backend)
        torch.testing.assert_close(results, expected, atol=2e-5, rtol=2e-5)


def test_every_generator_has_a_case():
    source = inspect.getsource(flex_cases)
    generators = {
        name
        for package in map(importlib.import_module, ("attn_gym.masks", "attn_gym.mods"))
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for name in vars(importlib.import_module(module.name))
        if name.startswith("generate_")
    }
    assert {name for name in generators if f".{name}" not in source} == {"generate_random_lengths"}
