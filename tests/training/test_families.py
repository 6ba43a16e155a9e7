"""Whole runs on DiffusionGemma, Nemotron, Fast-dLLM v2 and the families that have no fixture of their own."""

import json
import re
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from models.test_open_rows import assert_close, open_logits
from models.test_relatives import QWEN3_MOE, rewrite
from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.shapes import SHAPES
from redraft.cli.progress import progress_bar
from redraft.data.rows import Row
from redraft.training.convert import convert
from redraft.training.data import read_examples
from redraft.training.distill import careful_decoder, distilled_row
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.drafter.trainer import DrafterTrainer
from redraft.training.memory import Budget
from redraft.training.trainer import Trainer
from support import GOLDEN, SEEDED, edited_copy, random_llama, write_rows
from training.test_open_objectives import logits_in_training

NEW_FAMILIES = [*SEEDED, "diffusion_gemma"]
# One reply ends inside its first block, and the other spans three.
REPLIES = {"a": "no", "b": "just some xyz words"}
MEMORISING = {"steps": 120, "batch_size": 4, "learning_rate": 1e-2, "decay": 0.5}


def weights(folder):
    return load_file(folder / "model.safetensors")


def answers(llm, **options):
    chats = [[{"role": "user", "content": prompt}] for prompt in REPLIES]
    return [result.text for result in llm.chat(chats, max_tokens=32, seed=0, **options)]


@pytest.fixture
def memorised(recipe, tmp_path):
    def train(*arguments, **given):
        rows = [{"prompt": prompt, "response": reply} for prompt, reply in REPLIES.items()]
        write_rows(tmp_path / "data.jsonl", 2 * rows)
        trainer = Trainer(recipe(*arguments, **MEMORISING | given))
        losses = [progress.loss for progress in trainer.run()]
        assert losses[-1] < losses[0] / 10
        return trainer, LLM(tmp_path / "out", device="cpu")

    return train


@pytest.mark.parametrize(("objective", "steps", "decoder"), [("masked", 80, "threshold"), (None, 300, "spd")])
@pytest.mark.parametrize("family", SEEDED)
def test_a_seeded_model_learns_its_data_for_every_decoder(family, objective, steps, decoder, memorised):
    _, llm = memorised(family, objective=objective, steps=steps, mask_ratio=[0.3, 1], eos_tokens=0)
    assert llm.decoder.name == decoder
    for each in [None, "threshold", *["autoregressive", "speculative"] * (family == "nemotron")]:
        assert answers(llm, decoder=each) == list(REPLIES.values())


def test_diffusion_gemma_learns_its_data_and_keeps_its_published_form(memorised, tmp_path):
    source = edited_copy("diffusion_gemma", tmp_path / "source")
    rewrite(source / "generation_config.json", t_min=0.3)
    (source / "processor_config.json").write_text("{}")
    trainer, llm = memorised(model=str(source))
    assert trainer.recipe.objective == "denoise" and llm.decoder == LLM(source).decoder
    assert llm.decoder.t_min == 0.3 and answers(llm) == list(REPLIES.values())

    out, before = tmp_path / "out", weights(source)
    for name in ("config.json", "generation_config.json", "processor_config.json"):
        assert (out / name).read_text() == (source / name).read_text()
    kept = {name for name, tensor in weights(out).items() if tensor.equal(before[name])}
    assert weights(out).keys() == before.keys()
    assert kept == {name for name in before if re.search("vision|layer_scalar", name)}

    theirs = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(out)
    context, canvas, previous = (
        torch.arange(20, 40),
        torch.arange(50, 58),
        torch.linspace(-9, 9, 8 * 416).view(8, -1),
    )
    with torch.no_grad():
        expected = theirs(
            context[None], decoder_input_ids=canvas[None], self_conditioning_logits=previous[None]
        )
    assert_close(open_logits(llm, context, canvas, previous), expected.logits[0])


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_adapters_in_mixed_precision_learn_validate_and_compare(family, recipe, tmp_path):
    given = {"lora_rank": 4, "precision": "bfloat16", "gradient_checkpointing": True, "validation_count": 2}
    trainer = Trainer(recipe(family, validation_data=str(tmp_path / "data.jsonl"), **given))
    assert all("lora_" in name for name in trainer.trainable.trained())
    before = trainer.validation_loss()
    *_, last = trainer.run()
    assert last.validation["loss"] < before and "accuracy" in last.validation
    wrote, compared, *_ = trainer.closing_report()
    assert "tokens per forward" in compared
    assert ("autoregressive loss" in compared) == ("draft adapter" in wrote) == (family == "nemotron")
    assert weights(tmp_path / "out").keys() == weights(GOLDEN / family).keys()
    assert not (tmp_path / "out" / "linear_spec_lora").exists()


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_resumed_run_equals_an_uninterrupted_one(family, recipe, tmp_path):
    given = {"steps": 4, "save_every": 2, "curriculum": [{"until": 3, "block_sizes": [1, 3]}]}
    list(Trainer(recipe(family, "whole", **given)).run())
    list(islice(Trainer(recipe(family, "resumed", **given)).run(), 3))
    assert [progress.step for progress in Trainer(recipe(family, "resumed", **given)).run()] == [3, 4]
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_plain_text_is_learnt_in_pieces(family, recipe, tmp_path):
    write_rows(tmp_path / "data.jsonl", [{"text": "the cat sat on the mat and then it slept"}, {"text": "x"}])
    trainer = Trainer(recipe(family, max_length=16, steps=2))
    assert min(example.prompt_length for example in trainer.examples) == 1
    assert len(list(trainer.run())) == 2 and "next-token loss" in trainer.closing_report()[1]


@pytest.mark.parametrize(
    "given",
    [{"objective": "mdlm"}, {"objective": "uniform"}, {"objective": "dparallel", "lora_rank": 2},
     {"objective": "masked", "rehearse": 0.9}, {"windows": [1, 2], "focus": 0.3}],
    ids=["mdlm", "uniform", "dparallel", "rehearse", "windows"],
)  # fmt: skip
@pytest.mark.parametrize("family", SEEDED)
def test_the_other_objectives_lower_a_seeded_models_loss(family, given, recipe, tmp_path):
    trainer = Trainer(
        recipe(family, validation_data=str(tmp_path / "data.jsonl"), validation_count=2, **given)
    )
    before = trainer.validation_loss()
    *_, last = trainer.run()
    assert last.validation["loss"] < before


@pytest.mark.parametrize(("share", "expected"), [(0, {False}), (0.5, {False, True}), (1, {True})])
def test_a_share_of_the_examples_is_self_conditioned(share, expected, recipe):
    trainer = Trainer(recipe("diffusion_gemma", self_conditioning=share))
    batches = trainer.micro_batcher.micro_batches(trainer.examples, np.arange(6), 0, ())
    assert {each.soft_embeddings is not None for batch in batches for each in batch} == expected


def test_nemotrons_config_weighs_its_autoregressive_loss_which_is_reported(recipe, tmp_path):
    folder = edited_copy("nemotron", tmp_path / "model", {"ar_loss_weight": 0.3})
    assert Trainer(recipe(model=str(folder), ar_loss_weight=2)).recipe.ar_loss_weight == 2
    trainer, llm = Trainer(recipe(model=str(folder))), LLM(folder, device="cpu")
    assert trainer.recipe.ar_loss_weight == 0.3
    losses = [
        -llm.logits(tokens).log_softmax(dim=-1)[np.arange(start - 1, len(tokens) - 1), tokens[start:]]
        for (tokens, start, _), _ in trainer.draws
    ]
    assert trainer.source_causal_loss["autoregressive loss"] == pytest.approx(
        torch.cat(losses).mean().item(), abs=1e-3
    )


@pytest.mark.parametrize(
    ("body", "shape", "config", "given"),
    [
        ("qwen3_moe", QWEN3_MOE, {"model_type": "sdar_moe", "block_size": 4}, {}),
        ("qwen2", {}, {"model_type": "a2d-qwen2", "block_size": 8}, {"attention": "block_causal"}),
        ("llama", {}, {"model_type": "illada", "mask_token_id": 135, "eos_token_id": 134}, {"canvas": 32}),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
            {"model_type": "sdar", "block_size": 4},
            {},
        ),
    ],
    ids=["sdar_moe", "a2d-qwen2", "illada", "yarn"],
)
def test_a_near_relative_learns_its_data(body, shape, config, given, memorised, tmp_path):
    random_llama(tmp_path / "model", model_type=body, **shape)
    rewrite(tmp_path / "model" / "config.json", **config)
    given = given | {"objective": "masked", "mask_ratio": [0.5, 1]}
    trainer, llm = memorised(model=str(tmp_path / "model"), **given)
    assert answers(llm) == list(REPLIES.values())

    [example] = next(trainer.micro_batcher.micro_batches(trainer.examples, np.array([0]), 0, ()))
    first = np.flatnonzero(example.weights)[0]
    fed = example.noisy if llm.config.attention == "full" else example.noisy[: example.grid.end(first)]
    assert_close(logits_in_training(trainer.trainable.model, example)[0], llm.logits(fed)[first])


def test_llada22_learns_its_data_and_no_block_may_split_its_routing(memorised, recipe, tmp_path):
    model = str(edited_copy("llada2_moe", tmp_path / "model", {"expert_capacity": 6, "block_size": 8}))
    for given in (
        {"block_size": 12},
        {"attention": "full"},
        {"curriculum": [{"until": 1, "block_sizes": [4]}]},
    ):
        with pytest.raises(RedraftError, match="block sizes that 8 divides"):
            Trainer(recipe(model=model, **given))
    _, llm = memorised(model=model, objective="masked", mask_ratio=[0.5, 1])
    assert answers(llm) == list(REPLIES.values())


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        *[
            ("diffusion_gemma", {"objective": objective}, f"{objective} needs a mask token.*denoise")
            for objective in ("oput", "masked", "mdlm", "uniform", "dparallel")
        ],
        ("diffusion_gemma", {"decoder": "spd"}, "use entropy_bound"),
        ("diffusion_gemma", {"self_conditioning": 2}, "self_conditioning"),
        ("nemotron", {"objective": "denoise"}, "fills masks; use oput or masked"),
        ("nemotron", {"self_conditioning": 0.2}, "for DiffusionGemma"),
        ("nemotron", {"attention": "full"}, "leave attention unset"),
        ("fast_dllm_v2", {"ar_loss_weight": 1}, "no causal rows"),
    ],
)
def test_what_cannot_apply_is_refused_with_the_reason(family, given, message, recipe):
    with pytest.raises(RedraftError, match=message):
        Trainer(recipe(family, **given))


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_diffusion_model_is_not_converted(family, tmp_path):
    with pytest.raises(RedraftError, match="diffusion model already"):
        convert(str(GOLDEN / family), tmp_path / "out")


def test_a_quantised_checkpoint_is_refused_by_every_command(recipe, tmp_path):
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    plain, diffusion = tmp_path / "plain", edited_copy("sdar", tmp_path / "diffusion")
    random_llama(plain)
    for folder in (plain, diffusion):
        rewrite(folder / "config.json", quantization_config=stored)
    drafter = DrafterRecipe(model=str(plain), output=str(tmp_path / "out"))
    for command in (
        lambda: Trainer(recipe(model=str(diffusion))),
        lambda: DrafterTrainer(drafter, None, progress_bar),
        lambda: convert(str(plain), tmp_path / "out"),
    ):
        with pytest.raises(RedraftError, match=r"is quantised.*unquantised checkpoint"):
            command()
    assert not (tmp_path / "out").exists()


def test_the_published_diffusion_gemma_is_planned_for(recipe):
    def budget(processes=1, **given):
        config, settings = SHAPES["diffusiongemma-26b"][1], recipe(objective="denoise", batch_size=8, **given)
        return Budget(config, settings, 2048, 2, 2, 2**28, False, processes, 80e9)

    with pytest.raises(RedraftError, match=r"lora_rank=32, or with \d+ devices"):
        budget().plan()
    assert budget(lora_rank=32).plan().micro_batch_size < 8


def test_distilling_keeps_gemmas_thoughts_and_calls_apart_from_its_text(recipe, tmp_path):
    source = open_checkpoint(GOLDEN / "diffusion_gemma")
    assert careful_decoder(source) == source.default_decoder
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    said = '<|channel>thought\nhm\n<channel|><|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>'
    ids = source.tokenizer.encode_rendered(said)
    result = SimpleNamespace(text=source.tokenizer.decode(ids), token_ids=ids, finish_reason="stop")
    row = distilled_row(Row({"prompt": "q", "tools": tools}, "a row"), [2], result, source.tokenizer)
    assert json.loads(row["messages"][-1]["tool_calls"][0]["function"]["arguments"]) == {"a": "b"}

    write_rows(tmp_path / "data.jsonl", [row])
    [example] = read_examples(str(tmp_path / "data.jsonl"), recipe(), source)
    assert example.tokens[example.prompt_length : -1].tolist() == ids
