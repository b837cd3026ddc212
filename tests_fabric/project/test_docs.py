"""Every snippet and command of the README and the manual works, in the order given. manual.py says how they are run."""

import inspect
import re

import pytest

import fabric
from tests_fabric.helpers.harness import ROOT
from tests_fabric.project import manual
from tests_fabric.project.test_public_api import MEMBERS

DOCS = ROOT / "docs"
ROOT_PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
ALL_PAGES = [*ROOT_PAGES, *sorted(DOCS.rglob("*.md"))]
# These two need environments of their own, and are run by test_manual.py in tests_fabric/xla and tests_fabric/horovod.
PAGES = [page for page in ALL_PAGES if page.name not in ("tpu.md", "horovod.md")]


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(wanted):
    pages = [page for page in PAGES if any(wanted(block) for block in manual.blocks(page))]
    return pytest.mark.parametrize("page", pages, ids=name_of)


@pages_with(lambda block: block.language == "python" and not block.file_name)
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    assert manual.run(page, tmp_path, shell=False) == 0


@pytest.mark.slow
@pages_with(lambda block: block.commands_to_run)
def test_a_page_runs_with_its_commands(page, tmp_path):
    assert manual.run(page, tmp_path) == 0


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
def test_no_block_escapes_the_tests(page):
    assert list(manual.untested(page)) == []


def test_what_is_tested_elsewhere_is_in_the_manual_and_its_test_exists():
    blocks = [block for page in ALL_PAGES for block in manual.blocks(page)]
    assert manual.COMMANDS_TESTED_ELSEWHERE.keys() <= {line for block in blocks for line in block.commands}
    first_lines = [block.first_line for block in blocks]
    assert all(first_lines.count(line) == 1 for line in manual.BLOCKS_TESTED_ELSEWHERE)
    for test in (manual.COMMANDS_TESTED_ELSEWHERE | manual.BLOCKS_TESTED_ELSEWHERE).values():
        path, _, name = test.partition("::")
        source = (ROOT / "tests_fabric" / path).read_text()
        assert not name or f"def {name}(" in source, test


def test_the_guide_stays_short():
    words = sum(len(page.read_text().split()) for page in (DOCS / "guide").glob("*.md"))
    assert 0 < words <= 12_000


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


# `make docs` checks the links of the pages under docs/.
@pytest.mark.parametrize("page", [*ROOT_PAGES, ROOT / "tests_fabric/gpusim/README.md"], ids=name_of)
def test_the_links_of_a_page_outside_the_manual_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c?\n[1](#a-b-c) [2](page.md#a) [3](absent.md) [4](https://example.org) [5](page.md)\n")
    assert list(broken_links(page)) == ["page.md#a", "absent.md"]


def test_the_readme_diff_is_that_of_the_two_examples():
    (diff,) = [block for block in manual.blocks(ROOT / "README.md") if block.language == "diff"]
    before, after = (
        {line.strip() for line in (ROOT / "examples" / name).read_text().splitlines()}
        for name in ("digits_raw.py", "digits.py")
    )
    lines_by_sign = {"-": before - after, "+": after - before, " ": before & after}
    for line in diff.code.splitlines():
        assert line[1:].strip() in lines_by_sign[line[0]]


def test_a_failing_block_is_reported_at_its_line(tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```text\nnot run\n```\n\n- item\n\n  ```python\n  1 / x\n  ```\n")
    assert manual.run(page, tmp_path) == 1
    assert 'page.md", line 12' in capfd.readouterr().err


@pytest.mark.parametrize(("command", "status"), [("test -e made", 0), ("test -e absent", 1)])
def test_commands_share_the_folder_and_any_failure_counts(command, status, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nopen('made', 'w').close()\n```\n\n```bash\n{command}  # a comment\ntrue\n```\n")
    assert manual.run(page, tmp_path) == status


@pytest.mark.parametrize("block", ["\nx", "py\nx", "sh\nx", "diff\n+x", "text\n$ x", "python\n# never_run.py"])
def test_a_block_that_nothing_would_run_is_found(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    (message,) = manual.untested(page)
    assert message.startswith("page.md:2: ")


# The names that the examples in the docstrings take for granted.
GIVEN = """```python
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric, is_wrapped

fabric = Fabric(accelerator="cpu")
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
x, y = torch.randn(8, 4), torch.randn(8, 1)
train_set = test_set = TensorDataset(x, y)
loader = fabric.setup_dataloader(DataLoader(train_set, batch_size=2))
state = {"model": model, "optimizer": optimizer, "loader": loader}
```
"""


def test_each_call_of_fabric_has_an_example_that_runs(tmp_path):
    methods = [
        value for name, value in vars(fabric.Fabric).items() if inspect.isfunction(value) and not name.startswith("_")
    ]
    calls = [fabric.Fabric, fabric.is_wrapped, *methods]
    assert [call.__name__ for call in calls if "```python" not in call.__doc__] == []
    page = tmp_path / "docstrings.md"
    page.write_text("".join(f"{GIVEN}{inspect.getdoc(call)}\n" for call in calls))
    assert len(manual.blocks(page)) == 2 * len(calls)
    assert manual.run(page, tmp_path) == 0


def test_the_reference_has_every_public_name():
    reference = "\n".join(page.read_text() for page in (DOCS / "reference/api").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)", reference, re.MULTILINE))
    modules = [fabric, fabric.accelerators, fabric.loggers, fabric.plugins, fabric.strategies, fabric.utilities]
    assert {f"{module.__name__}.{name}" for module in modules for name in module.__all__} <= listed
    (entry,) = re.findall(r"^::: fabric\.Fabric\n((?: .*\n)*)", reference, re.MULTILINE)
    shown = {name.removeprefix("fabric.Fabric.") for name in listed} | set(re.findall(r"\w+", entry))
    for name, value in vars(fabric.Fabric).items():
        if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
            assert name in shown
    for kind, members in MEMBERS.items():
        (entry,) = re.findall(rf"^::: \S+\.{kind.__name__}\n((?: .*\n)*)", reference, re.MULTILINE)
        assert not entry or set(members.split()) <= set(re.findall(r"\w+", entry)), kind
