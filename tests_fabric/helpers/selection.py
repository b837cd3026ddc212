"""Whether a run of pytest asks for the GPU tests. conftest.py must know that before it imports torch."""

import argparse
import itertools
import os
import re
import shlex
import sys

from _pytest.mark.expression import Expression


def asks_for_cuda(expression):
    """Whether a marker expression selects some test because it has the marker `cuda`."""
    others = set(re.findall(r"\w+", expression)) - {"and", "or", "not", "cuda"}
    try:
        compiled = Expression.compile(expression)
    except Exception:  # pytest will report it
        return False

    def selects(markers):
        return compiled.evaluate(lambda name, **_: name in markers)

    subsets = (subset for size in range(len(others) + 1) for subset in itertools.combinations(others, size))
    return any(selects(("cuda", *markers)) and not selects(markers) for markers in subsets)


def command_asks_for_gpus():
    """Whether this process's arguments do, by `--on-gpus`, `-m` or `-k`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--on-gpus", action="store_true")
    for option in ("-m", "-k"):
        parser.add_argument(option, nargs="?", default="", const="")
    given, _ = parser.parse_known_args([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *sys.argv[1:]])
    return given.on_gpus or asks_for_cuda(given.m) or asks_for_cuda(given.k)
