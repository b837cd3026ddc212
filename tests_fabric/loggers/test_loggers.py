import argparse
import csv
import dataclasses
import json
import math
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from fabric import Fabric
from fabric._core.config import optional
from fabric.accelerators import CPUAccelerator
from fabric.errors import ConfigError
from fabric.loggers import CSVLogger, JSONLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tests_fabric.helpers.harness import python


def table(folder, name="metrics.csv"):
    with open(Path(folder, name), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def lines(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def run(kind, root, *rows, **options):
    logger = kind(root, **{"name": None, "version": "run", **options})
    for row in rows:
        logger.log_metrics(row)
    logger.finalize("success")
    return logger.log_dir


class Recorder:
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((metrics, step))


def test_any_object_with_log_metrics_gets_numbers():
    first, second = Recorder(), Recorder()
    fabric = Fabric(accelerator="cpu", loggers=[first, second])
    fabric.log("loss", torch.tensor([0.5], requires_grad=True), step=torch.tensor(3))
    fabric.log_dict({"val": {"right": torch.tensor(7)}, "note": "ok"})
    assert first.rows == second.rows == [({"loss": 0.5}, 3), ({"val": {"right": 7}, "note": "ok"}, None)]
    assert type(first.rows[0][0]["loss"]) is float and type(first.rows[0][1]) is int
    assert fabric.logger is first


def test_a_subclass_needs_only_log_metrics():
    logger = type("Mine", (Recorder, Logger), {})()
    Fabric(accelerator="cpu", loggers=logger).log("a", 1)
    logger.finalize("success")
    assert logger.rows == [({"a": 1}, None)]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        pytest.param(
            lambda fabric: fabric.log("loss", torch.ones(2)), r"metrics\['loss'\] has the shape \[2\]", id="log"
        ),
        pytest.param(lambda fabric: fabric.log_dict([1]), "takes a dict", id="log_dict"),
        pytest.param(
            lambda fabric: fabric.logger.log_hyperparams(3), "takes a dict, a Namespace", id="log_hyperparams"
        ),
    ],
)
def test_a_value_that_cannot_be_logged_is_named(log, message, tmp_path):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
    with pytest.raises(ConfigError, match=message):
        log(fabric)


def test_a_flush_interval_of_zero_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="flush_logs_every_n_steps=0"):
        CSVLogger(tmp_path, flush_logs_every_n_steps=0)


@pytest.mark.parametrize("wrong", ["csv", CSVLogger])
def test_what_is_not_a_logger_is_refused(wrong):
    with pytest.raises(ConfigError, match="is not a logger"):
        Fabric(accelerator="cpu", loggers=wrong)


class SlowDevice(CPUAccelerator):
    """Stands for a device whose copies are never ready unless they are waited for."""

    waits = 0

    def to_host_async(self, tensor):
        def read(wait):
            self.waits += wait
            return torch.tensor(1.5) if wait else None

        return read


def test_device_tensors_wait_in_order_until_a_checkpoint(tmp_path):
    device = SlowDevice()
    fabric = Fabric(accelerator=device, loggers=CSVLogger(tmp_path, flush_logs_every_n_steps=1))
    fabric.log("a", torch.empty((), device="meta"), step=0)
    fabric.log("a", 2.5, step=1)
    assert fabric.logger.log_dir and device.waits == 0
    fabric.save(tmp_path / "state.ckpt", {"step": 1})
    assert table(fabric.logger.log_dir) == [{"a": "1.5", "step": "0"}, {"a": "2.5", "step": "1"}]
    for step in range(2, 300):
        fabric.log("a", torch.empty((), device="meta"), step=step)
    assert len(table(fabric.logger.log_dir)) >= 200
    fabric.logger.finalize("success")
    assert [int(row["step"]) for row in table(fabric.logger.log_dir)] == list(range(300))


def test_every_rank_ends_its_step_before_rank_0_waits_for_a_value(tmp_path):
    def log_and_save(fabric):
        cuts = []
        fabric.accelerator.end_step = lambda: cuts.append(fabric.accelerator.waits)
        fabric.log("a", torch.empty((), device="meta"))
        fabric.save(tmp_path / "state.ckpt", {"step": 1})
        return fabric.gather([cuts[:1]])

    fabric = Fabric(accelerator=SlowDevice(), devices=2, strategy="ddp_fork", loggers=Recorder())
    assert fabric.launch(log_and_save) == [[0], [0]]


def test_another_librarys_logger_is_up_to_date_when_it_is_asked_for():
    fabric = Fabric(accelerator=SlowDevice(), loggers=Recorder())
    fabric.log("a", torch.empty((), device="meta"))
    assert fabric.logger.rows == [({"a": 1.5}, None)]


@pytest.mark.cuda
def test_logging_does_not_wait_for_the_gpu(tmp_path):
    fabric = Fabric(accelerator="cuda", devices=1, loggers=JSONLogger(tmp_path))
    total = torch.zeros((), device=fabric.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            fabric.log("total", total.add_(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    fabric.logger.save()
    assert [row["total"] for row in lines(fabric.logger.log_dir)] == list(range(1, 21))


def log_on_all_ranks(fabric):
    fabric.logger.log_hyperparams({"rank": fabric.global_rank})
    fabric.logger.log_metrics({"direct": fabric.global_rank}, step=1)
    fabric.log("rank", torch.tensor(fabric.global_rank), step=2)
    return fabric.gather([fabric.logger.log_dir])


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("early", [False, True])
def test_ranks_agree_on_the_folder_and_the_first_writes(tmp_path, strategy, early):
    (tmp_path / "version_4").mkdir()
    fabric = Fabric(accelerator="cpu", devices=3, strategy=strategy, loggers=JSONLogger(tmp_path, name=None))
    if early:
        fabric.log("before", 1, step=0)
    assert fabric.launch(log_on_all_ranks) == [str(tmp_path / "version_5")] * 3
    assert fabric.logger.log_dir == str(tmp_path / "version_5")
    expected = [{"step": 0, "before": 1}] * early + [{"step": 1, "direct": 0}, {"step": 2, "rank": 0}]
    assert lines(fabric.logger.log_dir) == expected
    assert json.loads((tmp_path / "version_5" / "hparams.json").read_text()) == {"rank": 0}


def fail_after_logging(fabric):
    fabric.log("loss", 1.0)
    raise KeyError("the loop failed")


def test_rows_are_written_when_the_loop_fails(tmp_path):
    fabric = Fabric(accelerator="cpu", devices=1, strategy="ddp_fork", loggers=CSVLogger(tmp_path, version=0))
    with pytest.raises(KeyError, match="the loop failed"):
        fabric.launch(fail_after_logging)
    assert table(fabric.logger.log_dir) == [{"loss": "1.0", "step": "0"}]


EARLY = """
from pathlib import Path
from fabric import Fabric
from fabric.loggers import CSVLogger

fabric = Fabric(accelerator="cpu", devices=2, loggers=CSVLogger("logs", name=None))
folder = fabric.logger.log_dir
fabric.logger.log_hyperparams({"lr": 0.1})
fabric.launch()
Path(f"rank{fabric.global_rank}").write_text(f"{folder} {fabric.logger.log_dir}")
fabric.log("rank", fabric.global_rank)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.parametrize(
    "launcher",
    [[], pytest.param([*TORCHRUN, "--local-addr=127.0.0.1"], marks=pytest.mark.slow)],
    ids=["launch", "torchrun"],
)
def test_the_folder_is_known_before_launch_and_rows_are_written_at_exit(tmp_path, launcher):
    (tmp_path / "train.py").write_text(EARLY)
    (tmp_path / "logs" / "version_0").mkdir(parents=True)
    done = python(*launcher, "train.py", cwd=tmp_path, timeout=240)
    assert done.returncode == 0, done.stderr
    assert {(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)} == {"logs/version_1 logs/version_1"}
    assert table(tmp_path / "logs" / "version_1") == [{"rank": "0", "step": "0"}]


def test_a_rank_that_guessed_another_folder_is_told(tmp_path, caplog):
    def ask_first(fabric):
        logger = CSVLogger(tmp_path)
        with fabric.rank_zero_first():
            assert logger.version == (0 if fabric.is_global_zero else 7)
            (tmp_path / "lightning_logs" / f"version_{7 + fabric.global_rank}").mkdir()
        joined = Fabric(accelerator="cpu", devices=2, loggers=logger)
        joined.launch()
        assert ("before the ranks had met" in caplog.text) != fabric.is_global_zero
        assert logger.version == 0

    Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(ask_first)


def test_versions_count_up_and_a_changed_directory_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = CSVLogger("logs"), JSONLogger("logs", prefix="train")
    assert (first.log_dir, second.log_dir) == ("logs/lightning_logs/version_0", "logs/lightning_logs/version_1")
    monkeypatch.chdir(tmp_path / "logs")
    second.log_metrics({"loss": 1})
    copy = pickle.loads(pickle.dumps(second))
    copy.log_metrics({"loss": 2})
    copy.save()
    assert lines("lightning_logs/version_1") == [{"step": 0, "train-loss": 1}, {"step": 1, "train-loss": 2}]


def test_a_restart_keeps_the_history_and_merges_columns(tmp_path):
    run(CSVLogger, tmp_path, {"loss": 1.5}, {"loss": -1e-9}, {"note": 'a,"b"\nç'}, flush_logs_every_n_steps=1)
    assert table(run(CSVLogger, tmp_path, {"acc": np.float32(0.5), "step": 9})) == [
        {"loss": "1.5", "step": "0", "note": "", "acc": ""},
        {"loss": "-1e-09", "step": "1", "note": "", "acc": ""},
        {"loss": "", "step": "2", "note": 'a,"b"\nç', "acc": ""},
        {"loss": "", "step": "9", "note": "", "acc": "0.5"},
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@a", "\t=1", " =1"])
def test_formulas_stay_text(tmp_path, text):
    run(CSVLogger, tmp_path, {"=name": text})
    assert table(run(CSVLogger, tmp_path, {"=name": text})) == [{"'=name": f"'{text}", "step": "0"}] * 2


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfloss,step\r\n0.5,0\r\n",
        b"loss,step\r0.5,0",
        b'"step","loss"\n"0","0.5"\n,\n \n\n',
        b"\n loss , step \n0.5,0\n",
    ],
)
def test_a_resaved_table_is_continued_even_in_the_middle_of_a_run(tmp_path, saved):
    logger = CSVLogger(tmp_path, flush_logs_every_n_steps=1)
    logger.log_metrics({"loss": 0.5})
    Path(logger.log_dir, "metrics.csv").write_bytes(saved)
    logger.log_metrics({"loss": 0.25})
    assert table(logger.log_dir) == [{"loss": "0.5", "step": "0"}, {"loss": "0.25", "step": "1"}]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"loss;step\n0,5;0\n", "'loss;step', has no column 'step'"),
        (b"My run\nloss,step\n0.5,0\n", "'My run', has no column 'step'"),
        ("loss,step\n0.5,0\n".encode("utf-16"), "utf-8"),
        (b"loss,loss,step\n1,2,0\n", "'loss' twice"),
        (b"loss,step\n0,5,0\n", "more cells"),
        (b'note,step\n"cut sh', "end of data"),
    ],
)
def test_a_table_that_cannot_be_continued_is_left_whole(tmp_path, saved, cause):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.csv").write_bytes(saved)
    for _ in range(2):
        with pytest.warns(UserWarning, match=cause):
            folder = run(CSVLogger, tmp_path, {"loss": 0.25})
    assert (tmp_path / "run" / "metrics.csv").read_bytes() == saved
    assert table(folder, "metrics.continued.csv") == [{"loss": "0.25", "step": "0"}] * 2


def test_json_is_strict_and_goes_on_after_a_torn_line(tmp_path):
    folder = run(JSONLogger, tmp_path, {"a": math.nan, "b": [-math.inf], "c": {"d": np.int64(1)}, "e": Path("x")})
    assert lines(folder) == [{"step": 0, "a": "NaN", "b": ["-Infinity"], "c/d": 1, "e": "x"}]
    Path(folder, "metrics.jsonl").write_text('{"step": 0}\n{"st')
    run(JSONLogger, tmp_path, {"a": 1})
    assert Path(folder, "metrics.jsonl").read_text() == '{"step": 0}\n{"st\n{"step": 0, "a": 1}\n'


def test_hyperparameters_merge(tmp_path):
    logger = CSVLogger(tmp_path)
    logger.log_hyperparams(argparse.Namespace(lr=0.1, out=Path("runs"), dtype=torch.bfloat16, kind=torch.Tensor))
    logger.log_hyperparams({"model": dataclasses.make_dataclass("Size", ["shape"])((1, 2))})
    assert json.loads(Path(logger.log_dir, "hparams.json").read_text()) == {
        **{"lr": 0.1, "out": "runs", "dtype": "torch.bfloat16"},
        **{"kind": "<class 'torch.Tensor'>", "model/shape": [1, 2]},
    }


@pytest.mark.parametrize("kind", [CSVLogger, JSONLogger, TensorBoardLogger])
def test_the_home_folder_and_variables_are_expanded(kind, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PART", "part")
    folder = run(kind, Path("~/$PART"), {"loss": 1}, name="name-${PART}", version="version-$PART")
    assert folder == str(tmp_path / "home/part/name-part/version-part")
    assert [str(path.parent) for path in tmp_path.rglob("*") if path.is_file()] == [folder]


@pytest.mark.parametrize("argument", ["root_dir", "name", "version"])
def test_a_variable_that_is_not_set_is_refused(argument, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PART", raising=False)
    options = {"root_dir": "logs", argument: "run-${PART}"}
    with pytest.raises(ConfigError, match="variable PART, which is not set"):
        CSVLogger(**options).log_metrics({"loss": 1})
    if argument == "root_dir":
        (tmp_path / "run-${PART}").mkdir()
        assert "${PART}" in CSVLogger(**options).log_dir


def test_the_values_that_lightnings_loggers_take(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    metrics = {"tensor": torch.tensor([[0.5]], dtype=torch.bfloat16, requires_grad=True), "flag": np.bool_(True)}
    rows, board = CSVLogger(tmp_path), TensorBoardLogger(tmp_path)
    for logger in (rows, board):
        logger.log_hyperparams(None)
        logger.log_metrics(metrics, step=torch.tensor([3]))
    board.log_metrics({"array": np.array([2.0]), "nothing yet": {}}, step=np.int64(3))
    board.log_hyperparams({"lr": 0.1}, metrics=torch.tensor(0.25))
    with pytest.raises(ConfigError, match="without an example input"):
        board.log_graph(torch.nn.Linear(1, 1))
    with pytest.raises(ConfigError, match=r"pair=\[1, 2\] is neither"):
        board.log_metrics({"pair": np.array([1, 2])})
    for logger in (rows, board):
        logger.save()
    assert table(rows.log_dir) == [{"tensor": "0.5", "flag": "True", "step": "3"}]
    found = events.EventAccumulator(board.log_dir).Reload()
    last = {name: found.Scalars(name)[-1] for name in found.Tags()["scalars"]}
    assert {name: event.value for name, event in last.items()} == {
        "tensor": 0.5,
        "flag": 1,
        "array": 2,
        "hp_metric": 0.25,
    }
    assert last["tensor"].step == last["array"].step == 3


@pytest.mark.parametrize(("kind", "extra"), [(WandbLogger, "wandb"), (MLFlowLogger, "mlflow")])
def test_a_tracker_that_is_not_installed_names_its_extra(kind, extra, monkeypatch):
    monkeypatch.setattr(optional, "installed_version", lambda _: None)
    monkeypatch.setattr(optional, "is_installed", lambda _: False)
    with pytest.raises(ModuleNotFoundError, match=rf"torch-fabric\[{extra}\]"):
        kind()


def test_a_url_is_not_a_local_path(tmp_path):
    root = f"memory://{tmp_path.name}"
    for _ in range(2):
        folder = run(CSVLogger, root, {"a": 1}, {"a": 2}, flush_logs_every_n_steps=1)
        run(JSONLogger, root, {"a": 1})
    files = fsspec.filesystem("memory")
    assert files.cat(f"{folder}/metrics.csv").split() == [b"a,step", *[b"1,0", b"2,1"] * 2]
    assert files.cat(f"{folder}/metrics.jsonl") == b'{"step": 0, "a": 1}\n' * 2
    assert [CSVLogger(root).version for _ in range(2)] == [0, 1]


def test_a_failed_write_is_raised_and_its_rows_are_kept(tmp_path):
    logger = CSVLogger(tmp_path)
    logger.log_metrics({"a": 1})
    obstacle = Path(logger.log_dir, "metrics.csv")
    obstacle.mkdir()
    with pytest.raises(OSError, match="metrics.csv"):
        logger.save()
    obstacle.rmdir()
    logger.save()
    assert table(logger.log_dir) == [{"a": "1", "step": "0"}]


def test_tensorboard_reads_what_ranks_wrote(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("torch.utils.tensorboard")

    def train(fabric):
        fabric.logger.log_hyperparams({"lr": 0.1, "sizes": [1, 2]})
        fabric.logger.experiment.add_image("sample", torch.ones(1, 2, 2), 0)
        fabric.logger.log_graph(fabric.setup(torch.nn.Linear(2, 2)), torch.ones(2))
        fabric.log_dict({"val": {"loss": torch.tensor(0.5 + fabric.global_rank)}, "note": "text"}, step=3)

    logger = TensorBoardLogger(tmp_path, name="", prefix="p", sub_dir="fit", flush_secs=1000)
    Fabric(accelerator="cpu", devices=2, strategy="ddp_fork", loggers=logger).launch(train)
    assert logger.log_dir == str(tmp_path / "version_0" / "fit")
    found = events.EventAccumulator(logger.log_dir).Reload()
    assert [(event.step, event.value) for event in found.Scalars("p-val/loss")] == [(3, 0.5)]
    assert len(found.Images("sample")) == 1 and found.Tags()["graph"]
    assert "p-note/text_summary" in found.Tags()["tensors"]
    assert b"[1, 2]" in found.PluginTagToContent("hparams")["_hparams_/session_start_info"]
