import copy
import json
import subprocess
import sys

import pytest
import torch

import qgen
from qgen.cli import main
from qgen.integrations.transformers import UnsupportedModelError, attach
from tests.tiny_models import SERVED, tiny

pytestmark = pytest.mark.filterwarnings("error:qgen's kernels cannot attend")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = torch.tensor([[5, 6, 7, 8, 9] * 3, [0] * 4 + [9, 3, 4, 2] * 2 + [9, 3, 4]])
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "chunked": {"prefill_chunk_size": 4},
    "lookup": {"prompt_lookup_num_tokens": 4},
}


def generate(model, search, **options):
    prompt = PROMPT[:1] if search == "lookup" else PROMPT
    return model.generate(
        input_ids=prompt, attention_mask=prompt != 0, max_new_tokens=12, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **SEARCHES[search], **options,
    )  # fmt: skip


def assert_same_generation(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", SERVED)
def test_an_unquantized_cache_gives_eager_attentions_logits(kind):
    model = tiny(kind)
    expected = {search: generate(model, search) for search in SEARCHES}
    for search in SEARCHES:
        assert_same_generation(generate(model, search, cache=attach(model, "float32")), expected[search])
    assert_same_generation(generate(model, "greedy"), expected["greedy"])


def test_assisted_decoding():
    model, assistant = tiny("mistral"), tiny("llama")
    options = {"input_ids": PROMPT[:1], "max_new_tokens": 16, "do_sample": False}
    expected = model.generate(**options)
    assert torch.equal(model.generate(**options, assistant_model=assistant, cache=attach(model, "float32")), expected)


def test_the_model_still_trains_under_its_own_attention():
    model = tiny("llama", "sdpa")
    before = model(PROMPT).logits
    attach(model, "8bit")
    after = model(PROMPT).logits
    after.sum().backward()
    assert torch.equal(after, before)


@torch.no_grad()
def test_padding_between_real_tokens_and_a_copied_cache():
    model, real = tiny("llama"), torch.ones(2, 15, dtype=torch.bool)
    real[0, 3:5] = real[1, 9] = False
    expected, cache = model(PROMPT, attention_mask=real).logits, attach(model, "float32")
    model(PROMPT[:, :8], attention_mask=real[:, :8], cache=cache)
    for its_own in (copy.deepcopy(cache), cache):
        logits = model(PROMPT[:, 8:], attention_mask=real, cache=its_own).logits
        torch.testing.assert_close(logits[real[:, 8:]], expected[:, 8:][real[:, 8:]], atol=1e-4, rtol=1e-4)
    with pytest.raises(qgen.QgenError, match="same cached tokens"):
        model(PROMPT[:, :1], cache=cache)


@torch.no_grad()
def test_a_sliding_window_frees_its_old_pages():
    model = tiny("gemma2")
    cache = attach(model, "8bit")
    for count in (1500, 1):
        model(torch.ones(1, count, dtype=torch.long), cache=cache)
    sliding, full = (layer.cache.nbytes for layer in cache.layers)
    assert sliding < full / 5
    with pytest.raises(qgen.QgenError, match="has freed"):
        cache.crop(-2)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mamba", {}, "no layer that caches keys and values"),
        ("openai-gpt", {}, "do not attend through the cache"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_and_left_alone(kind, options, reason):
    model = tiny(kind, **options)
    with pytest.raises(UnsupportedModelError, match=reason):
        attach(model, "float32")
    assert model.config._attn_implementation == "eager" and "forward" not in vars(model)


@pytest.mark.parametrize(
    ("kind", "reason"), [("diffllama", "outside its attention function"), ("bloom", "AttentionInterface")]
)
def test_a_model_that_attends_by_itself_gets_a_warning_and_dequantized_tokens(kind, reason):
    model = tiny(kind)
    for search in ("greedy", "beams"):
        with pytest.warns(UserWarning, match=f"{reason}.*dequantized at every step"):
            cache = attach(model, "float32")
        assert_same_generation(generate(model, search, cache=cache), generate(model, search))


@pytest.mark.parametrize("policy", [["float32", "8bit"], lambda layer, layers: ("8bit", "float32")[layers - 1 - layer]])
@torch.no_grad()
def test_each_layer_gets_its_policy(policy):
    model = tiny("llama")
    cache = attach(model, policy)
    model(PROMPT, cache=cache)
    assert [layer.cache.policy.k for layer in cache.layers] == ["float32", "affine8_g16"]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (["8bit"] * 3, "policies for 3 layers, and the model has 2"),
        (["8bit", "9bit"], "layer 1: policy '9bit' is unknown"),
        (lambda layer, layers: None, "layer 0: policy is None"),
        (lambda layer: "8bit", r"must take \(layer, layers\)"),
        ({0: "8bit", 1: "8bit"}, "a list with one of those for each layer"),
        (["8bit", "q8_0"], r"q8_0 cannot store a last axis \(head size\) of 16"),
    ],
)
def test_a_bad_policy_is_named_and_leaves_the_model_alone(policy, message):
    model = tiny("llama")
    with pytest.raises(qgen.QgenError, match=message):
        attach(model, policy)
    assert model.config._attn_implementation == "eager"


@torch.no_grad()
def test_a_4d_mask_is_refused():
    model = tiny("llama")
    with pytest.raises(UnsupportedModelError, match="4-D"):
        model(PROMPT, attention_mask=torch.zeros(2, 1, 15, 15), cache=attach(model, "float32"))


def test_eval(saved_model, tmp_path, capsys):
    plot, arguments = tmp_path / "kl.png", ["--tokens", "64", "--json"]
    assert main(["eval", saved_model, "--kv", "float32", "8bit", "affine2_g16", "--plot", str(plot), *arguments]) == 0
    exact, fine, coarse = json.loads(capsys.readouterr().out)["results"]
    assert exact["kl"] < 1e-9 < fine["kl"] < coarse["kl"] / 100
    assert exact["top1_agreement"] == 1 > coarse["top1_agreement"]
    assert exact["cache_bytes"] > fine["cache_bytes"] > coarse["cache_bytes"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_eval_names_a_short_text_and_a_missing_model(saved_model, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too few")
    assert main(["eval", saved_model, "--text", str(tmp_path / "short.txt")]) == 2
    assert "too short: 7 tokens" in capsys.readouterr().err
    assert main(["eval", str(tmp_path)]) == 2
    assert "cannot load the model" in capsys.readouterr().err


@pytest.mark.model
def test_presets_keep_a_real_model_close(capsys):
    assert main(["eval", SMOL, "--json", "--no-recall", "--kv", "8bit", "k8v4", "4bit", "2bit"]) == 0
    kl = {result["policy"]: result["kl"] for result in json.loads(capsys.readouterr().out)["results"]}
    for policy, bound in {"8bit": 0.001, "k8v4": 0.012, "4bit": 0.004, "2bit": 0.08}.items():
        assert 0 < kl[policy] <= bound


@pytest.mark.model
@pytest.mark.parametrize(
    ("policy", "tokens", "kl", "bits"),
    [("4bit-rot", 2048, 0.0016, 4.3), ("3bit-rot", 8192, 0.01, 3.1), ("2bit-rot", 2048, 0.025, 2.3)],
)
def test_rotated_presets_keep_a_real_model_close(capsys, policy, tokens, kl, bits):
    assert main(["eval", SMOL, "--json", "--no-recall", f"--tokens={tokens}", f"--kv={policy}"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert 0 < result["kl_second_half"] <= kl and result["bits_per_quantized_value"] <= bits


@pytest.mark.model
def test_the_chat_example():
    questions = "What is the capital of France?\nAnd of Italy?\n"
    chat = subprocess.run([sys.executable, "examples/chat.py"], input=questions, capture_output=True, text=True)
    assert "Paris" in chat.stdout and "Rome" in chat.stdout, chat.stderr
