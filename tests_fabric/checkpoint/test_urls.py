"""Every call on an fsspec URL, against moto's S3 server on loopback."""

import io
import os
import re
import secrets
import subprocess
import sys
import time

import fsspec
import pytest
import torch

from fabric._storage import s3_uploads
from fabric._storage.paths import StoragePath
from fabric.errors import CheckpointIOError, DamagedCheckpointError
from fabric.loggers import JSONLogger
from tests_fabric.helpers.checkpoints import alone, both_kinds, contents, new_state, refused, run, train
from tests_fabric.helpers.harness import assert_same, python, tiny_lm, weights


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    log = tmp_path_factory.mktemp("moto") / "log"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    with open(log, "w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while not (found := re.search(r"Running on http://127.0.0.1:(\d+)\s", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            with pytest.MonkeyPatch.context() as patch:
                for name in [name for name in os.environ if name.startswith("AWS_") or "proxy" in name.lower()]:
                    patch.delenv(name)
                settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
                settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
                for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{found[1]}"}).items():
                    patch.setenv(f"AWS_{name}", value)
                yield fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
                fsspec.get_filesystem_class("s3").clear_instance_cache()
        finally:
            process.kill()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.mkdir(url := f"s3://test-{secrets.token_hex(4)}")
    yield url
    assert not list(tmp_path.iterdir())  # the URL was not taken for a local path


@pytest.mark.slow
@both_kinds
def test_every_call(kind, server, bucket):
    fabric, url = alone(kind), f"{bucket}/my runs/é[1]*"
    server.pipe_file(other := f"{bucket}/my runs/é1 that the pattern matches", b"mine")
    state = new_state(fabric)
    assert fabric.resume(url, state) is None
    for step in (1, 2):
        fabric.checkpoint(url, train(fabric, state, step), step=step, keep=1, blocking=step == 1)
    loaded = new_state(fabric, seed=5)
    assert fabric.resume(url, loaded) == 2
    assert_same(contents(loaded), contents(state))
    (newest,) = (f"s3://{path}" for path in server.ls(url))
    assert len(server.find(url)) == {"file": 1, "folder": 4}[kind] and server.cat_file(other) == b"mine"

    fabric.save(f"{bucket}/a", {"n": 1})
    fabric.save(f"{bucket}/a", {"n": 2})
    assert fabric.load(f"{bucket}/a") == {"n": 2}

    assert {"checksums: ok", "step: 2"} <= set(run("inspect", newest).splitlines())
    for name in ("model.pt", "model.safetensors"):
        run("consolidate", newest, "--key", "model", "--output", f"{bucket}/{name}")
        assert "embed.weight: float32 [11, 8]" in run("inspect", f"{bucket}/{name}")
        fabric.load_raw(f"{bucket}/{name}", model := tiny_lm(5))
        assert_same(weights(model), weights(state["model"]))
    assert "exists already" in run("consolidate", newest, "--output", f"{bucket}/model.pt", status=1)
    assert_same(torch.load(io.BytesIO(server.cat_file(f"{bucket}/model.pt"))), weights(model))

    largest = max(server.find(url), key=server.size)
    data = server.cat_file(largest)
    server.pipe_file(largest, data[:500] + bytes([data[500] ^ 1]) + data[501:])
    refused(fabric, newest, DamagedCheckpointError, "checksum")
    server.pipe_file(largest, b"")
    refused(fabric, newest, DamagedCheckpointError, "empty|truncated")
    refused(fabric, f"{bucket}/nothing", FileNotFoundError, "no checkpoint at")


@both_kinds
def test_a_failed_upload_leaves_the_earlier_checkpoint(kind, server, bucket, monkeypatch):
    fabric = alone(kind)
    fabric.save(f"{bucket}/a", {"t": torch.ones(2)})
    before, file = server.find(bucket), sys.modules["s3fs"].S3File
    write = file.write

    def failing(self, data):
        if self.tell() > 2000:
            raise ConnectionResetError("the network has gone")
        return write(self, data)

    monkeypatch.setattr(file, "write", failing)
    with pytest.raises(CheckpointIOError, match=f"{bucket}/a could not be saved: the network has gone"):
        fabric.save(f"{bucket}/a", {"t": torch.zeros(2000)})
    assert server.find(bucket) == before
    assert_same(fabric.load(f"{bucket}/a"), {"t": torch.ones(2)})


def test_no_bucket_is_created_or_deleted(server, bucket):
    missing = f"{bucket}-misspelt"
    with pytest.raises(CheckpointIOError, match="bucket does not exist"):
        alone().save(f"{missing}/run/a", {"n": 1})
    with pytest.raises(FileNotFoundError):
        JSONLogger(f"{missing}/logs").log_hyperparams({"n": 1})
    StoragePath.of(bucket).remove()
    assert server.exists(bucket) and not server.exists(missing)


def test_a_file_is_uploaded_once_in_parts_that_grow(server, bucket, monkeypatch):
    kind, data = type(server), os.urandom(2**20) * 40
    monkeypatch.setattr(kind, "_cp_file", None)
    monkeypatch.setattr(s3_uploads, "_PARTS_BEFORE_GROWTH", 2)
    place = StoragePath(kind(default_block_size=5 * 2**20), f"{bucket}/a".removeprefix("s3://"), False)
    with place.replace() as writer:
        writer.write(data)
    parts = int(server.info(place.path)["ETag"].strip('"').partition("-")[2])
    assert 1 < parts < 8
    with pytest.raises(KeyboardInterrupt), place.replace() as writer:
        writer.write(data[: 6 * 2**20])
        raise KeyboardInterrupt
    del writer
    assert server.cat_file(place.path) == data and not server.list_multipart_uploads(place.parent.path)


@pytest.mark.slow
def test_ranks_share_a_url_and_the_last_background_save_ends_after_the_script(bucket, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "train.py"
    script.write_text(f"""if True:
        from fabric import Fabric
        from tests_fabric.helpers.checkpoints import new_state, train
        fabric = Fabric()
        state = new_state(fabric)
        for step in (1, 2):
            fabric.checkpoint("{bucket}/run", train(fabric, state, step), step=step, keep=1)
            assert fabric.resume("{bucket}/run", state) == step
        fabric.checkpoint("{bucket}/run", train(fabric, state, 3), step=3, keep=1, blocking=False)
    """)
    by_name = {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")}
    options = ["--accelerator", "cpu", "--devices", 2, "--strategy", "fsdp"]
    result = python("-m", "fabric", "run", *options, script, env=by_name)
    assert result.returncode == 0, result.stderr
    assert alone().resume(f"{bucket}/run", state := {"step": 0}) == state["step"] == 3


@pytest.mark.slow
def test_a_last_background_save_may_use_a_thread_pool(tmp_path):
    """As the clients of object storage do, to look up a host name."""
    script = """if True:
        import threading, time, fabric, fsspec
        from concurrent.futures import ThreadPoolExecutor
        from fsspec.implementations.local import LocalFileSystem

        class Pooled(LocalFileSystem):
            protocol = "pooled"
            _strip_protocol = staticmethod(lambda path: path.removeprefix("pooled://"))

            def mv(self, *paths):
                time.sleep(0.5)
                ThreadPoolExecutor().submit(super().mv, *paths).result()

        fsspec.register_implementation("pooled", Pooled)
        fabric.Fabric(accelerator="cpu").save("pooled://./a", {"n": 1}, blocking=False)
    """
    result = python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert torch.load(tmp_path / "a") == {"n": 1}
