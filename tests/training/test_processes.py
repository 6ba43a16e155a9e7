"""Training as real processes: several at once, and one that is killed."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from redraft import LLM
from redraft.training.parallel_context import ParallelContext
from redraft.training.recipe import load_recipe
from redraft.training.trainer import Trainer
from support import ENVIRONMENT, TORCHRUN, wait_until


def command(settings, folder, launcher=()):
    (folder / "recipe.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )
    return [sys.executable, *launcher, "-m", "redraft", "train", "--recipe", folder / "recipe.toml"]


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "given"), [("llada2_moe", {}), ("a2d_qwen3", {"lora_rank": 4}), ("diffusion_gemma", {})]
)
def test_two_processes_equal_one_and_either_resumes_the_other(family, given, settings, tmp_path):
    """Batches of 5 and 2 leave the processes with unequal shares, and at times with no rollout or no work."""
    given |= {"batch_size": 5, "micro_batch_size": 1, "learning_rate": 1e-3, "warmup": 0, "decay": 0}
    given |= {"validation_data": str(tmp_path / "data.jsonl"), "validation_count": 1, "save_every": 2}
    list(Trainer(load_recipe(**settings(family, "one", **given))).run())

    list(Trainer(load_recipe(**settings(family, "two", **given, steps=1))).run())
    two = command(settings(family, "two", **given, steps=5), tmp_path, TORCHRUN)
    finished = subprocess.run(two, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("Wrote") == 1
    assert len(list(Trainer(load_recipe(**settings(family, "two", **given))).run())) == 1
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=5e-5, rtol=0)


def test_sharded_mixed_precision_follows_one_process(settings, tmp_path):
    given = {"precision": "bfloat16", "gradient_checkpointing": True, "objective": "masked", "steps": 2}
    given |= {"micro_batch_size": 1, "warmup": 0}
    list(Trainer(load_recipe(**settings("llada2_moe", "one", **given))).run())
    two = command(settings("llada2_moe", "two", **given), tmp_path, TORCHRUN)
    finished = subprocess.run(two, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0)


def test_shards_are_gathered_in_bfloat16_except_for_norms_and_routers(recipe):
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        parallel = ParallelContext("cpu")
        parallel.size, parallel.mesh = 2, init_device_mesh("cpu", (2,))
        trainer = Trainer(recipe("llada2_moe", precision="bfloat16"), parallel)
        layer = trainer.trainable.model.layers[1]
        modules = (layer.attention.qkv, layer.mlp_norm, layer.mlp.router)
        in_use = {}
        for module in modules:
            module.register_forward_pre_hook(lambda module, _: in_use.update({module: module.weight.dtype}))
        trainer.closing_report()
        assert [in_use[module] for module in modules] == [torch.bfloat16, torch.float32, torch.float32]
        assert {each.dtype for each in trainer.trainable.trained().values()} == {torch.float32}
    finally:
        dist.destroy_process_group()


def test_a_killed_run_can_be_served_and_resumes_to_the_same_weights(settings, tmp_path):
    given = {"steps": 40, "save_every": 1}
    train = command(settings(**given), tmp_path)
    with subprocess.Popen(train, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as victim:
        wait_until((tmp_path / "out" / "model.safetensors").exists)
        victim.kill()
    assert LLM(tmp_path / "out").checkpoint.record["training"][0]["steps"] < 40
    subprocess.run(train, env=ENVIRONMENT, check=True, stderr=subprocess.DEVNULL)

    list(Trainer(load_recipe(**settings(output="whole", steps=40))).run())
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), atol=0, rtol=0)
    curves = EventAccumulator(str(tmp_path / "out" / "tensorboard")).Reload()
    steps = [point.step for point in curves.Scalars("loss")]
    assert steps[-1] == 40 and steps == sorted(set(steps))
