"""What `attach` changes in a model, and what it must leave alone."""

import copy
import importlib
import pickle

import pytest
import torch
import transformers

import qgen
from qgen.integrations.transformers import ModelCache, attach, detach, version
from qgen.integrations.transformers.attachment import cache_keyword
from tests.integrations.test_transformers import PROMPT, SMOL, assert_same_generation, generate
from tests.tiny_models import tiny


def test_a_default_serves_each_generate_until_detach():
    model = tiny("mistral")
    expected, attributes, key = generate(model, "greedy"), set(vars(model)), cache_keyword(model)
    attach(model, "float32", default=True)
    for served in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_generation(result := generate(served, "greedy"), expected)
        assert isinstance(result[key], ModelCache)
    theirs = transformers.DynamicCache(config=model.config)
    assert generate(model, "greedy", **{key: theirs})[key] is theirs
    assert key not in generate(model, "greedy", use_cache=False)
    detach(model)
    assert set(vars(model)) == attributes
    assert type(generate(model, "greedy")[key]) is transformers.DynamicCache


def test_a_pipeline_answers_two_prompts(saved_model):
    pipeline, prompts, caches = transformers.pipeline("text-generation", saved_model), ["HELLO", "GOODBYE"], []
    expected = pipeline(prompts, max_new_tokens=6, do_sample=False)
    attach(pipeline.model, "float32", default=True)
    pipeline.model.register_forward_hook(lambda model, _, output: caches.append(output[cache_keyword(model)]))
    assert pipeline(prompts, max_new_tokens=6, do_sample=False) == expected
    assert {type(cache) for cache in caches} == {ModelCache} and caches[0] is not caches[-1]


@pytest.mark.model
def test_a_real_pipeline_answers_two_prompts():
    pipeline = transformers.pipeline("text-generation", SMOL, dtype="float32")
    attach(pipeline.model, "8bit", default=True)
    chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Italy")]
    france, italy = pipeline(chats, max_new_tokens=12, do_sample=False, return_full_text=False)
    assert "Paris" in france[0]["generated_text"] and "Rome" in italy[0]["generated_text"]


@torch.no_grad()
def test_autocast():
    model = tiny("llama")
    cache = attach(model, "bfloat16")
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(PROMPT).logits
        logits = torch.cat([model(ids, cache=cache).logits for ids in PROMPT.split(10, dim=1)], dim=1)
    assert logits.dtype == expected.dtype and (logits - expected).norm() < 0.03 * expected.norm()


def test_a_compiled_forward():
    model = tiny("llama", num_hidden_layers=1)
    options = {"attention_mask": PROMPT != 0, "max_new_tokens": 2, "do_sample": False}
    expected, cache = model.generate(PROMPT, **options), attach(model, "float32")
    model.forward = torch.compile(model.forward, backend="eager", dynamic=False)
    assert torch.equal(model.generate(PROMPT, **options, cache=cache), expected) and cache.get_seq_length() == 16
    detach(model)
    with pytest.raises(qgen.QgenError, match="not attached"):
        model(PROMPT, **{cache_keyword(model): cache})


@torch.no_grad()
def test_without_our_cache_an_attached_model_compiles_whole():
    model = tiny("llama", "sdpa", num_hidden_layers=1)
    attach(model, "float32")
    torch.compiler.reset()  # What broke a graph in an earlier test would now be skipped.
    compiled = torch.compile(model.forward, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(PROMPT).logits, model(PROMPT).logits)


def test_an_attached_model_still_gives_its_attentions_even_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny("llama")
    cache = attach(model, "float32")
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(model, "greedy", cache=cache)
    model.config.output_attentions = True
    assert [weights.shape for weights in model(PROMPT).attentions] == [(2, 4, 15, 15)] * 2


def test_an_attached_model_still_batches_continuously():
    model, prompt = tiny("llama", "sdpa"), PROMPT[0].tolist()
    options = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = model.generate(PROMPT[:1], max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    attach(model, "float32", default=True)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    (result,) = model.generate_batch([prompt], options, sizes, progress_bar=False).values()
    assert result.generated_tokens == expected


@torch.no_grad()
def test_the_decoder_and_its_forward_take_the_cache_too():
    model = tiny("llama")
    cache = attach(model, "float32")
    for call in (model.model, model.model.forward):
        cache.reset()
        states = call(PROMPT, cache=cache).last_hidden_state
        torch.testing.assert_close(states, call(PROMPT).last_hidden_state, atol=1e-4, rtol=1e-4)
        assert cache.get_seq_length() == 15


@torch.no_grad()
def test_a_forward_that_was_looked_up_before_attach_takes_the_cache():
    model = tiny("llama", "sdpa")
    forward = model.model.forward
    expected, given = forward(PROMPT).last_hidden_state, {cache_keyword(model): attach(model, "float32")}
    states = torch.cat([forward(ids, **given).last_hidden_state for ids in PROMPT.split(10, dim=1)], dim=1)
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)
    detach(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["llama", "lfm2", "deepseek_v3"])
@torch.no_grad()
def test_a_misused_cache_names_the_cause(kind):
    model = tiny(kind)
    cache = attach(model, "float32")
    model(PROMPT, cache=cache)
    with pytest.raises(qgen.QgenError, match="holds a batch of 2, and the model is given one of 1"):
        model(PROMPT[:1], cache=cache)
    with pytest.raises(qgen.QgenError, match="the model is not attached"):
        tiny(kind)(PROMPT, **{cache_keyword(model): pickle.loads(pickle.dumps(cache))})
    assert model.config._attn_implementation == tiny(kind).config._attn_implementation


@torch.no_grad()
def test_a_forward_that_hides_its_arguments_gets_the_name_that_transformers_knows():
    class Logged(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            names.extend(kwargs)
            return super().forward(*args, **kwargs)

    plain, names = tiny("llama"), []
    model = Logged(plain.config).eval()
    forward, cache = model.forward, attach(model, "float32")
    assert {"cache", "past_key_values"} & set(names) == {cache_keyword(plain)}
    assert cache_keyword(torch.nn.Sequential(plain)) == cache_keyword(plain)
    forward(PROMPT, **{cache_keyword(plain): cache})  # It was bound before `attach`.
    assert cache.get_seq_length() == 15


@pytest.mark.parametrize("old", ["4.57.1", "5.9.0", "5.15.0.dev0"])
def test_an_old_transformers_is_told_the_version_needed(monkeypatch, old):
    monkeypatch.setattr("transformers.__version__", old)
    with pytest.raises(qgen.QgenError, match=f"5.16 or later, and this is {old}"):
        importlib.reload(version)
