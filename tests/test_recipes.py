from pathlib import Path

import pytest

from redraft.decoding import parse_decoder
from redraft.training.recipe import load_recipe

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*/*.toml"))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_recipe_is_valid(path):
    recipe = load_recipe(path, output="out")
    assert recipe.model and parse_decoder(recipe.decoder or "spd")
