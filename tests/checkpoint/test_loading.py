import json
import re
from math import prod
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import LLM, RedraftError
from redraft.checkpoint.model_loader import published_shapes
from redraft.checkpoint.shapes import SHAPES
from redraft.checkpoint.shard import Shard
from redraft.checkpoint.weights import StoredWeights
from redraft.models.families import family_of
from redraft.quantization.unquantized import UNQUANTIZED
from redraft.runner.runner_config import weight_bytes
from support import FAMILIES, GOLDEN, edited_copy, golden_llm, load_shard

# Other people's files, so not in the repository.
REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "real_configs"
IDS = list(range(3, 30))


def assert_same_logits(folder, family):
    logits = LLM(folder, device="cpu", block_size=8).logits(IDS)
    torch.testing.assert_close(logits, golden_llm(family).logits(IDS), atol=1e-4, rtol=0)


@pytest.mark.skipif(not REAL_CONFIGS.exists(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "parameters", "shape"),
    [
        ("GSAI-ML--LLaDA-8B-Instruct", 8_015_581_184, "llada-8b"),
        ("Dream-org--Dream-v0-Instruct-7B", 7_615_616_512, "dream-7b"),
        ("Dream-org--Dream-v0-Base-7B", 7_615_616_512, "dream-7b"),
        ("JetLM--SDAR-8B-Chat", 8_190_735_360, None),
        ("JetLM--SDAR-4B-Chat", 4_411_424_256, None),
        ("inclusionAI--LLaDA-MoE-7B-A1B-Base", 7_356_880_896, None),
        ("inclusionAI--LLaDA2.0-mini", 16_255_643_392, "llada2-mini"),
        ("inclusionAI--LLaDA2.0-flash", 102_889_705_216, None),
    ],
)
def test_published_configs_build_with_the_published_tensors(name, parameters, shape):
    raw = json.loads((REAL_CONFIGS / name / "config.json").read_text())
    family = family_of(raw)
    shapes = published_shapes(family.configure(raw), family.names)
    assert sum(map(prod, shapes.values())) == parameters
    if (index_path := REAL_CONFIGS / name / "model.safetensors.index.json").exists():
        index = json.loads(index_path.read_text())
        assert shapes.keys() == index["weight_map"].keys()
        assert index["metadata"]["total_size"] == 2 * parameters
    if shape:
        assert SHAPES[shape][1] == family.configure(raw)


def test_sharded(tmp_path):
    folder = edited_copy("llada2_moe", tmp_path / "model")
    weights = load_file(GOLDEN / "llada2_moe" / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"model-0000{index % 3}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same_logits(folder, "llada2_moe")

    (folder / "model-00001.safetensors").unlink()
    with pytest.raises(RedraftError, match=r"model-00001\.safetensors is missing"):
        LLM(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": ["a"]}')
    with pytest.raises(RedraftError, match="does not map tensors to files"):
        LLM(folder)


@pytest.mark.parametrize(
    ("family", "layers", "experts", "fused"),
    [("llada2_moe", [1, 2], 16, False), ("llada_moe", [0, 1], 8, True)],
)
def test_merged_experts(family, layers, experts, fused, tmp_path):
    def merge(weights):
        for mlp in (f"model.layers.{layer}.mlp" for layer in layers):
            gate, up, down = (
                torch.stack([weights.pop(f"{mlp}.experts.{e}.{part}_proj.weight") for e in range(experts)])
                for part in ("gate", "up", "down")
            )
            merged = {"experts.gate_proj": gate, "experts.up_proj": up, "experts.down_proj": down}
            merged = {"w1": torch.cat([gate, up], dim=1), "w2": down} if fused else merged
            weights.update({f"{mlp}.{name}": tensor for name, tensor in merged.items()})

    assert_same_logits(merged := edited_copy(family, tmp_path / "model", tensors=merge), family)
    shards = (load_shard(folder, 1, 2).model.state_dict() for folder in (merged, GOLDEN / family))
    torch.testing.assert_close(*({k: v for k, v in shard.items() if not v.is_meta} for shard in shards))


def test_a_rank_reads_only_its_shard(monkeypatch):
    read, read_into = {}, StoredWeights.read_into

    def counting(weights, target, name, part):
        read[name] = read.get(name, 0) + target.numel() / prod(weights.shapes[name])
        read_into(weights, target, name, part)

    monkeypatch.setattr(StoredWeights, "read_into", counting)
    load_shard(GOLDEN / "llada2_moe", 1, 2)
    assert {int(name.split(".")[5]) for name in read if ".experts." in name} == set(range(8, 16))
    assert "lm_head.weight" not in read
    cut = [name for name in read if re.search(r"query_key_value|dense|(mlp|shared_experts)\.\w+_proj", name)]
    assert len(cut) == 15 and {read[name] for name in cut} == {0.5}


@pytest.mark.skipif(not REAL_CONFIGS.exists(), reason="the published configs are not here")
def test_llada2_flash_fits_four_cards_of_80_gb():
    raw = json.loads((REAL_CONFIGS / "inclusionAI--LLaDA2.0-flash" / "config.json").read_text())
    config, shard = family_of(raw).configure(raw), Shard(0, 4)
    shard.check(config)
    assert 51e9 < weight_bytes(shard.narrow(config), torch.bfloat16, UNQUANTIZED) < 54e9


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": "default"},
        {"rope_scaling": {"rope_type": "default"}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1000}},
    ],
)
@pytest.mark.parametrize("family", ["sdar", "a2d_qwen3"])  # untied and tied
def test_rope_spellings_load_and_checkpoint_code_never_runs(family, config, tmp_path):
    folder = edited_copy(family, tmp_path / "model", config)
    for module in ("modeling_sdar", "configuration_sdar", "modeling_qwen3", "tokenization_qwen2"):
        (folder / f"{module}.py").write_text("raise SystemExit('checkpoint code ran')")
    assert_same_logits(folder, family)


def test_a_tied_checkpoint_may_store_its_head_too(tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    assert_same_logits(edited_copy("a2d_qwen3", tmp_path / "model", tensors=add_head), "a2d_qwen3")


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_checkpoints_stay_bfloat16_with_float32_logits(family, tmp_path, device):
    def narrow(weights):
        weights.update({name: tensor.bfloat16() for name, tensor in weights.items()})

    folder = edited_copy(family, tmp_path / "model", tensors=narrow)
    llm = LLM(folder, device=device)
    logits, exact = llm.logits(IDS), LLM(folder, device=device, dtype="float32").logits(IDS)
    assert (llm.dtype, logits.dtype) == (torch.bfloat16, torch.float32)
    assert (logits != logits.bfloat16()).float().mean() > 0.9
    assert (logits - exact).abs().median() < 0.02 * exact.std()


@pytest.mark.parametrize(
    ("family", "config", "tensors", "message"),
    [
        ("sdar", {"model_type": "gpt2"}, None, "'gpt2' is not supported"),
        ("sdar", {"rope_scaling": {"type": "longrope"}}, None, "longrope"),
        ("sdar", {"intermediate_size": 81}, None, "has shape"),
        ("sdar", {"hidden_act": "gelu"}, None, "hidden_act"),
        ("sdar", {"quantization_config": {"quant_method": "hqq"}}, None, r"quantised \(hqq\)"),
        ("sdar", {"model_type": ["sdar"]}, None, "is not supported"),
        ("llada", {"alibi": True}, None, "alibi"),
        ("llada_moe", {"moe_router_enable_expert_bias": True}, None, "expert_bias"),
        ("llada2_moe", {"expert_capacity": 48}, None, "expert_capacity"),
        ("sdar", {}, lambda weights: weights.pop("model.norm.weight"), "lacks tensor model.norm.weight"),
        ("sdar", {}, lambda weights: weights.update(extra=torch.ones(1)), "unexpected tensor extra"),
        ("sdar", {}, lambda weights: weights.update(packed=torch.ones(1).int()), "unquantised"),
    ],
)
def test_what_is_not_understood_is_refused(family, config, tensors, message, tmp_path):
    with pytest.raises(RedraftError, match=message):
        LLM(edited_copy(family, tmp_path / "model", config, tensors))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_truncated_files_are_refused(name, tmp_path):
    path = edited_copy("sdar", tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RedraftError, match=r"truncated|not valid JSON|cannot read"):
        LLM(path.parent)


def test_a_model_too_big_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr("redraft.runner.runner_config.usable_memory", lambda device: 10**10)
    with pytest.raises(RedraftError, match=r"needs 16\.0 GB.*try quantize=int8"):
        LLM("random:llada-8b")
