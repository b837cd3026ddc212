"""examples/experts.py trains on four ranks, resumes on two, and exports the model that one process would have."""

import re
import runpy

from tests_fabric.experts.models import expert_job
from tests_fabric.helpers.harness import JOBS, ROOT, assert_close
from tests_fabric.helpers.hugging_face import Auto


def test_four_ranks_and_then_two_export_the_model_of_one_process(tmp_path, capfd):
    example = runpy.run_path(str(ROOT / "examples/experts.py"))

    def run(job, out, steps):
        job.run(example["main"], example["options"](["--out", str(tmp_path / out), "--steps", str(steps)]))
        return capfd.readouterr().out

    run(expert_job("shard=4,expert=4"), "mesh", 3)
    output = run(expert_job("shard=2,expert=2"), "mesh", 6)
    assert "starting at step 3" in output and float(re.search(r"step 6: loss ([\d.]+)", output)[1]) < 4.7  # from 5.6
    run(JOBS["single"], "whole", 6)
    exported, loading = Auto.from_pretrained(tmp_path / "mesh/export", output_loading_info=True)
    assert not any(loading.values())
    assert_close(exported.state_dict(), Auto.from_pretrained(tmp_path / "whole/export").state_dict(), 1e-3)
