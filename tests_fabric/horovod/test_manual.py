"""docs/reference/horovod.md runs as it is written."""

from tests_fabric.helpers.harness import ROOT
from tests_fabric.project import manual


def test_the_page_runs(tmp_path):
    assert manual.run(ROOT / "docs/reference/horovod.md", tmp_path) == 0
