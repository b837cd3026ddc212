"""Paths and URLs, atomic writes and checksums, for checkpoints, exports and logs alike."""
