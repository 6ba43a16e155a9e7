"""The shape of the source tree, as docs/architecture.md describes it."""

import ast
from functools import cache
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src"
# From the bottom up. Each may import those before it.
LAYERS = [
    "errors", "kernels", "utils", "decoding", "data", "models", "quantization", "checkpoint", "engine",
    "runner", "distributed", "engine_setup", "llm", "batch", "bench", "evaluation", "training", "server",
    "cli", "__main__",
]  # fmt: skip
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("redraft/**/*.py")
}


@cache
def imports_of(module):
    """Also those inside functions and for type checking. `from a import b` counts as both a and a.b."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def layer_of(module):
    return module.split(".")[1]


def modules_in(layer):
    return [module for module in FILES if module != "redraft" and layer_of(module) == layer]


def test_every_package_has_a_place_in_the_order():
    assert {layer_of(module) for module in FILES if module != "redraft"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    # The top-level package's names are shortcuts to the layers that define them.
    forbidden = {module for each in above for module in modules_in(each)}
    forbidden |= {"redraft.LLM", "redraft.Options", "redraft.Result"} if "llm" in above else set()
    assert not [(module, name) for module in modules_in(layer) for name in imports_of(module) & forbidden]


def test_decoding_reaches_no_torch_by_any_route():
    reached, pending = set(), modules_in("decoding")
    while pending:
        fresh = imports_of(pending.pop()) - reached
        reached |= fresh
        pending += fresh & FILES.keys()
    assert "numpy" in reached and not [name for name in reached if name.partition(".")[0] == "torch"]


def test_the_engine_handles_no_tensors():
    libraries = {name.partition(".")[0] for module in modules_in("engine") for name in imports_of(module)}
    assert "numpy" in libraries and not libraries & {"torch", "triton", "numba"}


def test_the_tests_mirror_the_packages():
    packages = {path.parent.name for path in SOURCE.glob("redraft/*/__init__.py")}
    # The checks in gpu/ also run on a card, where there may be no pytest.
    assert {path.parent.name for path in TESTS.glob("*/test_*.py")} == packages | {"gpu"}
