import io
import os
import signal
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from redraft.cli import main
from redraft.engine.request import Request
from support import random_llama
from third_party import installed, site  # noqa: F401 (fixtures)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on Linux too
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
torch.set_num_threads(1)  # the test models are too small to share out


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def fed_spans(monkeypatch):
    """Every span that a request is advanced by, in order."""
    spans, advance = [], Request.advance

    def recording(request, span, prediction):
        spans.append(span)
        advance(request, span, prediction)

    monkeypatch.setattr(Request, "advance", recording)
    return spans


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    random_llama(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="session")
def drafter_settings(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    return {
        "objective": "drafter", "model": str(llama), "output": str(folder / "drafter"), "own_prompts": 40,
        "corpus": str(folder / "corpus"), "answer_tokens": 48, "vocabulary": 100, "steps": 60,
        "batch_size": 4, "learning_rate": 0.02, "on_policy": 0.3, "precision": "float32", "device": "cpu",
    }  # fmt: skip


@pytest.fixture(scope="session")
def drafter(drafter_settings):
    """For `llama`."""
    from redraft.cli.progress import progress_bar
    from redraft.training.drafter.recipe import DrafterRecipe
    from redraft.training.drafter.trainer import DrafterTrainer

    list(DrafterTrainer(DrafterRecipe(**drafter_settings), None, progress_bar).run())
    return drafter_settings["output"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def redraft(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["redraft", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run
