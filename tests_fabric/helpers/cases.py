"""Scenarios that are each a test of their own, and share the cost of starting ranks.

    @cases([one_loop, another_loop])
    @jobs(["ddp2", "fsdp3"])
    def test_loops(job, case):
        case.run(job, assert_as_plain)

The first case to run on a job takes the later ones along, and their tests report what became of them. A failure ends
the job and belongs to the case that was running. The next case then starts new ranks, so no failure hides another.
"""

import pickle
import tempfile
from pathlib import Path

import pytest


def cases(values):
    """Parametrize a test's `case` argument by functions, by strings, or by a dict of named values.

    Put it above the other parametrizations, so that the cases of one job follow each other.
    """
    if not isinstance(values, dict):
        values = {value if isinstance(value, str) else value.__name__: value for value in values}
    group = []
    group.extend(Case(value, group) for value in values.values())
    return pytest.mark.parametrize("case", group, ids=list(values))


def call(fabric, function, *args):
    """The scenario for cases that are functions of a Fabric."""
    return function(fabric, *args)


class Case:
    def __init__(self, value, group):
        self.value, self._group = value, group
        self._outcomes = {}
        """By job, scenario and precision: the ranks' results, or the error, until the case's own test asks."""

    def run(self, job, scenario=call, *args, precision=None):
        """Call `scenario(fabric, value, *args)` on each rank, and return the list of their results.

        A value that is a tuple gives several arguments. The cases that are taken along get these same `args`.
        """
        key = (repr(job), scenario, precision)
        if key not in self._outcomes:
            waiting = [case for case in self._group[self._group.index(self) :] if key not in case._outcomes]
            outcomes = _outcomes(job, scenario, [case.value for case in waiting], args, precision)
            for case, outcome in zip(waiting, outcomes, strict=False):
                case._outcomes[key] = outcome
        outcome = self._outcomes.pop(key)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def _outcomes(job, scenario, values, args, precision):
    """The ranks' results for each value, up to the one that failed, for which it is the error."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)  # which outlives a rank that crashes
        try:
            job.run(_run_each, scenario, values, args, folder, precision=precision)
        except (Exception, pytest.fail.Exception) as error:
            passed = min(len(list(folder.glob("*.passed"))), len(values) - 1)
            return [*(_results(folder, index) for index in range(passed)), error]
        return [_results(folder, index) for index in range(len(values))]


def _run_each(fabric, scenario, values, args, folder):
    for index, value in enumerate(values):
        result = scenario(fabric, *(value if isinstance(value, tuple) else [value]), *args)
        (folder / f"{index}-{fabric.global_rank:03}").write_bytes(pickle.dumps(result))
        fabric.barrier()
        (folder / f"{index}.passed").touch()


def _results(folder, index):
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob(f"{index}-*"))]
