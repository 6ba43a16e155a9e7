"""Installs the decoder in examples/ for the length of a test."""

import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from redraft.decoding.registry import registered

EXAMPLE = Path(__file__).parents[1] / "examples" / "margin_decoder"
CHAT = [
    {"role": "user", "content": "Sam has 30 stamps. He loses 12. Then he buys 5 more. How many are left?"}
]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    registered.cache_clear()
    yield folder
    registered.cache_clear()
    sys.modules.pop("margin_decoder", None)


@pytest.fixture
def installed(site):
    [wheel] = WheelBuilder(str(EXAMPLE)).build(directory=str(site.parent), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
