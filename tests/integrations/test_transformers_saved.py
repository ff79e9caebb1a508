"""Copying, saving and loading a model's cache."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import qgen
from qgen.integrations.transformers import ModelCache, attach
from tests.integrations.test_transformers import PROMPT
from tests.test_stored import upgrade
from tests.tiny_models import tiny

STORED = Path(__file__).parents[1] / "stored"
SAMPLE = STORED / "model_cache_v1.safetensors"


@torch.no_grad()
def read(model, cache, begin, end):
    return model(input_ids=PROMPT[:, begin:end], attention_mask=(PROMPT[:, :end] != 0).long(), cache=cache).logits


def filled(model, policy="8bit"):
    cache = attach(model, policy)
    read(model, cache, 0, 10)
    read(model, cache, 10, 12)
    return cache


@pytest.mark.parametrize("kind", ["mistral", "qwen3_5_text", "lfm2", "falcon_h1", "gemma4_text", "deepseek_v3"])
def test_copies_and_files_go_on_as_the_original(kind, tmp_path):
    model, path = tiny(kind), tmp_path / "cache"
    cache = filled(model)
    cache.save(path)
    twins = [cache.copy(), copy.copy(cache), copy.deepcopy(cache), ModelCache.load(path), attach(model, "float32")]
    twins[-1].load(path)
    expected = [read(model, cache, *span) for span in ((12, 13), (13, 15))]
    for twin in twins:
        assert twin.get_seq_length() == 12
        torch.testing.assert_close(
            [read(model, twin, *span) for span in ((12, 13), (13, 15))], expected, atol=0, rtol=0
        )


def test_an_empty_cache_keeps_its_policies(tmp_path):
    model = tiny("falcon_h1")
    attach(model, ["float32", "8bit"]).save(tmp_path / "cache")
    read(model, cache := ModelCache.load(tmp_path / "cache"), 0, 10)
    assert [layer.cache.policy.k for layer in cache.layers] == ["float32", "affine8_g16"]


def sample_model():
    """Its weights come from a formula, since another version of a library may draw other random ones."""
    model = tiny("lfm2", num_key_value_heads=2)
    for name, weight in model.named_parameters():
        count = torch.arange(weight.numel())
        weight.data = ((count * count + len(name)) % 127 - 63).view_as(weight) / 256 + (weight.ndim == 1)
    return model


def test_the_stored_sample_loads():
    model = sample_model()
    expected = read(model, filled(model), 12, 15)
    torch.testing.assert_close(read(model, ModelCache.load(SAMPLE), 12, 15), expected, atol=5e-3, rtol=0)


@torch.no_grad()
def test_a_pickle_from_the_first_release_is_upgraded_and_goes_on(tmp_path):
    """It holds an empty cache and one of 12 tokens, both of a tiny Mistral."""
    assert upgrade(STORED / "model_cache_v1.pickle", tmp_path / "new").returncode == 0
    (empty, old), model = pickle.loads((tmp_path / "new").read_bytes()), tiny("mistral")
    attach(model, "8bit")
    torch.testing.assert_close(model(PROMPT[:1], cache=empty).logits, model(PROMPT[:1]).logits, atol=1e-4, rtol=1e-4)
    old.save(tmp_path / "cache")
    ours, theirs = (model(PROMPT[:1, 12:], cache=each).logits for each in (old, ModelCache.load(tmp_path / "cache")))
    assert torch.equal(ours, theirs) and old.get_seq_length() == 15


def test_another_models_file_is_refused():
    with pytest.raises(qgen.QgenError, match="another model: its model_type is lfm2, and not llama"):
        attach(tiny("llama"), "8bit").load(SAMPLE)
    attach(model := tiny("lfm2"), "8bit")
    with pytest.raises(qgen.QgenError, match="another model: its embeddings"):
        read(model, ModelCache.load(SAMPLE), 12, 15)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda metadata, settings, tensors: metadata.update(version="2"), "upgrade qgen"),
        (lambda metadata, settings, tensors: settings.pop("layers"), "settings are damaged"),
        (lambda metadata, settings, tensors: settings.update(length=11), "attention_mask is not"),
        (lambda metadata, settings, tensors: settings["layers"][1].update(croppable=99), "croppable is 99"),
        (lambda metadata, settings, tensors: tensors.pop("attention_mask"), "does not hold the tokens"),
        (lambda metadata, settings, tensors: tensors.pop("layers.0.conv.0"), "lacks a tensor"),
        (lambda metadata, settings, tensors: tensors["layers.1.cache.entries"].fill_(7), "outside its pages"),
    ],
)
def test_a_damaged_file_is_refused_and_changes_nothing(damage, cause, tmp_path):
    with safetensors.safe_open(SAMPLE, "pt") as file:
        metadata, tensors = file.metadata(), safetensors.torch.load(SAMPLE.read_bytes())
    damage(metadata, settings := json.loads(metadata["settings"]), tensors)
    safetensors.torch.save_file(tensors, tmp_path / "cache", metadata | {"settings": json.dumps(settings)})
    cache = ModelCache.load(SAMPLE)
    with pytest.raises(qgen.QgenError, match=cause):
        cache.load(tmp_path / "cache")
    assert cache.get_seq_length() == 12


def test_a_cut_foreign_or_missing_file_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-1])
    causes = {"cut": "cut short", STORED / "cache_v1.safetensors": "format as qgen.KVCache", "none": "cannot be read"}
    for name, cause in causes.items():
        with pytest.raises(qgen.QgenError, match=cause):
            ModelCache.load(tmp_path / name)
    with pytest.raises(qgen.QgenError, match="cannot be saved"):
        ModelCache.load(SAMPLE).save(tmp_path / "no folder" / "cache")


@pytest.mark.model
def test_the_document_example(tmp_path):
    facts = "The harbour of Velmora freezes in winter. Its lighthouse is painted green. Its keeper is called Ingrid. "
    (tmp_path / "text").write_text(facts + "Ships bring timber and salt, and leave with wool. " * 30)
    example, saved = [sys.executable, "examples/document.py"], tmp_path / "cache"
    subprocess.run([*example, "read", tmp_path / "text", saved], check=True)
    questions = "What colour is the lighthouse?", "What is the name of the keeper?"
    answers = subprocess.run([*example, "ask", saved, *questions], check=True, capture_output=True, text=True).stdout
    assert "green" in answers and "Ingrid" in answers, answers
