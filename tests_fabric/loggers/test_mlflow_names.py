"""The names under which MLflow gets metrics and parameters."""

import posixpath
import re

from fabric.loggers._mlflow import _valid_name


def test_every_name_is_one_that_mlflow_takes_and_none_is_shared():
    kept = ["val:loss", "a/b c.d-e", "Güte", "x" * 250]
    names = [*kept, "accuracy/%", "accuracy/", "a//b", "a/./b", "a/../b", "/a/b", "..a", "../..b", ".", "", "%", "$"]
    names += ["ratio>1", "ratio<1", "ratio1", "x" * 251, "x" * 252, "line\n"]
    valid = list(map(_valid_name, names))
    assert valid[: len(kept)] == kept and len(set(valid)) == len(names) and _valid_name("best@5") == "best5"
    for name in valid:
        assert re.fullmatch(r"[/\w.\- :]{1,250}", name) and name == posixpath.normpath(name) != "."
        assert not name.startswith(("..", "/"))
