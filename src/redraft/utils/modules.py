"""Importing: tables that a new file joins by being there, and large libraries."""

import gc
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def defined_in(package: str, name: str) -> list[Any]:
    """The value of `name` in each of the package's modules that has one."""
    found = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    modules = [import_module(each.name) for each in found]
    return [getattr(module, name) for module in modules if hasattr(module, name)]


@contextmanager
def importing() -> Iterator[None]:
    """Modules live for ever, so the collector would only waste time on them, now and in each later pass."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before:
            gc.freeze()
        gc.enable()
