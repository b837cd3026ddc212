"""Where the package lies, and where the process was when it first imported it."""

import os
from pathlib import Path

PACKAGE_FOLDER = str(Path(__file__).absolute().parents[2])
FIRST_DIRECTORY = os.getcwd()
"""`launch()` starts the other ranks from here, even if the script has changed directory since."""
