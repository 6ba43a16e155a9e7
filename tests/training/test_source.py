"""A run fits itself to its source, and ends by comparing the two."""

import json
import re
from itertools import islice

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from redraft import LLM
from redraft.evaluation.word_problems import problems
from redraft.training.convert import convert
from redraft.training.trainer import Trainer
from support import GOLDEN, write_rows


@pytest.fixture
def converted(tmp_path):
    """A tied Qwen3 that stores its head as well, as Qwen3-0.6B does."""
    config = transformers.AutoConfig.for_model(
        "qwen3", vocab_size=144, hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16,
        num_attention_heads=2, num_key_value_heads=1, eos_token_id=132, tie_word_embeddings=True,
    )  # fmt: skip
    plain = tmp_path / "plain"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(plain)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, plain / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (plain / name).write_text((GOLDEN / "sdar" / name).read_text().replace("<|MASK|>", "<|spare|>"))
    convert(str(plain), tmp_path / "converted", 4)
    return tmp_path / "converted"


def test_a_model_that_has_never_seen_a_mask_is_taught_masks_first(converted, recipe, tmp_path, caplog):
    first = Trainer(recipe(model=str(converted), learning_rate=None, steps=1))
    assert first.recipe.objective == "masked" and first.decoder.startswith("threshold")
    assert (first.recipe.learning_rate, first.recipe.mask_ratio, first.recipe.eos_tokens) == (
        1e-5,
        (0.3, 0.8),
        0,
    )
    list(first.run())
    assert Trainer(recipe(model=str(tmp_path / "out"), output="next")).recipe.objective == "oput"

    assert Trainer(recipe(model=str(converted), output="next", objective="oput")).recipe.objective == "oput"
    assert "oput may ruin it" in caplog.text


@pytest.mark.parametrize(
    ("given", "objective"),
    [
        ({}, "oput"),
        ({"block_size": 8}, "oput"),
        ({"block_size": 64}, "masked"),
        ({"attention": "full"}, "masked"),
    ],
)
def test_so_is_one_whose_attention_is_to_change(given, objective, recipe):
    fitted = Trainer(recipe("llada2_moe", **given)).recipe
    assert (fitted.objective, fitted.learning_rate) == (objective, 3e-3)


@pytest.mark.parametrize("own_head", [False, True], ids=["a copy", "a head of its own"])
def test_a_stored_head_means_the_same_to_transformers_after_training(own_head, converted, recipe, tmp_path):
    if own_head:
        weights = {name: each.clone() for name, each in load_file(converted / "model.safetensors").items()}
        weights["lm_head.weight"] += 0.01
        save_file(weights, converted / "model.safetensors")
    out = tmp_path / "out"
    list(Trainer(recipe(model=str(converted), steps=2)).run())
    saved = load_file(out / "model.safetensors")
    tied = json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert tied == saved["lm_head.weight"].equal(saved["model.embed_tokens.weight"]) == (not own_head)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)(torch.tensor([[1, 2, 3]])).logits[0]
    torch.testing.assert_close(
        LLM(out, device="cpu", block_size=1).logits([1, 2, 3]), theirs, atol=1e-4, rtol=0
    )


def test_a_converted_source_is_scored_by_its_autoregressive_loss(converted, recipe):
    trainer, model = Trainer(recipe(model=str(converted))), LLM(converted, device="cpu")
    expected = [
        -model.logits(example.tokens).log_softmax(dim=-1)[scored - 1, example.tokens[scored]]
        for example, scored in trainer.draws
    ]
    torch.testing.assert_close(trainer.source_losses, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llada", "dream", "sdar"])
def test_a_scored_token_is_predicted_from_the_text_before_it_alone(family, recipe):
    trainer = Trainer(recipe(family, block_size=4))
    model, config = LLM(GOLDEN / family, device="cpu", block_size=4), trainer.source.config
    expected = []
    for example, scored in trainer.draws:
        grid = config.block_grid(example.prompt_length)
        for position in scored:
            end = grid.end(len(example.tokens) - 1 if config.attention == "full" else position)
            logits = model.logits([*example.tokens[:position].tolist(), *[config.mask_id] * (end - position)])
            expected.append(-logits[position - config.shift].log_softmax(dim=-1)[example.tokens[position]])
    torch.testing.assert_close(trainer.source_losses, torch.stack(expected), atol=2e-3, rtol=0)


def test_a_run_that_ruins_its_model_says_so_even_when_resumed(recipe, tmp_path):
    rows = [{"prompt": each.question, "response": each.solution} for each in islice(problems("train"), 4)]
    write_rows(tmp_path / "data.jsonl", rows)
    ruinous = recipe(model="tiny-base", learning_rate=0.05, steps=2)
    list(Trainer(ruinous).run())
    _, compared, warning = Trainer(ruinous).closing_report()
    before, after = map(float, re.search(r"tiny-base.* ([\d.]+) before, ([\d.]+) after", compared).groups())
    assert before < 1 < after and "worse than its source" in warning


def test_with_validation_data_the_answers_of_both_are_compared(recipe, tmp_path):
    trainer = Trainer(recipe(validation_data=str(tmp_path / "data.jsonl")))
    list(trainer.run())
    _, compared = trainer.closing_report()
    assert re.search(r"validation data: next-token loss .*tokens per forward [\d.]+ before", compared)
