"""Traits that config.json does not state come from evidence or from the user, never from a folder's name."""

import argparse
import json
import shutil

import pytest
import torch

from redraft import RedraftError
from redraft.checkpoint.checkpoint import ASSETS, open_checkpoint
from support import edited_copy

SAFE = "threshold:threshold=0.95"


def traits(folder, **given):
    config = open_checkpoint(folder, **given).config
    return config.attention, config.block_size


def trained_copy(folder, model_type):
    """The embedded model, with nothing left that says how it was trained."""
    shutil.copytree(ASSETS / "tiny-base", folder, ignore=shutil.ignore_patterns("redraft.json"))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    del config["block_size"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", ["model", "x-bd3lm", "SDAR-8B-Chat-b32"])
@pytest.mark.parametrize(("model_type", "flag"), [("sdar", "--block-size"), ("a2d-qwen3", "--attention")])
def test_a_trained_model_that_states_nothing_is_asked_about(model_type, flag, name, tmp_path):
    folder = trained_copy(tmp_path / name, model_type)
    with pytest.raises(RedraftError, match=flag):
        open_checkpoint(folder)
    assert traits(folder, attention="block_causal", block_size=32) == ("block_causal", 32)


def test_a_large_model_is_asked_about_whatever_it_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr("redraft.checkpoint.probe.LARGEST_PROBED", 1000)
    with pytest.raises(RedraftError, match="--block-size"):
        open_checkpoint(edited_copy("sdar", tmp_path / "model"))


@pytest.mark.parametrize("name", ["x-bd3lm", "checkpoint-final"])
def test_random_weights_get_the_familys_usual_traits_under_any_name_and_say_so(name, tmp_path, caplog):
    assert traits(edited_copy("a2d_qwen3", tmp_path / name)) == ("full", 32)
    assert "full is assumed" in caplog.text


@pytest.mark.parametrize(
    ("family", "path", "config", "expected"),
    [
        ("sdar", "model", {"block_size": 32}, ("block_causal", 32)),
        ("sdar", "models--JetLM--SDAR-8B-Chat/snapshots/abc", {}, ("block_causal", 4)),
        ("sdar", "models--JetLM--SDAR-1.7B-Chat-b16/snapshots/abc", {}, ("block_causal", 16)),
        ("a2d_qwen3", "dllm-hub/Qwen3-0___6B-diffusion-bd3lm-v0___1", {}, ("block_causal", 32)),
        ("a2d_qwen3", "models--dllm-hub--Qwen3-0.6B-diffusion-mdlm-v0.1/snapshots/abc", {}, ("full", 32)),
    ],
)
def test_a_config_or_a_published_id_settles_it(family, path, config, expected, tmp_path, caplog):
    assert traits(edited_copy(family, tmp_path / path, config)) == expected
    assert not caplog.text


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"right_shift_logits": False, "block_size": 16}, ("block_causal", 16, False)),
        ({"right_shift_logits": True}, ("full", 32, True)),
    ],
)
def test_dllms_saved_arguments_are_read_and_never_run(arguments, expected, tmp_path):
    folder = trained_copy(tmp_path / "checkpoint-final", "a2d-qwen3")
    saved = argparse.Namespace(time_epsilon=1e-3, hook=Tripwire(), **arguments)
    torch.save(saved, folder / "training_args.bin")
    config = open_checkpoint(folder).config
    assert (config.attention, config.block_size, config.shift) == expected

    (folder / "training_args.bin").write_bytes(b"damaged")
    with pytest.raises(RedraftError, match="--attention"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("family", "path", "code", "decoder"),
    [
        ("llada2_moe", "local_saved_model", "def generate_spd(self):", "spd:threshold=0.5"),
        ("llada2_moe", "LLaDA2___1-mini", "def generate(self, editing_threshold):", "edit"),
        ("llada2_moe", "inclusionAI/LLaDA2___1-mini", "", "edit"),
        ("llada2_moe", "models--Zigeng--DMax-Coder-16B/snapshots/abc", "generate_spd", "spd:threshold=0.65"),
        ("llada2_moe", "models--someone--DMax-16B/snapshots/abc", "", SAFE),
        ("llada2_moe", "DMax-16B", "def generate(self):", SAFE),
        ("llada", "Zigeng/DMax-16B", "generate_spd", "threshold:threshold=0.9"),
    ],
)
def test_the_decoder_comes_from_the_shipped_code_or_a_published_id(family, path, code, decoder, tmp_path):
    folder = edited_copy(family, tmp_path / path)
    (folder / "modeling_llada2_moe.py").write_text(code)
    assert open_checkpoint(folder).default_decoder == decoder
