"""Opening a checkpoint, and restoring each part of a state with `check`, `apply` and `undo`."""
