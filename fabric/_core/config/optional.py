"""Checks for optional packages. Their imports are slow, and are made on first use so that `fabric --help` is quick."""

import re
import sys
from typing import Any

OLDEST_VERSIONS = {"transformers": (5, 17), "peft": (0, 20), "diffusers": (0, 37)}
"""The same as in the package's extras."""


def is_installed(requirement: str) -> bool:
    """Whether a requirement such as `"safetensors"` or `"torch_xla==2.9.*"` is met.

    A bare name for which pip has no record is tried by importing it. A requirement with a version imports nothing.
    """
    from lightning_utilities.core.imports import RequirementCache

    return bool(RequirementCache(requirement))


def require(package: str, feature: str) -> None:
    """Raise, with the line that installs it, unless this package is there. Its extra has the same name."""
    if installed_version(package) is None and not is_installed(package):
        raise ModuleNotFoundError(f"{feature} needs {package}. Run: pip install 'torch-fabric[{package}]'")


def too_old_library(model: Any) -> str | None:
    """If a part of the model is of a library whose files fabric cannot read and write, the advice for that."""
    for name, oldest in OLDEST_VERSIONS.items():
        version = getattr(sys.modules.get(name), "__version__", None)
        if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
            continue
        if any(kind.__module__.startswith(f"{name}.") for part in model.modules() for kind in type(part).__mro__):
            needed = f"{name}>={oldest[0]}.{oldest[1]}"
            return f"{name} {version} is too old for load_raw and save_pretrained. Run: pip install '{needed}'"
    return None


def installed_version(distribution: str) -> str | None:
    """The version of a package, or None if it is not installed. Never imports the package."""
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional package, which it does not import."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def is_transformers_model(module: object) -> bool:
    """Whether this is a `PreTrainedModel`."""
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
