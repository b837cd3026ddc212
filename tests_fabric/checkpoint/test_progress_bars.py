"""Loading, exporting and consolidating show a bar on a terminal, on rank 0, once they have taken long enough."""

import contextlib
import io
import pty
import re
from unittest import mock

import pytest
import torch

from fabric._cli import checkpoints as commands
from fabric._core.process import progress_bar
from tests_fabric.helpers.harness import JOBS, TinyLM, lm_loss, tiny_lm, token_batches


def on_a_terminal(work):
    """What `work` writes to stderr, if that is a terminal."""
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, contextlib.redirect_stderr(terminal):
        work()
    text = b""
    with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # which is how Linux ends it
        while data := screen.read(4096):
            text += data
    return text.decode()


def percents(text):
    """For each bar's label, the figures that it has shown."""
    found = {}
    for label, percent in re.findall(r"([A-Z][a-z ]*[a-z]) +\[[#-]+\] +(\d+)%", text):
        found.setdefault(label, []).append(int(percent))
    return found


def _bars(fabric, folder):
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    fabric.backward(lm_loss(model, *fabric.to_device(token_batches(1)[0])))
    optimizer.step()
    fabric.save(folder / "saved", state := {"model": model, "optimizer": optimizer})

    def load_before_set_up():
        with fabric.init_module(empty_init=True):
            empty = TinyLM()
        fabric.load_raw(folder / "export", empty)
        fabric.setup(empty)

    def consolidate():
        if fabric.is_global_zero:
            commands.consolidate.main([str(folder / "saved"), "--force"], standalone_mode=False)

    calls = {
        "load": lambda: fabric.load(folder / "saved", state),
        "export": lambda: fabric.save_pretrained(folder / "export", model, max_shard_size=1500),
        "load_raw": lambda: fabric.load_raw(folder / "export", model),
        "set-up": load_before_set_up,
        "consolidate": consolidate,
    }
    with mock.patch.object(progress_bar, "_QUIET_SECONDS", 0):
        with contextlib.redirect_stderr(io.StringIO()) as no_terminal:
            for call in calls.values():
                call()
        assert no_terminal.getvalue() == ""
        return {name: on_a_terminal(call) for name, call in calls.items()}


def test_each_call_shows_its_bars_on_rank_zero_only(tmp_path):
    first, second = JOBS["fsdp2"].run(_bars, tmp_path)
    assert set(second.values()) == {""}
    bars = {name: percents(text) for name, text in first.items()}
    assert {name: list(own) for name, own in bars.items()} == {
        "load": ["Checking", "Reading weights", "Reading optimizer state"],
        "export": ["Exporting"],
        "load_raw": ["Checking", "Loading"],
        "set-up": ["Checking", "Loading"],
        "consolidate": ["Checking", "Consolidating"],
    }
    for shown in (figures for name, own in bars.items() if name != "set-up" for figures in own.values()):
        assert shown == sorted(shown) and shown[-1] == 100 and len(set(shown)) > 2


def test_a_bar_appears_after_two_seconds_and_a_failure_ends_its_line():
    def loop(seconds, fails=False):
        with mock.patch.object(progress_bar, "time") as clock:
            clock.monotonic.return_value = 0.0
            with progress_bar.showing():
                for number in progress_bar.track("Loading", range(10)):
                    clock.monotonic.return_value = seconds * (number + 1) / 10
                    if fails and number == 7:
                        raise OSError

    def failing_loop():
        with pytest.raises(OSError):
            loop(4, fails=True)

    assert on_a_terminal(lambda: loop(1.9)) == ""
    assert percents(on_a_terminal(lambda: loop(4))) == {"Loading": [0, 50, 60, 70, 80, 90, 100]}
    assert on_a_terminal(failing_loop).endswith("\x1b[?25h\r\n")  # which shows the cursor again
