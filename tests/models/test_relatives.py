"""The families that have no fixture of their own, and YaRN, against transformers' nearest classes."""

import json
from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch

from redraft import LLM, RedraftError
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.shapes import SHAPES
from redraft.models.config import MoEConfig
from redraft.models.families import family_of
from redraft.models.families.standard import UNUSED
from redraft.models.layers import Router
from support import edited_copy, golden_llm, random_llama

# Other people's files, so not in the repository.
REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "real_configs"
needs_configs = pytest.mark.skipif(not REAL_CONFIGS.exists(), reason="the published configs are not here")
IDS = np.random.default_rng(0).integers(128, size=48).tolist()
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(folder, theirs, block_size, **traits):
    blocks = torch.arange(len(IDS)) // block_size
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS]), attention_mask=(blocks[:, None] >= blocks)[None, None]).logits[
            0
        ]
    for fused in (False, True):
        ours = LLM(folder, device="cpu", fused=fused, **traits).logits(IDS)
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "yarn",
    [
        {"factor": 4.0, "original_max_position_embeddings": 64},
        {"factor": 8.0, "original_max_position_embeddings": 32, "beta_fast": 2, "truncate": False},
        {"factor": 8.0, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 0.5},
        {"factor": 2.0, "original_max_position_embeddings": 128, "attention_factor": 0.8},
    ],
)
def test_yarn(yarn, tmp_path):
    theirs = random_llama(tmp_path, model_type="qwen3", rope_parameters={"rope_type": "yarn", **yarn})
    assert_same_logits(tmp_path, theirs, block_size=1)


def test_yarn_added_to_a_config_lengthens_its_context(tmp_path):
    context = golden_llm("sdar").config.context
    folder = edited_copy("sdar", tmp_path / "model", {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    assert LLM(folder).config.context == 4 * context


@pytest.mark.parametrize("layers", [{}, {"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}])
def test_sdar_moe(layers, tmp_path):
    theirs = random_llama(tmp_path, model_type="qwen3_moe", **QWEN3_MOE, **layers)
    rewrite(tmp_path / "config.json", model_type="sdar_moe", block_size=4)
    assert_same_logits(tmp_path, theirs, block_size=4)


@pytest.mark.parametrize(("attention", "block_size"), [("full", len(IDS)), ("block_causal", 16)])
def test_a2d_qwen2(attention, block_size, tmp_path):
    theirs = random_llama(tmp_path, model_type="qwen2", tie_word_embeddings=True)
    rewrite(tmp_path / "config.json", model_type="a2d-qwen2", block_size=16)
    assert_same_logits(tmp_path, theirs, block_size, attention=attention)


def test_illada_finds_a_mask_that_nothing_declares(tmp_path):
    theirs = random_llama(tmp_path)
    rewrite(tmp_path / "config.json", model_type="illada")
    rewrite(tmp_path / "tokenizer_config.json", mask_token=None)
    for path in tmp_path.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|MASK|>", "<[MASK]>"))
    assert_same_logits(tmp_path, theirs, block_size=len(IDS))
    assert LLM(tmp_path).config.mask_id == golden_llm("sdar").config.mask_id
    rewrite(tmp_path / "config.json", layer_norm_eps=1e-5)
    with pytest.raises(RedraftError, match="layer_norm_eps"):
        LLM(tmp_path)


def test_llada21_is_llada2_by_another_name(tmp_path):
    folder = edited_copy("llada2_moe", tmp_path / "model", {"model_type": "llada21_moe"})
    assert LLM(folder, device="cpu", block_size=8).logits(IDS).equal(golden_llm("llada2_moe").logits(IDS))


def test_a_block_routes_within_its_capacity():
    """Expert 3 is the first position's second choice, but the first block has better ones."""
    router = Router(1, MoEConfig(frozenset(), 4, top_k=2, width=1, scoring="sigmoid", scale=2, capacity=2))
    router.expert_bias = torch.tensor([0, 0.3, 0, 0])
    scores = torch.tensor([[0.9, 0.1, 0.2, 0.7], [0.1, 0.5, 0.75, 0.1], [0.9, 0.1, 0.2, 0.7]])
    weights, experts = router.choose(scores.logit(), torch.tensor([0, 0, 1]))
    assert experts.tolist() == [[0, 1], [1, 0], [0, 3]]
    torch.testing.assert_close(weights, 2 * torch.tensor([[0.9, 0.1], [5 / 6, 1 / 6], [9 / 16, 7 / 16]]))


def test_llada22_routes_each_block_alike_in_any_span_or_batch(tmp_path):
    routed = {"expert_capacity": 6, "block_size": 8}
    llm = LLM(edited_copy("llada2_moe", tmp_path / "model", routed), device="cpu")
    assert not torch.allclose(llm.logits(IDS), golden_llm("llada2_moe").logits(IDS), atol=0.1)
    prompts = [IDS[:5], IDS[:16], IDS[7:40]]
    alone = [llm.generate([prompt], max_tokens=20, cache="none")[0].token_ids for prompt in prompts]
    assert [each.token_ids for each in llm.generate(prompts, max_tokens=20)] == alone


def configured(name):
    raw = json.loads((REAL_CONFIGS / name / "config.json").read_text())
    family = family_of(raw)
    return family, family.configure(raw)


@needs_configs
@pytest.mark.parametrize(
    ("name", "parameters", "shape"),
    [
        ("nvidia--Nemotron-Labs-Diffusion-3B", 3_831_659_520, None),
        ("nvidia--Nemotron-Labs-Diffusion-3B-Base", 3_831_659_520, None),
        ("nvidia--Nemotron-Labs-Diffusion-8B", 8_489_553_920, "nemotron-8b"),
        ("nvidia--Nemotron-Labs-Diffusion-14B", 13_506_073_600, None),
        ("Efficient-Large-Model--Fast_dLLM_v2_1.5B", 1_543_714_304, None),
        ("Efficient-Large-Model--Fast_dLLM_v2_7B", 7_615_616_512, "fast-dllm-v2-7b"),
        ("GSAI-ML--iLLaDA-8B-Instruct", 8_250_462_208 - 155_136 * 4096, "illada-8b"),  # less its tied head
        ("JetLM--SDAR-30B-A3B-Chat", 30_532_122_624, "sdar-30b-a3b"),
        ("inclusionAI--LLaDA2.1-mini", 16_255_643_392, None),
    ],
)
def test_published_configs_build_with_their_parameter_counts(name, parameters, shape):
    family, config = configured(name)
    assert sum(map(prod, published_shapes(config, family.names).values())) == parameters
    assert not shape or SHAPES[shape][1] == config


@needs_configs
def test_diffusion_gemma_builds_every_published_tensor_but_the_vision_towers():
    name = "google--diffusiongemma-26B-A4B-it"
    family, config = configured(name)
    listed = json.loads((REAL_CONFIGS / name / "tensor_shapes.json").read_text())
    assert 2 * sum(map(prod, listed.values())) == 51_647_562_456
    text = {key: tuple(shape) for key, shape in listed.items() if not key.startswith(family.names[UNUSED])}
    assert published_shapes(config, family.names) == text
    assert SHAPES["diffusiongemma-26b"][1] == config
