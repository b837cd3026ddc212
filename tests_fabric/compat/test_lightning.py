"""Scripts written for Lightning Fabric give the same results here, with only the import changed."""

import socket
from pathlib import Path
from unittest import mock

import pytest
import torch

from fabric import Fabric
from tests_fabric.helpers.harness import assert_close, python

SCRIPTS = Path(__file__).parent / "scripts"
# Both libraries call their command `fabric`, so each is started by its entry point.
RUN = {
    "lightning.fabric": "from lightning.fabric.cli import _main; _main()",
    "fabric": "from fabric._cli import main; main()",
}
# Ends the scripts of other libraries, whose ranks abort now and then as Python exits (see `gloo_threads`).
# Ours must exit cleanly without it.
WAIT_FOR_GLOO = """
from fabric._comm.join import gloo_threads
gloo_threads.wait_until_idle()
"""

# (Lightning's value, ours). Each is in docs/reference/from-lightning.md.
DIFFERENCES = {
    "precisions": {
        "16-mixed": ("torch.bfloat16", "torch.float16"),
        "64-true output": ("torch.float32", "torch.float64"),
        "marked method": ("torch.float32", "torch.bfloat16"),
    },
    "collectives": {
        "integer type": ("torch.int32", "torch.int64"),
        "integer mean": (1, pytest.approx(5 / 3)),
        "first batch": ([0, 3], [0, 1]),
    },
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def result(name, library, folder, *arguments):
    folder.mkdir()
    source = (SCRIPTS / f"{name}.py").read_text()
    source = source.replace("from lightning.fabric", "from fabric") if library == "fabric" else source + WAIT_FOR_GLOO
    (folder / "script.py").write_text(source)
    line = ["-c", RUN[library], "run", "script.py", *arguments, "--main-port", free_port()]
    done = python(*(line if arguments else ["script.py"]), cwd=folder, timeout=280)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "result.pt")


def assert_alike(ours, theirs, path):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_alike(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{path}[{index}]")
    elif isinstance(theirs, torch.Tensor | float):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5, msg=lambda message: f"{path}: {message}")
    else:
        assert ours == theirs, path


@pytest.mark.parametrize(
    "line", ["train", "collectives", "precisions", "command --devices 2 --accelerator cpu --strategy ddp --mine 1"]
)
def test_a_script_gives_the_same_results(tmp_path, line):
    name, *arguments = line.split()
    theirs, ours = (result(name, library, tmp_path / f"with-{library}", *arguments) for library in RUN)
    for key, expected in DIFFERENCES.get(name, {}).items():
        assert (theirs.pop(key), ours.pop(key)) == expected
    assert_alike(ours, theirs, name)


def test_each_library_loads_the_others_checkpoint(tmp_path):
    import lightning

    def trained(fabric, steps):
        model = torch.nn.Linear(3, 2)
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        for _ in range(steps):
            fabric.backward(model(torch.ones(3)).sum())
            optimizer.step()
        return {"model": model, "optimizer": optimizer, "step": steps}

    for kinds in ((lightning.Fabric, Fabric), (Fabric, lightning.Fabric)):
        writer, reader = (kind(accelerator="cpu") for kind in kinds)
        saved, loaded = trained(writer, 2), trained(reader, 0)
        writer.save(tmp_path / "state.ckpt", saved)
        reader.load(tmp_path / "state.ckpt", loaded)
        assert loaded["step"] == 2
        assert_close(loaded["model"].state_dict(), saved["model"].state_dict())
        assert_close(loaded["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


def test_a_lightning_module_hears_calls_and_logs():
    import lightning

    class Model(lightning.LightningModule):
        def on_train_start(self):
            self.log("ranks", float(self.fabric.world_size))

    for kind in (lightning.Fabric, Fabric):
        logger = mock.Mock()
        fabric = kind(accelerator="cpu", loggers=[logger])
        fabric.setup(Model())
        fabric.call("on_train_start")
        (call,) = logger.log_metrics.call_args_list
        assert (call.kwargs.get("metrics") or call.args[0]) == {"ranks": 1.0}


def test_lightnings_mlflow_logger_serves_as_a_logger(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    from lightning.pytorch.loggers import MLFlowLogger
    from mlflow import MlflowClient

    def train(fabric):
        fabric.logger.log_hyperparams({"lr": 0.1})
        for step in range(3):
            fabric.log("loss", torch.tensor(step + 10.0 * fabric.global_rank), step=step)
        fabric.logger.finalize("success")

    store = (tmp_path / "mlruns").as_uri()
    Fabric(accelerator="cpu", devices=2, strategy="ddp_fork", loggers=MLFlowLogger("toy", tracking_uri=store)).launch(
        train
    )
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    assert (run.data.params, run.info.status) == ({"lr": "0.1"}, "FINISHED")
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")] == [(0, 0), (1, 1), (2, 2)]
