"""The fork server's last import: a rank's collections then pass over, and do not copy, what the server has imported."""

import gc

gc.freeze()
