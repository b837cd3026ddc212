"""The loop and the table of docs/reference/from-accelerate.md give what their Accelerate forms give."""

import pytest
import torch

from fabric import Fabric
from tests_fabric.compat.test_lightning import SCRIPTS, WAIT_FOR_GLOO, assert_alike
from tests_fabric.helpers.harness import ROOT, assert_same, command
from tests_fabric.project import manual

# The libraries shuffle differently, and Accelerate is exact only for equal micro-batches. The schedule must act, too.
CHANGES = {
    ", shuffle=True": "",
    "101": "96",
    "batch_size=8": "batch_size=6",
    "batch_size=32": "batch_size=31",
    "step_size=10": "step_size=2",
}
TABLE = """
rank = fabric.global_rank
with fabric.rank_zero_first():
    pass
fabric.barrier()
result = {
    "weights": model.module.state_dict(),
    "lr": scheduler.get_last_lr(),
    "right": (len(right), right.sum()),
    "ranks": fabric.gather([(rank, fabric.local_rank, fabric.world_size, fabric.is_global_zero)]),
    "mean": fabric.all_reduce(torch.tensor(rank + 1.0), reduce_op="mean"),
    "gathered": fabric.gather(torch.full((2,), rank)),
    "broadcast": fabric.broadcast(f"from {rank}"),
    "skipped": optimizer.step_was_skipped,
}
if fabric.is_global_zero:
    torch.save(result, "result.pt")
"""


def result(source, folder, ranks):
    folder.mkdir()
    (folder / "script.py").write_text(source)
    done = command("run", "--accelerator", "cpu", "--devices", ranks, "script.py", cwd=folder, timeout=280)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "result.pt")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_page_gives_accelerates_results(tmp_path, ranks):
    (block,) = manual.blocks(ROOT / "docs/reference/from-accelerate.md")
    source = block.code
    for old, new in CHANGES.items():
        assert old in source
        source = source.replace(old, new)
    theirs = result((SCRIPTS / "with_accelerate.py").read_text() + WAIT_FOR_GLOO, tmp_path / "theirs", ranks)
    assert len(theirs["ranks"]) == ranks
    assert_alike(result(source + TABLE, tmp_path / "ours", ranks), theirs, "result")

    model = torch.nn.Linear(8, 2)
    Fabric(accelerator="cpu").load_raw(tmp_path / "theirs" / "state" / "model.safetensors", model)
    assert_same(model.state_dict(), theirs["weights"])
