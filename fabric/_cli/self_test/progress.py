"""A file in which the first rank writes how far it is, for the command's process to read.

A file outlives a rank that crashes, and can be reached from the processes that XLA starts.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    """How a trial has ended."""

    verdict: str
    """`"ok"`, `"FAILED"` or `"skipped"`."""
    reason: str = ""
    difference: float | None = None
    """The relative difference from plain PyTorch in one process."""
    resume_difference: float | None = None
    """The relative difference of the resumed run from the one that did not stop."""


class Progress:
    """A line for each stage that begins, and for each trial that ends."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "progress.jsonl"
        self._lines_read = 0

    def write(self, event: str | Outcome) -> None:
        """Add the name of a stage, or an outcome."""
        with self._path.open("a") as file:
            file.write(json.dumps(event if isinstance(event, str) else asdict(event)) + "\n")

    def read_new(self) -> list[str | Outcome]:
        """What has been added since the last call."""
        text = self._path.read_text() if self._path.exists() else ""
        complete_lines = text.split("\n")[:-1]
        events = [json.loads(line) for line in complete_lines[self._lines_read :]]
        self._lines_read = len(complete_lines)
        return [event if isinstance(event, str) else Outcome(**event) for event in events]
