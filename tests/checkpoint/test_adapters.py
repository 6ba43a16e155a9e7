"""`adapter=`, against PEFT itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import describe_checkpoint
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.weights import read_all
from support import GOLDEN, golden_llm, random_llama, write_rows

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*pattern keys did not match")

IDS = list(range(5, 30))
DRAFT_ADAPTER = GOLDEN / "nemotron" / "linear_spec_lora"
VARIANTS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True, "target_modules": ["k_proj", "down_proj", "embed_tokens"]},
    "patterns": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 1, "^v_proj": 50}},
    "embedding": {"target_modules": ["embed_tokens", "o_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "saved modules": {"modules_to_save": ["embed_tokens", "norm"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "biases": {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]},
}


def train_adapter(model, folder, **settings):
    """Its logits through PEFT, with every trainable weight moved."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    adapted.eval().save_pretrained(folder)
    return adapted(torch.tensor([IDS])).logits[0].detach()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """An adapter for `llama`, and PEFT's logits with it."""
    folder = tmp_path_factory.mktemp("adapted")
    return folder / "adapter", train_adapter(random_llama(folder / "base"), folder / "adapter")


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_pefts(variant, tied, tmp_path):
    model = random_llama(tmp_path / "base", model_type="qwen2", tie_word_embeddings=tied)
    expected = train_adapter(model, tmp_path / "adapter", **VARIANTS[variant])
    assert_close(LLM(tmp_path / "base", adapter=tmp_path / "adapter").logits(IDS), expected)


def test_it_is_sharded_and_applies_to_new_weights(llama, adapted, tmp_path):
    folder, expected = adapted
    random_llama(tmp_path, seed=1)
    with LLM(tmp_path, adapter=folder, device="cpu", tensor_parallel=2) as llm:
        assert (llm.logits(IDS) - expected).abs().max() > 0.1
        llm.update_weights(llama)
        assert_close(llm.logits(IDS), expected)


def test_it_is_merged_before_quantising_and_saving(llama, adapted, tmp_path):
    folder, expected = adapted
    llm = LLM(llama, adapter=folder, quantize="int8")
    assert (llm.logits(IDS) - expected).norm() < (LLM(llama).logits(IDS) - expected).norm() / 5
    llm.save(tmp_path / "saved")
    assert torch.equal(LLM(tmp_path / "saved").logits(IDS), llm.logits(IDS))


def test_on_a_quantised_base_only_the_adapted_matrices_are_expanded(llama, tmp_path):
    LLM(llama, quantize="int4").save(tmp_path / "saved")
    model = random_llama(tmp_path / "base")
    model.load_state_dict(read_all(open_weights(describe_checkpoint(tmp_path / "saved"))))
    expected = train_adapter(model, tmp_path / "adapter", **VARIANTS["plain"])
    llm = LLM(tmp_path / "saved", adapter=tmp_path / "adapter", fused=False)
    assert_close(llm.logits(IDS), expected)
    layer = llm.engine.runner.model.layers[0]
    assert layer.mlp.down.quantized and not layer.attention.qkv.quantized
    again = LLM(tmp_path / "saved", adapter=tmp_path / "adapter", fused=False, quantize="int8")
    layer = again.engine.runner.model.layers[0]
    assert (layer.mlp.down.encoded.weight.bits, layer.attention.qkv.encoded.weight.bits) == (4, 8)


def test_drafting_stays_lossless(llama, drafter, adapted):
    llm, options = LLM(llama, adapter=adapted[0], drafter=drafter), {"max_tokens": 30, "ignore_eos": True}
    [drafted], [plain] = (
        llm.generate([IDS], decoder=name, **options) for name in ("speculative", "autoregressive")
    )
    assert drafted.draft_forwards and drafted.token_ids == plain.token_ids


def test_pefts_older_pickled_file_is_read(llama, adapted, tmp_path):
    shutil.copy(adapted[0] / "adapter_config.json", tmp_path)
    torch.save(load_file(adapted[0] / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    assert_close(LLM(llama, adapter=tmp_path).logits(IDS), adapted[1])


def test_a_job_resumes_only_with_the_same_adapter(llama, adapted, redraft, tmp_path, monkeypatch):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}])
    command = [
        "generate",
        "--model",
        llama,
        "--input",
        "in.jsonl",
        "--output",
        "out.jsonl",
        "--max-tokens",
        2,
    ]
    with monkeypatch.context() as patch:
        patch.setattr("redraft.batch.journal.Journal.finish", lambda journal: None)
        assert redraft(*command, "--adapter", adapted[0]).status == 0
    refused = redraft(*command)
    assert refused.status == 1 and "the adapter" in refused.err
    assert redraft(*command, "--adapter", shutil.copytree(adapted[0], tmp_path / "moved")).status == 0


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "of type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "altered by pissa"),
        ({"layer_replication": [[0, 1]]}, {}, "sets layer_replication"),
        ({"lora_alpha": "8"}, {}, "needs numbers"),
        ({}, {"model.layers.2.mlp.up_proj.lora_A.weight": (4, 64)}, "has no model.layers.2"),
        ({}, {"model.layers.0.mlp.up_proj.lora_A.weight": (4, 32)}, "another shape"),
        ({}, {"lm_head.lora_A.weight": (4, 64)}, "lacks a factor"),
        ({}, {"lm_head.weight": (150, 64)}, r"has shape \(150, 64\)"),
    ],
)
def test_an_adapter_that_cannot_apply_is_refused(settings, tensors, message, llama, adapted, tmp_path):
    config, weights = (adapted[0] / name for name in ("adapter_config.json", "adapter_model.safetensors"))
    (tmp_path / config.name).write_text(json.dumps(json.loads(config.read_text()) | settings))
    added = {f"base_model.model.{name}": torch.ones(shape) for name, shape in tensors.items()}
    save_file(load_file(weights) | added, tmp_path / weights.name)
    with pytest.raises(RedraftError, match=message):
        LLM(llama, adapter=tmp_path)


@pytest.mark.parametrize("setting", ["adapter", "drafter"])
def test_nemotrons_draft_adapter_is_never_merged(setting, tmp_path):
    folder = shutil.copytree(GOLDEN / "nemotron", tmp_path / "bare", ignore=lambda *_: [DRAFT_ADAPTER.name])
    own, bare, given = golden_llm("nemotron"), LLM(folder), LLM(folder, **{setting: DRAFT_ADAPTER})
    assert given.drafter_digest == own.drafter_digest and not given.adapter_digest and not bare.drafter_digest
    assert torch.equal(given.logits(IDS), bare.logits(IDS))
    given.update_weights(folder)
    assert given.engine.runner.model.layers[0].attention.adapter
    assert not golden_llm("nemotron", drafter=None).engine.runner.model.layers[0].attention.adapter
