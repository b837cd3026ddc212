"""The message for a script that the dry run cannot follow."""

import os
import sysconfig
import traceback

import fabric
from fabric.errors import FabricError

_MADE_UP = (
    "If the script works in a job, this line may need what an estimate lacks: the values of weights or activations, a "
    "checkpoint, a real device, or a file to write. It can test for FABRIC_ESTIMATE in its environment."
)


def explain(error: BaseException, script: str) -> str:
    """Name the innermost line of the user's own code, and the error."""
    # Generated code has no file, and neither has Cython's, such as pyarrow's.
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.isfile(frame.filename)]
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    libraries.append(os.path.dirname(fabric.__file__) + os.sep)
    own = [frame for frame in frames if frame.filename == script or not frame.filename.startswith(tuple(libraries))]
    here = os.getcwd() + os.sep
    lines = [f"  {frame.filename.removeprefix(here)}:{frame.lineno}: {frame.line}" for frame in own[-3:]]
    lines.append("".join(traceback.format_exception_only(error)).strip())
    if own and not isinstance(error, FabricError | SystemExit):
        lines.append(_MADE_UP)
    return "\n".join(lines)
