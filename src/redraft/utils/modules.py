"""Tables that a new file joins by being there."""

import pkgutil
from importlib import import_module
from typing import Any


def defined_in(package: str, name: str) -> list[Any]:
    """The value of `name` in each of the package's modules that has one."""
    found = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    modules = [import_module(each.name) for each in found]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
