"""Hybrids, traced masks, layers that share K and V, and latent attention."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache, cache_utils
from transformers.masking_utils import create_causal_mask, sliding_window_overlay

import qgen
from qgen.integrations.transformers import UnsupportedModelError, attach, evaluate
from qgen.integrations.transformers.attachment import cache_keyword
from qgen.integrations.transformers.layers import states_of
from qgen.integrations.transformers.masking import Masking
from tests.integrations.test_transformers import PROMPT, assert_same_generation
from tests.tiny_models import IMAGE_TOKEN, MODERN, tiny

pytestmark = pytest.mark.filterwarnings("error:qgen's kernels cannot attend")


def generate(model, prompt=PROMPT, **options):
    if model.config.model_type == "gemma3":
        prompt = prompt.clone()
        prompt[0, 2:6] = prompt[1, 7:11] = IMAGE_TOKEN
        pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        options |= {"pixel_values": pixels, "token_type_ids": (prompt == IMAGE_TOKEN).long()}
    return model.generate(
        input_ids=prompt, attention_mask=(prompt != 0).long(), max_new_tokens=7, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", MODERN)
def test_an_unquantized_cache_gives_eager_attentions_logits(kind):
    model = tiny(kind)
    for search in ({}, {"num_beams": 3}):
        expected = generate(model, **search)
        assert_same_generation(generate(model, cache=attach(model, "float32"), **search), expected)


@pytest.mark.parametrize("kind", MODERN)
@torch.no_grad()
def test_8_bits_are_close_and_smaller(kind):
    model, tokens = tiny(kind), torch.randint(1, 60, (1, 403), generator=torch.Generator().manual_seed(0))
    ours, theirs, key = attach(model, "8bit"), DynamicCache(config=model.config), cache_keyword(model)
    for ids in tokens.split([400, 1, 1, 1], dim=1):
        logits, expected = (model(input_ids=ids, **{key: cache}).logits for cache in (ours, theirs))
    assert 0 < (logits - expected).norm() < 0.05 * expected.norm()
    held = [getattr(layer, name, None) for layer in theirs.layers for name in ("keys", "values")]
    held += [state for layer in theirs.layers for state in states_of(layer).values()]
    assert ours.nbytes < 0.8 * sum(state.nbytes for state in held if state is not None)


@pytest.mark.parametrize(
    "kind",
    ["llama", "mistral", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("llama4_text", "gemma4_text"))],
)
def test_right_padding_gives_eager_attentions_tokens(kind):
    model, prompt = tiny(kind), PROMPT.clone()
    prompt[1] = torch.tensor([0] + [9, 3, 4] * 4 + [0, 0])
    if kind == "llama4_text":  # The last column must share its chunk with a real token, or it would see none.
        prompt[1, 0] = 7
    expected = generate(model, prompt)
    assert_same_generation(generate(model, prompt, cache=attach(model, "float32")), expected)


@pytest.mark.parametrize("kind", ["llama4_text", "gemma3n_text"])
@torch.no_grad()
def test_old_pages_are_freed_under_chunks_and_under_a_shared_window(kind):
    model, tokens = tiny(kind), torch.randint(1, 60, (1, 703), generator=torch.Generator().manual_seed(0))
    cache = attach(model, "float32")
    logits = [model(ids, cache=cache).logits for ids in tokens.split([700, 3], dim=1)]
    close(logits[-1], model(tokens).logits[:, -3:])
    assert cache.layers[0].cache.nbytes < cache.layers[1].cache.nbytes / 3


def test_plain_masks_need_no_function_and_no_batch_or_length_makes_a_new_one(monkeypatch):
    programs, attend = [], qgen.KVCache.attend

    def spy(self, *args, **options):
        programs.append(options.get("mask_mod"))
        return attend(self, *args, **options)

    monkeypatch.setattr(qgen.KVCache, "attend", spy)
    for kind, functions in (("gemma2", 0), ("llama4_text", 1)):
        model = tiny(kind)
        for prompt in (PROMPT, PROMPT[:1, :9]):
            generate(model, prompt, cache=attach(model, "float32"))
        assert None in programs and len(set(programs) - {None}) == functions


@torch.no_grad()
def test_a_mask_may_not_see_freed_tokens(monkeypatch):
    def use(overlay):
        builder = partial(create_causal_mask, and_mask_function=overlay)
        monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", builder)

    model = tiny("llama")
    use(sliding_window_overlay(6))
    cache, expected = attach(model, "float32"), model(PROMPT[:1]).logits
    for ids in PROMPT[:1, :14].split([13, 1], dim=1):
        model(ids, cache=cache)
    use(lambda b, h, q, kv: q - kv < 8)  # No window is read from this form.
    with pytest.raises(UnsupportedModelError, match="let the cache free"):
        model(PROMPT[:1, 14:], cache=cache)
    use(lambda b, h, q, kv: q - kv < 6)
    close(model(PROMPT[:1, 14:], cache=cache).logits, expected[:, 14:])


def test_a_window_that_only_the_cache_keeps_is_kept():
    model = tiny("llama", sliding_window=6)  # Llama's mask ignores it, as Moshi's does.
    assert_same_generation(generate(model, cache=attach(model, "float32")), generate(model))


def test_a_mask_that_cannot_be_traced_is_refused():
    with pytest.raises(UnsupportedModelError, match="its mask cannot be traced"):
        Masking(lambda b, h, q, kv: kv <= q if q > 3 else kv == q, None, 0, 8)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "falcon_h1"])
@torch.no_grad()
def test_a_hybrids_cache_is_repeated_and_reset_but_not_cropped_blindly(kind):
    model, tokens = tiny(kind), PROMPT[:1]
    cache, expected = attach(model, "float32"), model(tokens).logits
    model(tokens[:, :14], cache=cache)
    with pytest.raises(qgen.QgenError, match="recurrent layers"):
        cache.crop(-1)
    cache.crop(0)
    cache.batch_repeat_interleave(3)
    cache.batch_select_indices([0, 2])
    close(model(tokens[:, 14:].repeat(2, 1), cache=cache).logits, expected[:, 14:].repeat(2, 1, 1))
    cache.reset()
    assert cache.nbytes == cache.get_seq_length() == 0
    close(model(tokens, cache=cache).logits, expected)


@pytest.mark.parametrize("kind", ["lfm2", "falcon_h1", "deepseek_v3"])
@torch.no_grad()
def test_a_pass_that_failed_halfway_is_not_built_on(kind, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, tokens = tiny(kind), PROMPT[:1]
    model(tokens[:, :10], cache=(cache := attach(model, "float32")))
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens[:, 10:], cache=cache)
    for use in (partial(model, tokens[:, 10:], cache=cache), partial(cache.save, tmp_path / "cache")):
        with pytest.raises(qgen.QgenError, match="a forward pass failed"):
            use()
    cache.reset()
    close(model(tokens, cache=cache).logits, model(tokens).logits)


@pytest.mark.skipif(
    not hasattr(cache_utils.LinearAttentionLayer(), "cumulative_length_linear"), reason="needs a later transformers"
)
@torch.no_grad()
def test_a_forgotten_mask_leaves_a_hybrids_cache_as_it_was():
    model, real = tiny("lfm2"), (PROMPT != 0).long()
    model(PROMPT[:, :10], attention_mask=real[:, :10], cache=(cache := attach(model, "float32")))
    with pytest.raises(qgen.QgenError, match="does not hide the same"):
        model(PROMPT[:, 10:], cache=cache)
    expected = model(PROMPT, attention_mask=real).logits[:, 10:]
    close(model(PROMPT[:, 10:], attention_mask=real, cache=cache).logits, expected)


@torch.no_grad()
def test_a_hybrid_that_records_its_past_is_cropped():
    model, tokens = tiny("lfm2"), PROMPT[:1]
    cache = attach(model, "float32")
    model(tokens[:, :10], cache=cache)
    cache.activate_past_recording()
    model(tokens[:, :3], cache=cache)
    with pytest.raises(qgen.QgenError, match="recurrent layers"):
        cache.crop(-6)
    cache.crop(-3)
    close(model(tokens[:, 10:], cache=cache).logits, model(tokens).logits[:, 10:])


@pytest.mark.skipif(not hasattr(cache_utils, "DynamicCompressedLayer"), reason="needs a later transformers")
@torch.no_grad()
def test_an_indexers_keys_follow_beams_crops_and_files(tmp_path):
    model = tiny("deepseek_v32", **MODERN["deepseek_v3"], index_topk=5, index_head_dim=16, index_n_heads=8)
    assert_same_generation(generate(model, num_beams=3, cache=attach(model, "float32")), generate(model, num_beams=3))
    model(PROMPT[:1], cache=(cache := attach(model, "float32")))
    cache.crop(-4)
    cache.save(tmp_path / "cache")
    loaded = attach(model, "8bit").load(tmp_path / "cache")
    close(model(PROMPT[:1, 11:], cache=loaded).logits, model(PROMPT[:1]).logits[:, 11:])


def test_a_hybrid_is_measured_by_its_attention_layers():
    tokens = torch.randint(1, 64, (200,), generator=torch.Generator().manual_seed(0))
    exact, fine = evaluate(tiny("lfm2"), tokens, [["8bit", "float32"], ["float32", "8bit"]], chunk=50)
    assert exact.kl < 1e-9 < fine.kl
    assert (exact.bits_per_quantized_value, fine.bits_per_quantized_value) == (32, 12)
