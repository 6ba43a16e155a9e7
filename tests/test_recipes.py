import runpy
from itertools import islice
from pathlib import Path

import pytest

from redraft.data.rows import Row
from redraft.decoding import parse_decoder
from redraft.evaluation.items import own
from redraft.training.drafter.recipe import DrafterRecipe
from redraft.training.recipe import load_recipe, read_settings
from redraft.utils.settings import build

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*/*.toml"))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_recipe_is_valid(path):
    values = read_settings(path, output="out")
    if values.get("objective") == "drafter":
        assert build(DrafterRecipe, values, "drafter setting").model
        return
    recipe = load_recipe(path, output="out")
    assert recipe.model and parse_decoder(recipe.decoder or "spd")


def test_the_second_tasks_tests_pass_the_reference_and_fail_a_wrong_function():
    task = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "beyond" / "functions.py"))
    for row in islice(task["functions"]("test"), 5):
        item = own(Row(task["with_tests"](row), "a row"))
        assert item.answered_by(row["response"])
        assert not item.answered_by("def process(numbers):\n    return numbers")
