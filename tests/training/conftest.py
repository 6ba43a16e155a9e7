import json

import pytest

from redraft.training.recipe import load_recipe
from support import GOLDEN

WORDS = ("a", "hello", "this is long", "b c", "7", "the answer is 12")


@pytest.fixture
def settings(tmp_path):
    """A short run's settings, on replies of unequal length."""
    rows = [{"prompt": f"say {word}", "response": word * 2} for word in WORDS]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def make(family="sdar", output="out", **given):
        paths = {"model": GOLDEN / family, "data": tmp_path / "data.jsonl", "output": tmp_path / output}
        short = {"steps": 6, "batch_size": 2, "learning_rate": 3e-3, "precision": "float32", "device": "cpu"}
        return {key: str(path) for key, path in paths.items()} | short | given

    return make


@pytest.fixture
def recipe(settings):
    return lambda *args, **given: load_recipe(**settings(*args, **given))
