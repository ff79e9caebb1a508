import json
import math

import pytest
import torch
import transformers

import qgen
from qgen import KVPolicy
from qgen.cli import main
from qgen.integrations.transformers import attach, evaluate
from qgen.integrations.transformers.recall import Fact
from tests.tiny_models import tiny

TOKENS = torch.randint(1, 64, (300,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def tokenizer(saved_model):
    return transformers.AutoTokenizer.from_pretrained(saved_model)


@torch.no_grad()
def test_the_figures_are_those_of_whole_passes():
    model = tiny("llama")
    (result,) = evaluate(model, TOKENS[None], ["affine2_g16"], chunk=24)
    cache, true = attach(model, "affine2_g16"), model(TOKENS[None]).logits[0].double().log_softmax(-1)
    ours = torch.cat([model(ids[None], cache=cache).logits[0] for ids in TOKENS.split(24)]).double().log_softmax(-1)
    kl, agrees = (true.exp() * (true - ours)).sum(-1), (true.argmax(-1) == ours.argmax(-1)).double()
    assert (result.kl, result.kl_second_half) == pytest.approx((kl.mean().item(), kl[150:].mean().item()), rel=1e-4)
    assert (result.top1_agreement, result.top1_agreement_second_half) == (agrees.mean(), agrees[150:].mean())
    assert result.bits_per_value == 8 * cache.nbytes / (2 * 2 * 300 * 32)
    assert result.bits_per_quantized_value == 2 + 2 * 32 / 16  # Its scales and biases are float32, as the model is.
    assert result.recalled is result.unquantized_answer_logprob is None


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_an_unquantized_cache_costs_nothing(kind, tokenizer):
    (result,) = evaluate(tiny(kind), TOKENS.tolist(), ["float32"], tokenizer=tokenizer, chunk=50)
    assert result.kl < 1e-9 and result.bits_per_quantized_value == 32 < result.bits_per_value
    assert result.answer_logprob == pytest.approx(result.unquantized_answer_logprob, abs=1e-3)


def test_no_call_makes_all_the_logits(tokenizer):
    model, rows, shares = tiny("llama"), [], []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[1]))
    evaluate(model, TOKENS.repeat(3), ["float32"], tokenizer=tokenizer, chunk=64, progress=shares.append)
    assert max(rows) == 256
    assert shares == sorted(shares) and shares[-1] == 1


@torch.no_grad()
def test_recall_reads_the_quantized_fact(tokenizer):
    model, fact = tiny("llama"), Fact.tokenized(tokenizer, "cpu")
    whole = torch.cat([fact.planted_in(TOKENS, 0), fact.question, fact.answer])
    logprobs = model(whole[None]).logits[0, -7:-1].log_softmax(-1)
    (coarse,) = evaluate(model, TOKENS, ["affine2_g16"], tokenizer=tokenizer, chunk=100)
    assert len(whole) == len(TOKENS) and not coarse.unquantized_recalled
    assert coarse.unquantized_answer_logprob == pytest.approx(logprobs[range(6), fact.answer].sum().item(), abs=1e-3)
    assert abs(coarse.answer_logprob - coarse.unquantized_answer_logprob) > 0.01

    model.lm_head.weight.zero_()  # Now it always chooses token 0, which is all that this tokenizer makes of digits.
    (certain,) = evaluate(model, TOKENS, ["affine2_g16"], tokenizer=tokenizer, chunk=100)
    assert certain.recalled and certain.answer_logprob == pytest.approx(-6 * math.log(64))


def test_the_fact_follows_the_tokens_that_stay_exact(tokenizer):
    model, fact, calls = tiny("llama"), Fact.tokenized(tokenizer, "cpu"), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, _: calls.append(inputs[0][0]))
    evaluate(model, TOKENS, [["float32", KVPolicy("float32", keep_first=70)]], tokenizer=tokenizer, chunk=100)
    assert torch.equal(calls[-2][70:][: len(fact.statement)], fact.statement)


def test_any_policy_is_measured_and_the_model_is_left_as_it_was():
    def by_depth(layer, layers):
        return "affine2_g16" if layer < layers / 2 else "float32"

    model = tiny("llama", "sdpa", attention_dropout=0.5).train()
    model.lm_head.eval()
    results = evaluate(model, TOKENS, [by_depth, ["affine2_g16", "float32"], KVPolicy("affine2_g16")], chunk=100)
    assert [result.policy for result in results] == ["by_depth", "[affine2_g16; float32]", "affine2_g16/affine2_g16"]
    assert results[0].kl == results[1].kl != results[2].kl
    assert results[0].bits_per_quantized_value == (6 + 32) / 2
    with pytest.raises(qgen.QgenError, match=r"policy wide: .*head size"):
        evaluate(model, TOKENS, {"fine": "8bit", "wide": "q8_0"})
    assert (model.config._attn_implementation, model.training, model.lm_head.training) == ("sdpa", True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "must be a transformers model"),
        ({"tokens": "a text"}, "token ids"),
        ({"tokens": TOKENS.view(2, -1)}, r"shape \(2, 150\)"),
        ({"tokens": TOKENS.float()}, "must hold integers"),
        ({"tokens": TOKENS + 9}, "vocabulary of 64"),
        ({"tokens": TOKENS[:8]}, "fit in one chunk"),
        ({"tokens": TOKENS.repeat(7)}, "2,048 positions"),
        ({"policies": "4bit"}, "must be a list"),
        ({"policies": []}, "is empty"),
        ({"chunk": 0}, "chunk is 0"),
        ({"tokenizer": "gpt2"}, "must be a transformers tokenizer"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(qgen.QgenError, match=message):
        evaluate(**{"model": tiny("llama"), "tokens": TOKENS, "policies": ["8bit"]} | arguments)


def test_the_command_takes_pairs_and_files(saved_model, tmp_path, capsys):
    one, each = tmp_path / "one.json", tmp_path / "each"
    one.write_text(KVPolicy("affine2_g16").to_json())
    each.write_text(KVPolicy.layers_to_json(["affine2_g16"] * 2))
    command = ["eval", saved_model, "--tokens", "64", "--kv", "affine2_g16/affine2_g16", str(one), str(each)]
    assert main([*command, "--json", "--no-recall"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["policy"] for result in results] == command[5:]
    assert len({result["kl"] for result in results}) == 1 and results[0]["recalled"] is None
    assert main(command) == 0
    assert "Recalled by the unquantized model: no, -" in capsys.readouterr().out
