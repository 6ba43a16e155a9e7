"""Saving a quantised model, and calibrating one."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants

from redraft import LLM, RedraftError
from redraft.checkpoint import writing
from redraft.checkpoint.checkpoint import describe_checkpoint
from redraft.checkpoint.model_loader import load_model
from redraft.checkpoint.quantized_weights import open_weights
from redraft.checkpoint.shard import Shard
from redraft.kernels.quantization import encode, hadamard_rotate
from redraft.quantization.error_feedback import encode_with_feedback
from redraft.runner import calibration, calibration_cache
from support import ALL_FAMILIES, GOLDEN

IDS = list(range(5, 45))


@pytest.fixture(autouse=True)
def little_calibration(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(calibration, "PROMPTS", calibration.PROMPTS[:2])
    monkeypatch.setattr(calibration, "WRITTEN_TOKENS", 8)


def load(family, **settings):
    return LLM(GOLDEN / family, device="cpu", block_size=8, **settings)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family_is_calibrated_saved_and_loaded_with_the_same_outputs(family, tmp_path):
    llm = load(family, quantize="int4", calibrate=True)
    llm.save(tmp_path / "saved")
    again = LLM(tmp_path / "saved", device="cpu")
    assert torch.equal(again.logits(IDS), llm.logits(IDS))
    assert (again.config, again.decoder, again.drafter_digest) == (
        llm.config,
        llm.decoder,
        llm.drafter_digest,
    )
    assert 0.9 < F.cosine_similarity(again.logits(IDS), load(family).logits(IDS)).median() < 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_model_saved_on_one_back_end_is_the_same_there_and_runs_on_the_other(
    mode, fused, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)
    llm = load("llada2_moe", quantize=mode, fused=fused)
    llm.save(tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 2
    same, other = (
        LLM(tmp_path / "saved", device="cpu", fused=each).logits(IDS) for each in (fused, not fused)
    )
    assert torch.equal(same, llm.logits(IDS))
    assert F.cosine_similarity(other, same).median() > 0.99


def test_a_saved_model_keeps_its_drafter(llama, drafter, tmp_path):
    llm = LLM(llama, quantize="int8", drafter=drafter)
    llm.save(tmp_path / "saved")
    again = LLM(tmp_path / "saved", drafter=drafter)
    [ours], [expected] = (each.generate([IDS], max_tokens=12, ignore_eos=True) for each in (again, llm))
    assert ours.token_ids == expected.token_ids and ours.draft_forwards


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_of_a_saved_model_sum_to_the_whole(ranks, tmp_path):
    """Its `down` has 384 inputs, which two ranks cut between rotated groups, and four within them."""
    LLM("tiny", quantize="int4").save(tmp_path / "saved")
    source = describe_checkpoint(tmp_path / "saved")

    def mlp(shard):
        weights, cpu = open_weights(source), torch.device("cpu")
        return (
            load_model(source.config, source.family.names, weights, cpu, torch.float32, shard=shard)
            .layers[0]
            .mlp
        )

    whole, parts = mlp(Shard()), [mlp(Shard(rank, ranks)) for rank in range(ranks)]
    x = torch.randn(3, source.config.mlp_width)
    summed = sum(part.down(own) for part, own in zip(parts, x.chunk(ranks, dim=1), strict=True))
    torch.testing.assert_close(summed, whole.down(x), atol=1e-4, rtol=0)
    assert parts[-1].gate_up.quantized and parts[-1].down.quantized == (ranks == 2)


def test_the_command_saves_and_never_replaces(redraft, tmp_path):
    command = ["quantize", "--model", GOLDEN / "llada", "--output", "saved"]
    assert redraft(*command).status == 0
    settings = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert (settings["mode"], settings["calibrated"]) == ("int4", True)
    assert redraft("generate", "--model", "saved", "--max-tokens", 4, "a").status == 0
    before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    refused = redraft(*command, "--quantize", "int8")
    assert refused.status == 1 and "already holds something" in refused.err
    assert before == {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}


def test_a_save_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr(writing, "copy_file", full)
    with pytest.raises(OSError, match="no space"):
        load("llada", quantize="int8").save(tmp_path / "saved")
    assert not list(tmp_path.glob("*saved*"))


def test_what_cannot_be_saved_or_read_is_refused(tmp_path):
    with pytest.raises(RedraftError, match="set quantize"):
        load("llada").save(tmp_path / "saved")
    with pytest.raises(RedraftError, match="only int4 is calibrated"):
        load("llada", quantize="int8", calibrate=True)
    load("llada", quantize="int8").save(tmp_path / "saved")
    config = json.loads((path := tmp_path / "saved/config.json").read_text())
    config["quantization_config"]["format_version"] += 1
    path.write_text(json.dumps(config))
    with pytest.raises(RedraftError, match="upgrade Redraft"):
        LLM(tmp_path / "saved")


def test_small_models_are_calibrated_once_and_again_if_the_cache_is_damaged(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(calibration_cache, "CALIBRATED_SIZES", range(10**6))
    first, second = (load("llada", quantize="int4").logits(IDS) for _ in range(2))
    assert torch.equal(first, second) and caplog.text.count("calibrating") == 1
    plain = load("llada", quantize="int4", calibrate=False).logits(IDS)
    assert not torch.equal(first, plain)

    next((tmp_path / "assets").rglob("*.safetensors")).write_bytes(b"cut short")
    assert torch.equal(load("llada", quantize="int4").logits(IDS), first)
    shutil.rmtree(tmp_path / "assets")
    (tmp_path / "assets").touch()  # so that nothing can be kept there
    assert torch.equal(load("llada", quantize="int4").logits(IDS), plain) and "not calibrated" in caplog.text


def test_error_feedback_errs_less_on_new_inputs_of_the_same_kind():
    torch.manual_seed(0)
    weight, mixing = torch.randn(3, 40, 200), torch.randn(200, 200) / torch.arange(1, 201)[:, None]
    seen, unseen = (torch.randn(2000, 200) @ mixing for _ in range(2))
    fed_back, nearest = (
        encode_with_feedback(weight, seen, torch.tensor([1000, 0, 1000])),
        encode(weight, "int4", True),
    )
    ours, plain = (
        (hadamard_rotate(unseen) @ each.weight.dequantize().mT - unseen @ weight.mT).norm(dim=(1, 2))
        for each in (fed_back, nearest)
    )
    assert (ours[::2] < plain[::2] / 2).all() and ours[1] == plain[1]
