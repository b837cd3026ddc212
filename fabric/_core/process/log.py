"""The logger through which fabric says what it is doing.

`logging.getLogger("fabric").setLevel("WARNING")` silences it, and `"DEBUG"` turns it up. FABRIC_LOG_LEVEL does the
same from outside the script, and also reaches `fabric run` itself.
"""

import logging
import os
import sys

from typing_extensions import override

from fabric._core.config.settings import choose

logger = logging.getLogger("fabric")


class _StderrHandler(logging.Handler):
    """Prints to stderr, unless the program has set up logging to the console itself, and would show the line twice."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        root_streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if logger.propagate and (sys.stderr in root_streams or sys.stdout in root_streams):
            return
        try:
            # In one write with its newline, since ranks share a console, which may be unbuffered.
            print(f"fabric: {record.getMessage()}\n", end="", file=sys.stderr, flush=True)
        except OSError:  # a console that has closed must not end the job
            self.handleError(record)


logger.addHandler(_StderrHandler())
if logger.level == logging.NOTSET:
    _LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
    logger.setLevel(choose("FABRIC_LOG_LEVEL", os.environ.get("FABRIC_LOG_LEVEL", "INFO"), _LEVELS))
