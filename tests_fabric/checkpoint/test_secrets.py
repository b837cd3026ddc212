"""The passwords and signatures of URLs are used, and appear in no message, warning or chained exception."""

import http.server
import threading
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from fabric._storage.url_secrets import hide_secrets
from fabric.loggers import CSVLogger
from tests_fabric.helpers.checkpoints import alone, run


def shown_by(call):
    """All the text of the error that a call raises, and of those that are chained to it."""
    with pytest.raises(Exception, match=r"\*\*\*") as caught:
        call()
    chain = [caught.value]
    for error in chain:
        chain += filter(None, (error.__cause__, error.__context__))
    return " ".join(f"{error} {error!r}" for error in chain)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("at https://me:pw@host:80/a.pt?sig=x%2F&se=1, then", "at https://***@host:80/a.pt?***, then"),
        ("url='https://token@host/a?b=c/d'", "url='https://***@host/a?***'"),
        ("simplecache::s3://key:se/cr@t@bucket/a.", "simplecache::s3://key:***@bucket/a."),
        ("abfs://container@account/a", None),
        ("http://host:8080/model@main/a.pt", None),
        ("Is /runs/12:30/a?b there?", None),
    ],
)
def test_what_is_hidden(text, hidden):
    assert hide_secrets(text) == (hidden or text) == hide_secrets(hide_secrets(text))


@pytest.fixture
def site(tmp_path):
    """A web server for `tmp_path`, which asks for a signature, and fails for the name `broken`."""
    pytest.importorskip("aiohttp")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def send_head(self):
            if "broken" in self.path or not self.path.endswith("?sig=made-up/signature"):
                return self.send_error(500 if "broken" in self.path else 403)
            return super().send_head()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:made-up-password@127.0.0.1:{server.server_port}/{{}}?sig=made-up/signature".format
        server.shutdown()


def test_a_signed_url(site, tmp_path):
    fabric, model = alone(), torch.nn.Linear(2, 2)
    torch.save(saved := torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    fabric.load_raw(site("model.pt"), model)
    assert torch.equal(model.weight, saved["weight"])
    (tmp_path / "text").write_text("no checkpoint")
    calls = [lambda: fabric.load(site("model.pt"), {"weight": model.bias}), lambda: fabric.load(Path(site("a")))]
    for url in map(site, ("missing", "broken", "text")):
        calls += [lambda url=url: fabric.load(url), lambda url=url: fabric.load_raw(url, model)]
        calls += [lambda url=url: fabric.save(url, {}), lambda url=url: fabric.checkpoint(url, {}, step=1)]
        assert "made-up" not in run("inspect", url, status=1) + run("consolidate", url, status=1)
    for call in calls:
        assert "made-up" not in shown_by(call)


class Refusing(MemoryFileSystem):
    """Its errors quote the path without its protocol, as those of s3fs do."""

    protocol = "refusing"
    _strip_protocol = staticmethod(lambda path: path.removeprefix("refusing://"))

    def _open(self, path, *args, **kwargs):
        raise ValueError(f"Invalid bucket name in {path}")


def test_the_errors_of_a_store_and_of_a_logger():
    fsspec.register_implementation(Refusing.protocol, Refusing, clobber=True)
    url = "refusing://key:made-up@bucket"
    assert "made-up" not in shown_by(lambda: alone().save(f"{url}/a", {}))
    assert "made-up" not in shown_by(lambda: alone().load("unknown://key:made-up@bucket/a"))
    fabric = alone(loggers=(logger := CSVLogger(url, version="v")))
    fabric.log("loss", 1.0)
    assert "made-up" not in shown_by(logger.save)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fabric.save("memory://secrets/a", {})
    logger._writer.rows.clear()  # or the process would try them again at its end
    assert "***" in str(caught[0].message) and "made-up" not in str(caught[0].message)
