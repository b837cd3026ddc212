"""Lightning's flags. They ask for torch 2.6 at most, and fabric needs 2.9."""

import sys

_IS_WINDOWS = sys.platform == "win32"
_TORCH_GREATER_EQUAL_2_0 = True
_TORCH_GREATER_EQUAL_2_1 = True
_TORCH_GREATER_EQUAL_2_2 = True
_TORCH_GREATER_EQUAL_2_3 = True
_TORCH_GREATER_EQUAL_2_4 = True
_TORCH_GREATER_EQUAL_2_5 = True
_TORCH_GREATER_EQUAL_2_6 = True
