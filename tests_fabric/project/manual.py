"""Running a page of the manual as a reader would: from top to bottom, in one empty folder that has `examples/`.

| block                          | what happens to it                                              |
|--------------------------------|-----------------------------------------------------------------|
| python                         | it runs, in one process with the page's earlier blocks          |
| python, starting `# train.py`  | it is saved under that name, for a later command to run         |
| bash                           | it runs, without the commands that are listed here              |
| text                           | nothing: it is output, and must hold no command                 |
| diff, in the README            | test_docs.py compares it with the examples                      |

Any other kind of block is an error. So a new snippet either runs, or is listed here with the test that covers it.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fabric._core.process import exit_hooks
from tests_fabric.helpers.harness import ROOT

# Commands that cannot run inside a test, and the tests in tests_fabric/ that cover them. A `make` command needs no
# entry if .ci/run has its targets.
COMMANDS_TESTED_ELSEWHERE = {
    "make demo": "project/test_packaging.py::test_the_demo",
    "pip install .": "project/test_packaging.py::test_an_installed_copy_runs_outside_the_checkout",
    "fabric run --accelerator npu --devices 8 --strategy fsdp examples/digits.py": (
        "accelerators/test_any_device.py::test_the_command_takes_its_name"
    ),
    "fabric run --accelerator tpu --devices 8 --strategy fsdp examples/digits.py": (
        "accelerators/test_any_device.py::test_the_command_takes_its_name"
    ),
    "fabric run --accelerator tpu examples/digits.py": "xla/test_launching.py::test_the_digits_example",
    "pip install '.[xla]' 'torch_xla[tpu]'": "xla/run.sh",  # its environment has the same versions, without libtpu
    "PJRT_DEVICE=TPU bash tests_fabric/xla/run.sh python": "xla/run.sh",
    "mpirun -np 2 python train.py": "cluster/test_schedulers.py::test_mpirun",
}
# The same for whole blocks, by their first line.
BLOCKS_TESTED_ELSEWHERE = {
    "# One command on each machine. The first machine has the address 10.0.0.1.": (
        "cluster/test_machines.py::test_ranks_are_numbered_by_machine_and_all_print_the_first_failure"
    ),
    "# The same command on each machine. One of them has the address 10.0.0.1.": (
        "cluster/test_elastic.py::test_a_machine_is_killed_and_comes_back_and_each_sample_is_trained_on_once"
    ),
    "# The same commands on each machine.": (
        "cluster/test_machines.py::test_a_machine_joins_an_elastic_torchrun_job_which_resumes_on_more_ranks"
    ),
    "#!/bin/bash": (
        "cluster/test_schedulers.py::test_the_documented_script_saves_on_a_signal_requeues_and_resumes_exactly"
    ),
    "# Build Horovod with C++17.": "horovod/run.sh",
}


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    code: str

    @property
    def file_name(self):
        found = re.match(r"# (\w+\.py)\n", self.code)
        return found[1] if found and self.language == "python" else None

    @property
    def first_line(self):
        return self.code.partition("\n")[0]

    @property
    def commands(self):
        """The lines of a bash block, without their comments."""
        if self.language != "bash":
            return []
        lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in self.code.splitlines())
        return [line for line in lines if line]

    @property
    def commands_to_run(self):
        if self.first_line in BLOCKS_TESTED_ELSEWHERE:
            return []
        return [line for line in self.commands if line not in COMMANDS_TESTED_ELSEWHERE and not is_run_by_ci(line)]


def blocks(page):
    text = page.read_text()
    return [
        Block(match[3].strip(), text.count("\n", 0, match.start(4)) + 1, textwrap.dedent(match[4]))
        for match in re.finditer(r"^( *)(```|~~~)(.*)\n((?:.*\n)*?)\1\2$", text, re.MULTILINE)
    ]


def untested(page):
    """A message for each block of the page that no test would run."""
    found = blocks(page)
    for index, block in enumerate(found):
        where = f"{page.name}:{block.line}"
        later_words = [word for later in found[index:] for line in later.commands_to_run for word in line.split()]
        if block.file_name and block.file_name not in later_words:
            yield f"{where}: no later command runs {block.file_name}."
        elif block.language == "text":
            if re.search(r"^(\$|fabric|make|pip|python|import|from) ", block.code, re.MULTILINE):
                yield f"{where}: put commands in a bash block, and code in a python block."
        elif block.language not in ("python", "bash") and (page.name, block.language) != ("README.md", "diff"):
            yield f"{where}: no test runs a {block.language!r} block. Use python or bash."


def is_run_by_ci(command):
    program, *targets = command.split()
    in_ci = " ".join(re.findall(r"^make (.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE)).split()
    return program == "make" and set(targets) <= set(in_ci)


def run(page, folder, shell=True):
    """The exit status of a process that follows the page. With `shell=False`, only its Python blocks run."""
    process = multiprocessing.get_context("fork").Process(target=_follow, args=(page, folder, shell))
    with ThreadPoolExecutor(1) as fresh:  # a child forked from a thread that has used OpenMP can hang
        fresh.submit(process.start).result()
    try:
        process.join()
    finally:
        process.kill()
    return process.exitcode


def _follow(page, folder, shell):
    os.chdir(folder)
    Path("examples").symlink_to(ROOT / "examples")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    shell_environment = _shell_environment(folder)  # before any block changes this process's own
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(page)
    for block in blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.code)
        elif block.language == "python":
            exec(compile("\n" * (block.line - 1) + block.code, str(page), "exec"), vars(main))
        elif shell and block.commands_to_run:
            print(f"{page.name}:{block.line}", file=sys.stderr, flush=True)
            script = "\n".join(block.commands_to_run)
            subprocess.run(["bash", "-exo", "pipefail", "-c", script], env=shell_environment, check=True)
    exit_hooks.finish()
    exit_hooks.flush()
    os._exit(0)  # a fork must not run the exit handlers of the thread pool that made it


def _shell_environment(folder):
    """An activated environment in which `fabric` is this checkout, whether or not it is installed."""
    programs = folder / ".bin"
    programs.mkdir()
    (programs / "fabric").write_text('#!/bin/sh\nexec python -m fabric "$@"\n')
    (programs / "fabric").chmod(0o755)
    path = os.pathsep.join([str(programs), os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "EPOCHS": "1"}
