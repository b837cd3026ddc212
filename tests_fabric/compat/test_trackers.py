"""`WandbLogger` and `MLFlowLogger` with the real packages, offline."""

import argparse
import inspect
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from fabric import Fabric
from fabric.errors import ConfigError, UsageError
from fabric.loggers import MLFlowLogger, WandbLogger
from tests_fabric.helpers.processes import PYTHON, RUN, TORCHRUN

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
STEP = "trainer/global_step"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Also keeps both trackers' files in the test's folder."""
    before = dict(os.environ)
    for name in before:
        if name.startswith(("WANDB_", "MLFLOW_")):
            del os.environ[name]
    os.environ.update(OFFLINE, **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")})
    monkeypatch.chdir(tmp_path)
    yield
    import wandb

    wandb.teardown()
    os.environ.clear()
    os.environ.update(before)


def wandb_records(path):
    """A .wandb file is a LevelDB log: a header, then blocks of 32 KiB with records that may be split among them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left_in_block := -position % 32768) in range(1, 7):
            position += left_in_block
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def wandb_runs(folder="."):
    """By id: what all of a run's starts have written."""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = {}
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        run = runs.setdefault(path.stem.removeprefix("run-"), {"rows": [], "config": {}, "exits": []})
        for record in wandb_records(path):
            if record.HasField("run"):
                run.update(project=record.run.project, name=record.run.display_name, tags=list(record.run.tags))
            if record.HasField("history"):
                run["rows"].append({k: v for k, v in values(record.history.item).items() if not k.startswith("_")})
            if record.HasField("config"):
                run["config"].update(values(record.config.update))
            if record.HasField("exit"):
                run["exits"].append(record.exit.exit_code)
    return runs


def mlflow_runs(folder="mlruns", experiment="lightning_logs"):
    """By id: each run's parameters, status and name, and its metrics as pairs of step and value."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(Path(folder).resolve().as_uri())
    runs = {}
    for run in client.search_runs([client.get_experiment_by_name(experiment).experiment_id]):
        found = {"params": run.data.params, "status": run.info.status, "name": run.info.run_name, "tags": run.data.tags}
        for name in run.data.metrics:
            found[name] = [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, name)]
        runs[run.info.run_id] = found
    return runs


def log_on_all_ranks(fabric):
    fabric.loggers[0].experiment.config.update({"rank": fabric.global_rank})
    fabric.loggers[1].experiment.set_tag(fabric.loggers[1].run_id, "rank", fabric.global_rank)
    for step in (1, 2):
        fabric.log_dict({"val": {"loss": torch.tensor(step + 10.0 * fabric.global_rank)}}, step=step)
    return fabric.gather([[logger.version for logger in fabric.loggers]])


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_caller_and_rank_0_write_to_one_run_whose_id_all_ranks_know(strategy):
    loggers = [WandbLogger("first", project="toy", tags=["a"]), MLFlowLogger("toy", "first", tags={"size": 1})]
    for logger in loggers:
        logger.log_hyperparams(argparse.Namespace(lr=0.1, model={"dtype": torch.bfloat16, "sizes": np.arange(2)}))
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, loggers=loggers)
    assert fabric.launch(log_on_all_ranks) == [[logger.version for logger in loggers]] * 2

    (run,) = wandb_runs().values()
    assert list(wandb_runs()) == [loggers[0].version]
    assert (run["project"], run["name"], run["tags"], run["exits"][-1]) == ("toy", "first", ["a"], 0)
    assert run["rows"] == [{"val/loss": 1, STEP: 1}, {"val/loss": 2, STEP: 2}]
    assert run["config"].items() >= {"lr": 0.1, "rank": 0}.items()
    assert run["config"]["model"] == {"dtype": "torch.bfloat16", "sizes": [0, 1]}

    (run,) = mlflow_runs(experiment="toy").values()
    assert (run["name"], run["status"], run["tags"]["size"], run["tags"]["rank"]) == ("first", "FINISHED", "1", "0")
    assert run["val/loss"] == [(1, 1), (2, 2)]
    assert run["params"] == {"lr": "0.1", "model/dtype": "torch.bfloat16", "model/sizes": "[0, 1]"}


SCRIPT = """
import os
from fabric import Fabric
from fabric.loggers import MLFlowLogger, WandbLogger

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
fabric = Fabric(accelerator="cpu", loggers=[WandbLogger(), MLFlowLogger(synchronous=False)])
fabric.launch()
for logger in [*fabric.loggers, MLFlowLogger()]:  # the second of these names has a second run
    logger.log_hyperparams({"attempt": attempt})
state = {"step": 0}
fabric.resume(os.environ["CHECKPOINTS"], state)
while state["step"] < 3:
    state["step"] += 1
    fabric.log("loss", 1 / state["step"], step=state["step"])
    if (attempt, state["step"]) == (0, 2):
        raise KeyError("the loop failed")
    fabric.checkpoint(os.environ["CHECKPOINTS"], state, step=state["step"])
"""
LAUNCHERS = {"fabric run": RUN, "torchrun": [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1"]}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_restart_continues_the_run_and_another_job_has_its_own(launcher, place):
    script = place.write("train.py", SCRIPT)
    output = place.start(*LAUNCHERS[launcher], "--max-restarts", 1, script, CHECKPOINTS="first").succeeds()
    assert "keeps the parameter attempt=0" in output
    place.empties()
    history = [(1, 1), (2, 0.5), (2, 0.5), (3, 1 / 3)]
    (run,) = wandb_runs().values()
    assert [(row[STEP], row["loss"]) for row in run["rows"]] == history
    assert (run["config"]["attempt"], run["exits"]) == (1, [1, 0])
    runs = mlflow_runs()
    assert sorted(run.get("loss", []) for run in runs.values()) == [[], history]
    assert all((run["params"], run["status"]) == ({"attempt": "0"}, "FINISHED") for run in runs.values())

    place.start(*LAUNCHERS[launcher], script, CHECKPOINTS="second").fails()
    assert len(wandb_runs()) == 2
    assert [run["status"] for name, run in mlflow_runs().items() if name not in runs] == ["FAILED"] * 2


def test_wandb_continues_a_chosen_id_and_leaves_the_scripts_own_run_open(tmp_path):
    import wandb

    os.environ["PART"] = "part"
    (tmp_path / "part").mkdir()
    logger = WandbLogger(save_dir="$PART", id="mine", offline=True, prefix="p")
    logger.watch(Fabric(accelerator="cpu").setup(torch.nn.Linear(1, 1)))
    logger.log_metrics({"loss": torch.tensor([0.5]), "note": "text", "spread": wandb.Histogram([1, 2], num_bins=1)})
    logger.finalize("failed")
    assert wandb.run is None
    ((name, run),) = wandb_runs("part").items()
    assert (name, run["exits"], run["rows"][0]["p-loss"], run["rows"][0]["p-note"]) == ("mine", [1], 0.5, "text")

    with wandb.init(id="own") as own:
        given, unaware = WandbLogger(experiment=own), WandbLogger()
        given.log_metrics({"a": 1})
        unaware.log_metrics({"a": 2})
        for logger in (given, unaware):
            logger.finalize()
            assert logger.version == "own" and wandb.run is own
    assert wandb_runs()["own"]["rows"] == [{"a": 1}, {"a": 2}]

    first, second = WandbLogger(name="first"), WandbLogger(name="second")
    first.log_metrics({"a": 1})
    with pytest.raises(UsageError, match="still in progress.*finalize"):
        second.log_metrics({"a": 2})
    first.finalize()

    later = WandbLogger()
    later.log_metrics({"a": 3})
    later.finalize()
    assert wandb_runs()[later.version]["rows"] == [{"a": 3}]


def test_wandb_gets_its_charts_and_arrays_as_they_are():
    import wandb

    logger = WandbLogger()
    chart = wandb.plot.line(wandb.Table(["x", "y"], [[1, 2]]), "x", "y")
    Fabric(accelerator="cpu", loggers=logger).log_dict({"val": {"curve": chart}, "weights": np.arange(100.0)})
    logger.finalize()
    (row,) = wandb_runs()[logger.version]["rows"]
    assert (row["val/curve_table._type"], row["weights._type"]) == ("table-file", "histogram")


LATE = """
import torch, wandb
from fabric import Fabric
from fabric.loggers import MLFlowLogger, WandbLogger
from tests_fabric.loggers.test_loggers import SlowDevice

fabric = Fabric(accelerator=SlowDevice(), loggers=[WandbLogger(), MLFlowLogger()])
fabric.log("loss", torch.empty((), device="meta"), step=1)
{ending}
"""


@pytest.mark.parametrize("ending", ["", "wandb.finish()"])
def test_a_value_that_is_still_on_the_device_at_exit_arrives(ending, place):
    place.start(*PYTHON, place.write("train.py", LATE.format(ending=ending))).succeeds()
    assert [run["rows"] for run in wandb_runs().values()] == [[{"loss": 1.5, STEP: 1}]]
    assert [(run["loss"], run["status"]) for run in mlflow_runs().values()] == [([(1, 1.5)], "FINISHED")]


def test_mlflow_continues_a_chosen_run_and_says_what_it_cannot_hold(tmp_path):
    os.environ["HOME"] = str(tmp_path / "home")
    first = MLFlowLogger(save_dir="~/runs", run_key="it's mine", prefix="p", synchronous=False)
    first.log_hyperparams({f"size{number}": "x" * 7000 for number in range(101)})
    first.log_metrics({"top@1": np.array([0.5]), "note": "text", "best": True}, step=torch.tensor(1))
    assert [file.read_text() for file in (tmp_path / "home").rglob("p-note/1.txt")] == ["text"]
    assert "p-top1" not in mlflow_runs("home/runs")[first.run_id]
    with pytest.raises(ConfigError, match="neither a number nor text"):
        first.log_metrics({"pair": [1, 2]})
    first.finalize("failed")
    assert mlflow_runs("home/runs")[first.run_id]["status"] == "FAILED"

    by_key = MLFlowLogger(save_dir="~/runs", run_key="it's mine")
    by_id = MLFlowLogger(tracking_uri=(tmp_path / "home/runs").as_uri(), run_id=first.run_id)
    for step, logger in enumerate((by_key, by_id), start=2):
        logger.log_metrics({"p-top@1": 1}, step=step)
        assert mlflow_runs("home/runs")[first.run_id]["status"] == "RUNNING"
        assert logger.experiment_id == first.experiment_id
        logger.finalize()
    (run,) = mlflow_runs("home/runs").values()
    assert (run["p-top1"], run["p-best"], len(run["params"])) == ([(1, 0.5), (2, 1), (3, 1)], [(1, 1)], 101)


@pytest.mark.parametrize("uri", ["file:./runs", "~/runs"])
def test_mlflow_takes_a_folder_as_its_uri_and_reading_leaves_an_ended_run_alone(uri, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    logger = MLFlowLogger(tracking_uri=uri)
    logger.log_metrics({"loss": 1})
    logger.finalize("failed")
    assert logger.experiment.get_run(logger.run_id).info.experiment_id == logger.name
    assert mlflow_runs("runs")[logger.run_id]["status"] == "FAILED"


@pytest.mark.parametrize("kind", [WandbLogger, MLFlowLogger])
def test_the_arguments_are_lightnings_in_its_order(kind):
    from lightning.pytorch import loggers

    ours, theirs = (list(inspect.signature(one).parameters) for one in (kind, getattr(loggers, kind.__name__)))
    assert ours[:10] == theirs[:10]
    with pytest.raises(ConfigError, match="log_model='all' needs"):
        kind(log_model="all")
