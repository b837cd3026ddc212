"""The names of a public module that are imported on first use, and those of Lightning's that it lacks."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any


def import_on_first_use(module_name: str, homes: Mapping[str, str], lacking: Mapping[str, str] = {}) -> None:
    """Give a module a `__getattr__`, so that a job loads only the parts of it that it uses. It also finds submodules.

    Args:
        module_name: The module's `__name__`.
        homes: For each name, the module that defines it or that it is, which may be relative to this one.
        lacking: For each name that only Lightning has, what to use instead.
    """
    module = sys.modules[module_name]

    def find(name: str) -> Any:
        if name in lacking:  # `from module import name` would drop the message of an AttributeError
            raise ImportError(f"{module_name} has no {name}. {lacking[name]}", name=module_name)
        if name in homes:
            home = importlib.import_module(homes[name], module_name)
            return home if home.__name__.endswith(f".{name}") else getattr(home, name)
        may_be_submodule = "__path__" in vars(module) and not name.startswith("_")
        if may_be_submodule and importlib.util.find_spec(f".{name}", module_name):
            return importlib.import_module(f".{name}", module_name)
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")

    vars(module).update(__getattr__=find, __dir__=lambda: sorted({*vars(module), *homes}))


def explain_lacking(module_name: str, lacking: Mapping[str, str]) -> None:
    """Have a module say what to use in place of names that only Lightning has there."""
    import_on_first_use(module_name, {}, lacking)
