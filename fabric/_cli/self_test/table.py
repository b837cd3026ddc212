"""The table that the trials print. It is meant for a bug report, so names, addresses and secrets are taken out."""

import os
import re
import socket
import sys
import tempfile
from collections import Counter

import click

from fabric._cli.self_test.progress import Outcome
from fabric._core.process.origin import PACKAGE_FOLDER

_COLUMNS = "{:20}{:12}{:7}{:12}{:9}{:9}{}"
_LINES_OF_DETAILS = 30
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value is a switch, as in TOKENIZERS_PARALLELISM=false
_IPV4 = r"\b\d{1,3}(\.\d{1,3}){3}\b"
_IPV6 = r"(?<![\w:])(?!\d\d:\d\d:\d\d(?!:))[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,7}(?![\w:])"  # but no time of day


class Table:
    """Prints its heading at once, and each row as it is added."""

    def __init__(self) -> None:
        self._verdicts: Counter[str] = Counter()
        self._details = ""
        click.echo(
            "\n" + _COLUMNS.format("strategy", "precision", "ranks", "difference", "resume", "seconds", "result")
        )

    @property
    def failures(self) -> int:
        """How many rows have failed."""
        return self._verdicts["FAILED"]

    def add(self, strategy: str, precision: str, ranks: int, seconds: float, outcome: Outcome) -> None:
        """Print a row."""
        self._verdicts[outcome.verdict] += 1
        difference = _show(outcome.difference)
        resume = "exact" if outcome.resume_difference == 0 else _show(outcome.resume_difference)
        result = " ".join([outcome.verdict, *anonymize(outcome.reason).split()])
        click.echo(_COLUMNS.format(strategy, precision, str(ranks), difference, resume, f"{seconds:.1f}", result))

    def keep_details(self, text: str) -> None:
        """Keep the end of the ranks' output and traceback, if these are the first ranks to fail."""
        self._details = self._details or "\n".join(anonymize(text).splitlines()[-_LINES_OF_DETAILS:])

    def finish(self) -> None:
        """Print the details and the totals."""
        if self._details:
            click.echo(f"\nThe last output of the first ranks that failed:\n{self._details}")
        click.echo(f"\n{self._verdicts['ok']} ok, {self.failures} failed, {self._verdicts['skipped']} skipped.")


def _show(difference: float | None) -> str:
    return "-" if difference is None else f"{difference:.0e}"


def anonymize(text: str) -> str:
    """The text without secrets from the environment, URLs, addresses, or this machine's name and private folders."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = re.sub(r"\b\w+://\S+", "<url>", text)
    folders = {PACKAGE_FOLDER: "fabric", sys.prefix: "<python>", sys.base_prefix: "<python>"}
    folders |= {tempfile.gettempdir(): "<tmp>", os.path.expanduser("~"): "~"}
    for folder in sorted(folders, key=len, reverse=True):
        text = re.sub(rf"(?<![\w>]){re.escape(folder)}(?=/)", folders[folder], text)
    if host := socket.gethostname().partition(".")[0]:
        text = re.sub(rf"\b{re.escape(host)}(\.[\w-]+)*\b", "<host>", text, flags=re.IGNORECASE)
    return re.sub(f"{_IPV4}|{_IPV6}", "<address>", text)
