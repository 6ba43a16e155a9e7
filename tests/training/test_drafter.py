import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from redraft import LLM, Options, RedraftError, Speculative
from redraft.cli.progress import progress_bar
from redraft.training.drafter import distilling
from redraft.training.drafter.batch import Batch, windows_of
from redraft.training.drafter.loss import _SoftCrossEntropy
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.drafter.trainer import DrafterTrainer
from support import ENVIRONMENT, GOLDEN, TORCHRUN, write_rows


@pytest.fixture
def trainer(drafter, drafter_settings, tmp_path):
    def build(output="run", **settings):
        recipe = DrafterRecipe(**drafter_settings | {"output": str(tmp_path / output), "steps": 4} | settings)
        return DrafterTrainer(recipe, None, progress_bar)

    return build


def test_the_soft_cross_entropy_has_autograds_values_and_gradient():
    torch.manual_seed(0)
    logits, teacher = torch.randn(70, 9, requires_grad=True), torch.rand(5, 9).softmax(dim=-1)
    rows, picks, weights = torch.randint(5, (70,)), torch.randint(9, (70, 2)), torch.randn(70, 3)
    plain = F.cross_entropy(logits, teacher[rows], reduction="none"), logits.log_softmax(-1).gather(1, picks)
    ours, theirs = (
        torch.column_stack(each) for each in (_SoftCrossEntropy.apply(logits, teacher, rows, picks), plain)
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad((each * weights).sum(), logits) for each in (ours, theirs))
    )


def test_training_sees_what_the_engine_shows_the_drafter(llama, drafter, trainer, monkeypatch):
    """So nothing of the answer leaks into it, and what it learns is what it is asked."""
    run = trainer(start_from=drafter)
    llm, seen = LLM(llama, drafter=drafter, fused=False), {}
    llm.engine.drafter.drafter.register_forward_hook(
        lambda _, given, output: seen.update({int(given[0].root_positions): output.hidden[0]})
    )
    index = next(index for index in run.held_out if len(run.corpus.replies()[index]) > 30)
    answer, [window, *_] = run.corpus[index], windows_of(run.corpus, [index])
    batch = Batch(run.drafter, run.parts, run.corpus, [window])
    for root, expected in zip(window.roots, batch.run(batch.copies)[1].hidden, strict=True):
        request = llm.request(answer.tokens[:root].tolist(), Options(20, Speculative(adaptive=False)))
        llm.engine.add(request)
        llm.engine.step()
        if request.canvas.tokens[root] == answer.tokens[root]:  # unless this answer was sampled
            assert (seen.pop(root) - expected).norm() < 0.03 * expected.norm()
            window = None
        llm.engine.cancel([request])
    assert window is None


def test_a_stopped_run_resumes_to_the_same_weights_and_another_is_refused(trainer):
    list((whole := trainer("whole")).run())
    next(trainer(save_every=1).run())
    list((resumed := trainer()).run())
    torch.testing.assert_close(resumed.drafter.state_dict(), whole.drafter.state_dict())
    with pytest.raises(RedraftError, match="holds a run with other focus"):
        trainer(focus=0.1)
    with pytest.raises(RedraftError, match="holds a corpus with other answer_tokens"):
        trainer("other", answer_tokens=9)


def test_only_missing_shards_are_written_again(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "SHARD_PROMPTS", 4)
    write_rows(tmp_path / "data.jsonl", [{"prompt": f"question {number}"} for number in range(10)])
    settings = {"data": str(tmp_path / "data.jsonl"), "own_prompts": None, "corpus": None}
    before = trainer(**settings).corpus
    first, second, _ = sorted((tmp_path / "run/corpus").glob("*.safetensors"))
    written = first.stat().st_mtime_ns
    second.unlink()
    after = trainer(**settings).corpus
    assert len(after) == 10 and first.stat().st_mtime_ns == written
    assert [each.tolist() for each in after.tokens] == [each.tolist() for each in before.tokens]


def test_refusals(trainer):
    for settings, message in [
        ({"model": str(GOLDEN / "llada")}, "needs no drafter"),
        ({"layers": (0, 2)}, "from 0 to 1"),
        ({"own_prompts": 0}, "own_prompts"),
        ({"start_from": "auto"}, "packaged drafter is not for"),
    ]:
        with pytest.raises(RedraftError, match=message):
            trainer(**settings)


def test_the_command_on_two_processes_equals_one_and_reports(trainer, drafter_settings, tmp_path):
    settings = drafter_settings | {
        "output": str(tmp_path / "two"),
        "steps": 4,
        "on_policy": 0,
        "micro_batch_size": 1,
    }
    (tmp_path / "recipe.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    )
    command = [sys.executable, *TORCHRUN, "-m", "redraft", "train", "--recipe", tmp_path / "recipe.toml"]
    log = subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True, text=True).stderr
    assert re.search(r"held-out prompts it gives \d\.\d\d tokens per forward", log)
    list((one := trainer(on_policy=0, micro_batch_size=1)).run())
    ours, theirs = (
        load_file(Path(folder, "drafter.safetensors")) for folder in (settings["output"], one.output)
    )
    for key in ("mask", "slot_embedding", "norm.weight"):
        torch.testing.assert_close(ours[key], theirs[key], atol=2e-3, rtol=0)
