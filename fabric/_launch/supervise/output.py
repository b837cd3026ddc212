"""Where the output of `fabric run`'s ranks goes, for `--log-dir` and `--tag-output`.

Without those options the ranks write straight to the command's own stdout and stderr. With either, each rank writes to
pipes, and for each pipe a thread here passes the bytes on to the console and to the rank's log file.
"""

import contextlib
import os
import select
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import wait

from fabric._core.process.log import logger
from fabric._launch.detect.cluster import Cluster
from fabric._launch.supervise.failure import Failure
from fabric._storage.url_secrets import hide_secrets
from fabric.errors import ConfigError

_PIPE_BYTES = 1 << 20  # no pipe holds more
_console_lock = threading.Lock()


class Output:
    """The destinations of this machine's ranks, over all attempts."""

    def __init__(self, log_dir: str | None, tag: bool) -> None:
        self._is_relayed = log_dir is not None or tag
        self._folder = None if log_dir is None else _make_folder(log_dir)
        self._tag = tag
        self._logs: dict[int, _LogFile] = {}
        self._relays: list[_Relay] = []

    @contextlib.contextmanager
    def streams(self, cluster: Cluster) -> Iterator[tuple[int, int]]:
        """The descriptors for a new rank's stdout and stderr. Start the rank inside this block."""
        if not self._is_relayed:
            yield 1, 2
            return
        rank = cluster.ranks.global_rank
        log = self._start_log(cluster)
        tag = f"[rank {rank}] ".encode() if self._tag else b""
        consoles = [2] if os.path.sameopenfile(1, 2) else [1, 2]  # for one file, one pipe keeps the lines in order
        relays = [_Relay(console, tag, log) for console in consoles]
        self._relays += relays
        try:
            yield relays[0].writer, relays[-1].writer
        finally:
            for relay in relays:
                os.close(relay.writer)

    def finish(self, failures: dict[int, Failure | None], first: Failure | None) -> None:
        """Once the ranks have ended, pass on the rest of their output, and add to each log why its rank ended.

        Args:
            failures: Each rank's own failure. A rank does not print that, but sends it to its supervisor.
            first: The failure that ended the attempt.
        """
        while self._relays:
            self._relays.pop().drain()
        for rank in failures.keys() & self._logs.keys():
            own = failures[rank]
            if own:
                self._logs[rank].append_line(own.text)
            if first and (own is None or own.summary != first.summary):
                self._logs[rank].append_line(f"fabric: {first.summary}")

    def _start_log(self, cluster: Cluster) -> "_LogFile | None":
        if self._folder is None:
            return None
        rank, size = cluster.ranks.global_rank, cluster.ranks.world_size
        log = self._logs.setdefault(rank, _LogFile(os.path.join(self._folder, f"rank{rank}.log")))
        where = f"on {socket.gethostname()} at {time.strftime('%Y-%m-%d %H:%M:%S')}"
        log.append_line(f"fabric: rank {rank} of {size} starts {where}, after {cluster.attempt} restart(s)")
        return log


def _make_folder(log_dir: str) -> str:
    if "://" in log_dir:
        raise ConfigError(
            f"--log-dir {hide_secrets(log_dir)!r} is a URL. Give a folder on this machine, or one that it has mounted."
        )
    if log_dir.startswith("-"):
        raise ConfigError(f"--log-dir is followed by {log_dir!r}, not by a folder. Give one, as in --log-dir logs.")
    folder = os.path.expanduser(log_dir)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"--log-dir {log_dir!r} cannot be used: {error.strerror}. Give a writable folder.") from None
    return folder


class _LogFile:
    """Is opened for each write, so it may be moved while the job runs, or be continued by another machine."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._has_warned = False

    def append(self, data: bytes) -> None:
        try:
            with open(self._path, "ab") as file:
                file.write(data)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s misses some output: %s. The job goes on.", self._path, error.strerror)

    def append_line(self, text: str) -> None:
        start = "\n" if self._ends_mid_line() else ""
        self.append(f"{start}{text}\n".encode(errors="backslashreplace"))

    def _ends_mid_line(self) -> bool:
        try:
            with open(self._path, "rb", buffering=0) as file:
                file.seek(-1, os.SEEK_END)
                return file.read(1) != b"\n"
        except OSError:  # it is empty, or not there yet
            return False


class _Relay:
    """A pipe, and a thread that passes on what is written to it, until every writer has closed it."""

    def __init__(self, console: int, tag: bytes, log: _LogFile | None) -> None:
        self._console, self._tag, self._log = console, tag, log
        self._reader, self.writer = os.pipe()
        self._is_closed = False
        self._is_mid_line = False
        threading.Thread(target=self._run, daemon=True).start()

    def drain(self) -> None:
        """Pass on what the pipe holds now. Its end may never come: a rank can leave a daemon behind."""
        self._pass_on()
        with _console_lock:
            if self._tag and self._is_mid_line:
                self._is_mid_line = False
                _write(self._console, b"\n")

    def _run(self) -> None:
        while not self._is_closed:
            wait([self._reader])
            self._pass_on()
        os.close(self._reader)

    def _pass_on(self) -> None:
        """Ranks write whole lines, and this empties the pipe, so only a very long line is passed on in parts."""
        with _console_lock:
            if self._is_closed or not wait([self._reader], 0):
                return
            data = os.read(self._reader, _PIPE_BYTES)
            self._is_closed = not data
            if self._log and data:
                self._log.append(data)
            tagged = []
            for line in data.splitlines(keepends=True):  # also at "\r", after which a progress bar is drawn again
                tagged.append(line if self._is_mid_line else self._tag + line)
                self._is_mid_line = not line.endswith((b"\n", b"\r"))
            _write(self._console, b"".join(tagged))


def _write(console: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(console, data) :]
        except BlockingIOError:  # it is full, and another program that shares it has made it non-blocking
            select.select([], [console], [])
        except OSError:  # it has closed, which must stop neither the job nor its log files
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), console)
